// The softmax of one query head, as it runs along a context.
#pragma once

#include <algorithm>
#include <limits>

#include "formats.h"

namespace kvgrove {

constexpr float kNoScore = -1e30f;

// factor * exp2<true>(x). AVX-512 has instructions that take x apart and put the power together.
KVGROVE_INLINE Vec rough_exp2(Vec x, float factor = 1) {
#if defined(__AVX512DQ__)
  const Vec f = (Vec)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = f * (7.706704e-2f * factor) + 2.2764499e-1f * factor;  // a fit of 2^f on [0, 1]
  power = power * f + 6.9511679e-1f * factor;
  const __mmask16 counts = _mm512_cmp_ps_mask((__m512)x, (__m512)splat(-80), _CMP_NLT_UQ);
  return (Vec)_mm512_maskz_scalef_ps(counts, (__m512)(power * f + factor), (__m512)x);
#else
  return exp2<true>(x) * factor;
#endif
}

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
    const auto power = [](Vec x) { return kRounds ? rough_exp2(x) : exp2(x); };
    const Vec tops = splat(top);
    Vec highest{}, sum = total;
    for (int i = 0; i < tokens; i += 2 * kLanes) {
      const Vec exponents[] = {load(scores + i) - tops, load(scores + i + kLanes) - tops};
      const Vec first = power(exponents[0]), second = power(exponents[1]);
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
