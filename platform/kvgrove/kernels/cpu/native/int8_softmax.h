// The softmax between the two integer products of attention over int8 KV.
//
// A key's weight, times its value's scale, is rounded to 15 bits of the largest in its span. Eight
// bits would lose the many small weights beside a large one, and would make a result depend on
// where the spans begin.
#pragma once

#include "int8_kv.h"
#include "queries.h"

namespace kvgrove::int8 {

using KvSpan = Span<uint8_t>;

constexpr int kWeighedTokens = 4 * kLanes;  // at a time
constexpr float kFullWeight = 32760;        // leaves room for the error of `rough_exp2`

// What turns a product of a query and a stored key into a score: product * scale + offset.
struct QueryScale {
  float scale, offset;

  // `key_offset` is how much the products' keys have gained.
  QueryScale(Rounded query, float score_scale, int key_offset)
      : scale(query.scale * score_scale / kBlockInputs),  // takes back what the rotations add
        offset(-scale * float(key_offset * query.total)) {}
};

// How a span's products of weights and values join a row's sums.
struct Update {
  float decay, factor;

  KVGROVE_INLINE void apply(float* sums, Ints products) const {
    store(sums, load(sums) * decay + __builtin_convertvector(products, Vec) * factor);
  }
};

class SpanSoftmax {
 public:
  // Leftovers past the span's end get harmless scales.
  SpanSoftmax(const Pool& pool, const KvSpan& span) : start_(span.start) {
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      const uint8_t* const scales = span.keys[tile] + scales_start(pool);
      constexpr int kBytes = kTileTokens * sizeof(float);
      std::memcpy(key_scales_ + tile * kTileTokens, scales, kBytes);
      std::memcpy(value_logs_ + tile * kTileTokens, scales + kBytes, kBytes);
    }
    std::fill(key_scales_ + span.tokens, key_scales_ + kSpanTokens, 0.0f);
    std::fill(value_logs_ + span.tokens, value_logs_ + kSpanTokens, 0.0f);
    for (int i = 0; i < kSpanTokens; i += kLanes) {
      store(value_inverses_ + i, exp2(-load(value_logs_ + i)));
    }
  }

  static int whole_tokens(int tiles) {
    return (tiles * kTileTokens + kWeighedTokens - 1) / kWeighedTokens * kWeighedTokens;
  }

  // Turns a row's int32 products into the exponents of its weights, in place. Returns a whole
  // number that none of them exceeds.
  KVGROVE_INLINE float find_exponents(const Softmax& row, QueryScale query, float* numbers,
                                      int tokens) const {
    Vec peaks[2] = {splat(kNoScore), splat(kNoScore)};
    for (int i = 0; i < tokens; i += kWeighedTokens) {
      KVGROVE_UNROLL
      for (int v = 0; v < 4; ++v) {
        const int at = i + v * kLanes;
        const Vec product = __builtin_convertvector(load<Ints>(numbers + at), Vec);
        const Vec exponent = (product * query.scale + query.offset) * load(key_scales_ + at) +
                             load(value_logs_ + at);
        store(numbers + at, exponent);
        peaks[v % 2] = larger(peaks[v % 2], exponent);
      }
    }
    Vec peak = larger(peaks[0], peaks[1]);
    if (row.visible < start_ + tokens || row.first_visible > start_) {
      row.hide(numbers, start_, tokens);
      peak = splat(kNoScore);
      for (int i = 0; i < tokens; i += kLanes) peak = larger(peak, load(numbers + i));
    }
    return std::ceil(lane_max(peak));
  }

  // Calls emit(first token, four vectors of weights from 0 to kFullWeight), which rounds them.
  template <class Emit>
  KVGROVE_INLINE Update weigh(Softmax& row, const float* exponents, float peak, int tokens,
                              Emit emit) const {
    Vec totals[2] = {};
    for (int i = 0; i < tokens; i += kWeighedTokens) {
      Vec weights[4];
      KVGROVE_UNROLL
      for (int v = 0; v < 4; ++v) {
        weights[v] = rough_exp2(load(exponents + i + v * kLanes) - peak, kFullWeight);
        totals[v % 2] += weights[v] * load(value_inverses_ + i + v * kLanes);
      }
      emit(i, weights);
    }
    const float top = std::max(row.top, peak);
    const Update update{power_of_two(row.top - top), power_of_two(peak - top) * (1 / kFullWeight)};
    row.top = top;
    row.total = row.total * update.decay + (totals[0] + totals[1]) * update.factor;
    return update;
  }

 private:
  static KVGROVE_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
    return (Vec)_mm512_max_ps(a, b);
#else
    return maximum(a, b);
#endif
  }

  // Of a whole number up to 0.
  static KVGROVE_INLINE float power_of_two(float exponent) {
    return exponent > -80 ? bit_cast<float>((int32_t(exponent) + 127) << 23) : 0.0f;
  }

  alignas(64) float key_scales_[kSpanTokens], value_logs_[kSpanTokens],
      value_inverses_[kSpanTokens];
  const int start_;
};

}  // namespace kvgrove::int8
