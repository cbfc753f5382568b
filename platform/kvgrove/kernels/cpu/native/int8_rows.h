// Rotates and rounds one row, of weights or of activations. kernels/int8.py defines the result.
#pragma once

#include <algorithm>
#include <utility>

#include "simd.h"
#include "threads.h"

namespace kvgrove::int8 {

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

// A block is rotated as one. It is stored as 16 quads of four bytes, and quad q holds the block's
// values q, q + 16, q + 32 and q + 48: shifts alone make that order, at any vector width.
constexpr int kBlockInputs = 64, kBlockQuads = 16;
constexpr int kBlockVectors = kBlockInputs / kLanes, kQuadVectors = kBlockQuads / kLanes;

constexpr int blocks_of(int inputs) { return (inputs + kBlockInputs - 1) / kBlockInputs; }

template <int kSpan, int... kLane>
KVGROVE_INLINE Vec butterfly(Vec x, std::integer_sequence<int, kLane...>) {
  return Vec{x[kLane ^ kSpan]...} + x * Vec{(kLane & kSpan ? -1.0f : 1.0f)...};
}

template <int kSpan = 1>
KVGROVE_INLINE void rotate(Vec (&block)[kBlockVectors]) {
  KVGROVE_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    if constexpr (kSpan < kLanes) {
      block[v] = butterfly<kSpan>(block[v], std::make_integer_sequence<int, kLanes>{});
    } else if (const int other = v ^ kSpan / kLanes; v < other) {
      const Vec sum = block[v] + block[other];
      block[other] = block[v] - block[other];
      block[v] = sum;
    }
  }
  if constexpr (2 * kSpan < kBlockInputs) rotate<2 * kSpan>(block);
}

struct Rounded {
  float scale;
  int32_t total;  // of the row's integers
};

// Calls emit(block, first quad, kLanes quads) for the whole row.
template <class Emit>
KVGROVE_INLINE Rounded quantize(const float* row, int inputs, Emit emit) {
  const int blocks = blocks_of(inputs);
  Vec* const rotated = reinterpret_cast<Vec*>(scratch<float, Rounded>(blocks * kBlockInputs));
  // Sizes are compared as integers, so that a NaN wins and makes the whole result NaN.
  Ints peaks = Ints{} + bit_cast<int32_t>(0x1p-100f);
  for (int b = 0; b < blocks; ++b) {
    const float* from = row + b * kBlockInputs;
    float padded[kBlockInputs];
    if (const int rest = inputs - b * kBlockInputs; rest < kBlockInputs) {
      std::fill(std::copy_n(from, rest, padded), padded + kBlockInputs, 0.0f);
      from = padded;
    }
    Vec block[kBlockVectors];
    KVGROVE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) block[v] = load(from + v * kLanes);
    rotate(block);
    KVGROVE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      rotated[b * kBlockVectors + v] = block[v];
      const Ints sizes = (Ints)block[v] & 0x7fffffff;
      peaks = sizes > peaks ? sizes : peaks;
    }
  }
  int32_t peak = 0;
  for (int i = 0; i < kLanes; ++i) peak = std::max<int32_t>(peak, peaks[i]);

  constexpr float kRound = 0x1.8p23f;  // leaves the nearest integer in the low bits
  const float scale = bit_cast<float>(peak) / 127.0f, inverse = 1.0f / scale;
  Bits totals{};
  for (int b = 0; b < blocks; ++b) {
    for (int v = 0; v < kQuadVectors; ++v) {
      Bits quads{};
      KVGROVE_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const Vec value = rotated[b * kBlockVectors + byte * kQuadVectors + v] * inverse;
        // The bound keeps the product and the sum from being fused, which not every build could do.
        const Bits nearest = (Bits)(maximum(value, splat(-127)) + kRound) - (Bits)splat(kRound);
        totals += nearest;
        quads |= (nearest & 0xff) << 8 * byte;
      }
      emit(b, v * kLanes, quads);
    }
  }
  uint32_t total = 0;
  for (int i = 0; i < kLanes; ++i) total += totals[i];
  return {scale, int32_t(total)};
}

}  // namespace kvgrove::int8
