// RMS norm, fused with the residual sum.
#pragma once

#include <cmath>

#include "simd.h"
#include "threads.h"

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

inline void add_norm(float* residual, const float* update, const float* weight, float eps,
                     int64_t rows, int width, float* out) {
#pragma omp parallel for if (rows * width >= kParallelValues)
  for (int64_t row = 0; row < rows; ++row) {
    float* sum = residual + row * width;
    if (update) {
      for (int i = 0; i < width; ++i) sum[i] += update[row * width + i];
    }
    rms_norm(sum, weight, eps, width, out + row * width);
  }
}

}  // namespace kvgrove
