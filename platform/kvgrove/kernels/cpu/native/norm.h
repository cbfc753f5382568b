// RMS norm, fused with the residual sum.
#pragma once

#include <cmath>

#include "simd.h"

namespace kvgrove {

KVGROVE_INLINE float dot(const float* a, const float* b, int width) {
  Vec sums{};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) sums += load(a + i) * load(b + i);
  float total = lane_sum(sums);
  for (; i < width; ++i) total += a[i] * b[i];
  return total;
}

inline float inverse_rms(const float* x, float eps, int width) {
  return 1.0f / std::sqrt(dot(x, x, width) / width + eps);
}

inline void scale_row(float* x, float factor, int width) {
  for (int i = 0; i < width; ++i) x[i] *= factor;
}

inline void add_row(float* x, const float* update, int width) {
  for (int i = 0; i < width; ++i) x[i] += update[i];
}

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  const float scale = inverse_rms(x, eps, width);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

// One row. `update` may be null.
inline void add_norm(float* residual, const float* update, const float* weight, float eps,
                     int width, float* out) {
  if (update) add_row(residual, update, width);
  rms_norm(residual, weight, eps, width, out);
}

}  // namespace kvgrove
