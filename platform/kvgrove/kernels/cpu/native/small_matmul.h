// A float32 matmul of small row-major matrices of any size, with no packing.
#pragma once

#include "simd.h"

namespace kvgrove {

// out = base * keep + left * right
struct SmallMatmul {
  const float* left;  // left[row * row_stride + term * term_stride]
  int64_t row_stride, term_stride;
  const float* right;  // [terms][columns]
  int rows, terms, columns;
  float* out;                   // [rows][columns]
  const float* base = nullptr;  // as `out`, which it may be. Null for zeros
  float keep = 1;
  const float* ahead = nullptr;  // as large as `right`, and prefetched meanwhile. Or null

  __attribute__((noinline)) void run() const { bands<kAccumulators >= 16 ? 8 : 4>(0); }

 private:
  template <int kRows>
  KVGROVE_INLINE void bands(int row) const {
    for (; row + kRows <= rows; row += kRows) {
      int column = 0;
      if constexpr (kRows <= 2) column = tiles<Vec, kRows, 4>(row, column);
      column = tiles<Vec, kRows, 2>(row, column);
      column = tiles<Vec, kRows, 1>(row, column);
      tiles<float, kRows, 1>(row, column);
    }
    if constexpr (kRows > 1) bands<kRows / 2>(row);
  }

  // Goes along a band of rows while whole tiles fit, and returns the first column that is left.
  template <class V, int kRows, int kVectors>
  KVGROVE_INLINE int tiles(int row, int column) const {
    constexpr int kWidth = sizeof(V) / sizeof(float), kColumns = kVectors * kWidth;
    const int64_t stride = columns;
    for (; column + kColumns <= stride; column += kColumns) {
      V sums[kRows][kVectors];
      const auto each = [&](auto visit) __attribute__((always_inline)) {
        KVGROVE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          KVGROVE_UNROLL
          for (int v = 0; v < kVectors; ++v) visit(r, v, (row + r) * stride + column + v * kWidth);
        }
      };
      if (const float* const from = base) {
        each([&](int r, int v, int64_t at) { sums[r][v] = load<V>(from + at) * keep; });
      } else {
        each([&](int r, int v, int64_t) { sums[r][v] = V{}; });
      }
      const float* factors = left + row * row_stride;
      const float* values = right + column;
      // The first band's tiles fetch `ahead` from its start to its end.
      const bool fetches = ahead && row == 0;
      const float* fetched = fetches ? ahead + int64_t(column) * terms : nullptr;
#pragma GCC unroll 1
      for (int term = 0; term < terms; ++term, factors += term_stride, values += stride) {
        if (fetches) {
          KVGROVE_UNROLL
          for (int i = 0; i < kColumns; i += 16) __builtin_prefetch(fetched + i, 1, 2);
          fetched += kColumns;
        }
        V loaded[kVectors];
        KVGROVE_UNROLL
        for (int v = 0; v < kVectors; ++v) loaded[v] = load<V>(values + v * kWidth);
        each([&](int r, int v, int64_t) { sums[r][v] += factors[r * row_stride] * loaded[v]; });
      }
      float* const to = out;
      each([&](int r, int v, int64_t at) { store(to + at, sums[r][v]); });
    }
    return column;
  }
};

}  // namespace kvgrove
