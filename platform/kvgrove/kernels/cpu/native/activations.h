// Activations, and the operations on one row that use them. functions.py defines their results.
#pragma once

#include <algorithm>
#include <cmath>

#include "interface.h"
#include "simd.h"

namespace kvgrove {

// numerator * sigmoid(x)
KVGROVE_INLINE Vec times_sigmoid(Vec numerator, Vec x) {
  const Vec exponent = x * -kLog2E;
  return exponent > 80.0f ? Vec{} : numerator / (1.0f + exp2(exponent));
}

KVGROVE_INLINE Vec minimum(Vec a, Vec b) { return a < b ? a : b; }

inline Vec softplus(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = x[i] > 20.0f ? x[i] : std::log1p(std::exp(x[i]));
  return x;
}

KVGROVE_INLINE Vec activate(int activation, Vec x) {
  if (activation == kSilu) return times_sigmoid(x, x);
  // (1 + tanh(y)) / 2 is sigmoid(2 y).
  if (activation == kGelu) return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
  return activation == kSigmoid ? times_sigmoid(splat(1), x) : softplus(x);
}

KVGROVE_INLINE Vec apply_glu(const Glu& glu, Vec gate, Vec up) {
  if (glu.activation != kClampedSwiGlu) return activate(glu.activation, gate) * up;
  gate = minimum(gate, splat(glu.limit));
  up = maximum(minimum(up, splat(glu.limit)), splat(-glu.limit));
  return times_sigmoid(gate, gate * glu.alpha) * (up + 1.0f);
}

// Calls visit(first, count, vector) along a row. The last vector is padded with zeros.
template <class Visit>
KVGROVE_INLINE void each_vector(const float* row, int width, Visit visit) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) visit(first, kLanes, load(row + first));
  if (first == width) return;
  Vec rest{};
  std::memcpy(&rest, row + first, (width - first) * sizeof(float));
  visit(first, width - first, rest);
}

inline void soft_cap(float* row, int width, float cap) {
  each_vector(row, width, [&](int first, int count, Vec x) {
    const Vec capped = times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap;
    std::memcpy(row + first, &capped, count * sizeof(float));
  });
}

// Each of the gates multiplies `run` values of the row.
inline void apply_gate(int activation, float* row, const float* gates, int gate_count, int run) {
  each_vector(gates, gate_count, [&](int first, int count, Vec gate) {
    const Vec factors = activate(activation, gate);
    if (run == 1 && count == kLanes) return store(row + first, load(row + first) * factors);
    for (int lane = 0; lane < count; ++lane) {
      for (int i = 0; i < run; ++i) row[(first + lane) * run + i] *= factors[lane];
    }
  });
}

}  // namespace kvgrove
