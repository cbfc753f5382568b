// RMS norm, fused with the residual sum.
#pragma once

#include <cmath>

#include "simd.h"

namespace kvgrove {

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) squares += load(x + i) * load(x + i);
  float total = lane_sum(squares);
  for (; i < width; ++i) total += x[i] * x[i];
  const float scale = 1.0f / std::sqrt(total / width + eps);
  for (i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

// One row. `update` may be null.
inline void add_norm(float* residual, const float* update, const float* weight, float eps,
                     int width, float* out) {
  if (update) {
    for (int i = 0; i < width; ++i) residual[i] += update[i];
  }
  rms_norm(residual, weight, eps, width, out);
}

}  // namespace kvgrove
