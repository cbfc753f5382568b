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

// max(x, 0) + log(1 + e), where e = exp(-|x|). The log is the series of 2 atanh(e / (2 + e)).
inline Vec softplus(Vec x) {
  const Vec e = exp2(minimum(x, -x) * kLog2E);
  const Vec z = e / (2.0f + e);
  Vec series{};
  for (int power = 15; power > 0; power -= 2) series = series * (z * z) + 2.0f / power;
  return maximum(Vec{}, x) + series * z;
}

KVGROVE_INLINE Vec activate(int activation, Vec x) {
  if (activation == kSilu) return times_sigmoid(x, x);
  // (1 + tanh(y)) / 2 is sigmoid(2 y).
  if (activation == kGelu) return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
  if (activation == kRelu) return maximum(Vec{}, x);
  if (activation == kIdentity) return x;
  return activation == kSigmoid ? times_sigmoid(splat(1), x) : softplus(x);
}

KVGROVE_INLINE Vec apply_glu(const Glu& glu, Vec gate, Vec up) {
  if (glu.activation != kClampedSwiGlu) return activate(glu.activation, gate) * up;
  gate = minimum(gate, splat(glu.limit));
  up = maximum(minimum(up, splat(glu.limit)), splat(-glu.limit));
  return times_sigmoid(gate, gate * glu.alpha) * (up + 1.0f);
}

// `count` floats, and then zeros.
KVGROVE_INLINE Vec load_first(const float* from, int count) {
  Vec first{};
  std::memcpy(&first, from, count * sizeof(float));
  return first;
}

// Calls visit(first, count, vector) along a row. The last vector is padded with zeros.
template <class Visit>
KVGROVE_INLINE void each_vector(const float* row, int width, Visit visit) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) visit(first, kLanes, load(row + first));
  if (first < width) visit(first, width - first, load_first(row + first, width - first));
}

inline void soft_cap(float* row, int width, float cap) {
  each_vector(row, width, [&](int first, int count, Vec x) {
    const Vec capped = times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap;
    std::memcpy(row + first, &capped, count * sizeof(float));
  });
}

// Each of the gates multiplies `run` values of the row. The gates may be the row.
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
