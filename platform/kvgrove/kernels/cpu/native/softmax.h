// The softmax of one query head, as it runs along a context.
#pragma once

#include <algorithm>
#include <limits>

#include "formats.h"

namespace kvgrove {

constexpr float kNoScore = -1e30f;

// A weight is 2^(score - top). `top` rises only when a score passes it by kHeadroom, so most spans
// take one pass. It is a whole number, so weights round alike however the context is cut.
struct Softmax {
  static constexpr float kHeadroom = 16;

  Vec total;
  float top;
  int visible;        // positions below this count
  int first_visible;  // of a sliding window

  // Takes all weight from the positions that the query does not see.
  KVGROVE_INLINE void hide(float* scores, int start, int tokens) const {
    const int seen = std::clamp(visible - start, 0, tokens);
    std::fill(scores + seen, scores + tokens, -std::numeric_limits<float>::infinity());
    const int behind = std::clamp(first_visible - start, 0, tokens);
    std::fill_n(scores, behind, -std::numeric_limits<float>::infinity());
  }

  // Turns the scores of the positions from `start` into weights. Returns the factor by which the
  // earlier sums shrink.
  template <class Format>
  KVGROVE_INLINE float weigh(float* scores, int start, int tokens, typename Format::Pair* weights) {
    hide(scores, start, tokens);
    if (top != kNoScore && try_to_weigh<Format>(scores, tokens, weights)) return 1.0f;
    Vec tops = splat(top);
    for (int i = 0; i < tokens; i += 2 * kLanes) {
      tops = maximum(tops, maximum(load(scores + i), load(scores + i + kLanes)));
    }
    const float raised = std::ceil(lane_max(tops)), decay = exp2(splat(top - raised))[0];
    top = raised;
    total *= decay;
    try_to_weigh<Format>(scores, tokens, weights);
    return decay;
  }

 private:
  // Fails, and leaves the total as it was, if a score is too far above the top.
  template <class Format>
  KVGROVE_INLINE bool try_to_weigh(const float* scores, int tokens,
                                   typename Format::Pair* weights) {
    constexpr bool kRounds = Format::kHasDotProduct;
    const Vec tops = splat(top);
    Vec highest{}, sum = total;
    for (int i = 0; i < tokens; i += 2 * kLanes) {
      const Vec exponents[] = {load(scores + i) - tops, load(scores + i + kLanes) - tops};
      const Vec first = exp2<kRounds>(exponents[0]), second = exp2<kRounds>(exponents[1]);
      highest = maximum(maximum(exponents[0], exponents[1]), highest);
      Format::store_pairs(weights + i / 2, first, second);
      if constexpr (kRounds) {  // add up the weights as they were rounded
        sum = Format::dot(sum, Format::kOnes, load<Bits>(weights + i / 2));
      } else {
        sum += first + second;
      }
    }
    if (lane_max(highest) > kHeadroom) return false;
    total = sum;
    return true;
  }
};

}  // namespace kvgrove
