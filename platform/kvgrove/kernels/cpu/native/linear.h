// x times a weight matrix, straight from its stored type, with bias and gating fused.
#pragma once

#include "activations.h"
#include "matmul.h"

namespace kvgrove {

inline int count_strips(const Matrix& matrix) {
  const int strip_outputs = matrix.gated ? kPanelColumns : kStripColumns;
  return (matrix.outputs + strip_outputs - 1) / strip_outputs;
}

struct Strips {
  int first, count;
};

// One task of any kernel. `beyond` is the strip that this thread will read next.
template <class Kernel>
void multiply_strips(const Kernel& kernel, Strips strips, const void* beyond, float* out) {
  for (int strip = strips.first, stop = strip + strips.count; strip < stop; ++strip) {
    kernel.multiply(strip, strip + 1 < stop ? kernel.strip_at(strip + 1) : beyond, out);
  }
}

// Every row is packed before any strip is multiplied. Any thread may take any row or strip.
template <class Format>
class LinearKernel {
  using Pair = typename Format::Pair;

 public:
  using Stored = typename Format::Stored;

  LinearKernel(const Matrix& matrix, int rows, void* packed)
      : matrix_(matrix),
        bands_(rows),
        packed_(static_cast<Pair*>(packed)),
        blocks_((matrix.inputs + 1) / 2),
        panel_values_(int64_t(blocks_) * kBlockValues),
        band_pairs_(band_pairs(matrix.inputs)),
        strip_outputs_(matrix.gated ? kPanelColumns : kStripColumns) {}

  const Stored* strip_at(int index) const {
    return static_cast<const Stored*>(matrix_.panels) + index * kStripPanels * panel_values_;
  }

  void pack(int row, const float* x) const {
    const int band = bands_.band_of(row);
    pack_row<Format>(x, matrix_.inputs, 1.0f, packed_ + band * band_pairs_,
                     row - bands_.start(band));
  }

  void multiply(int index, const void* ahead, float* out) const {
    multiply_strip(strip_at(index), index, ahead, out);
  }

 protected:
  // A strip comes from memory once, and stays in the core's cache while all the rows pass by.
  // Meanwhile as many bytes are fetched from `ahead`.
  void multiply_strip(const Stored* strip, int index, const void* ahead, float* out) const {
    for (int band = 0; band < bands_.count; ++band) {
      const Share share(panel_values_ * sizeof(Stored), band, bands_.count);
      const int start = bands_.start(band), rows = bands_.size(band);
      alignas(64) float sums[kMaxRows][kStripColumns];
      with_rows(rows, [&](auto size) {
        accumulate<size>(packed_ + band * band_pairs_, strip, static_cast<const Stored*>(ahead),
                         share, sums);
      });
      for (int i = 0; i < rows; ++i) {
        finish(sums[i], index, out + int64_t(start + i) * matrix_.outputs);
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void accumulate(const Pair* band, const Stored* strip,
                                            const Stored* ahead, Share share,
                                            float (*sums)[kStripColumns]) const {
    // One row only waits for memory, which is quickest when read just ahead of its use.
    // Formats that are widened measure slower that way.
    constexpr bool kFetchesNear = kRows == 1 && Format::kHasDotProduct;
    if constexpr (kFetchesNear) ahead = strip + 2048 / sizeof(Stored);
    Matmul<Format, kRows, kFetchesNear> matmul;
    for (int panel = 0; panel < kStripPanels; panel += matmul.kPanels) {
      const int64_t first = panel * panel_values_, second = first + panel_values_;
      matmul.clear();
      matmul.add_band(band, {strip + first, strip + second}, blocks_,
                      {ahead + first, ahead + second}, share);
      matmul.each([&](Vec& sum, int row, int column) {
        store(&sums[row][panel * kPanelColumns + column], sum);
      });
    }
  }

  KVGROVE_INLINE void finish(float* sums, int strip, float* row) const {
    if (matrix_.bias) {
      for (int i = 0; i < kStripColumns; ++i) sums[i] += matrix_.bias[strip * kStripColumns + i];
    }
    if (matrix_.gated) {
      for (int i = 0; i < kPanelColumns; i += kLanes) {
        store(sums + i, apply_glu(matrix_.glu, load(sums + i), load(sums + kPanelColumns + i)));
      }
    }
    const int first = strip * strip_outputs_;
    const int count = std::min(strip_outputs_, matrix_.outputs - first);
    KVGROVE_UNROLL
    for (int i = 0; i < kStripColumns; i += kLanes) {
      if (i + kLanes <= count) store(row + first + i, load(sums + i));
    }
    for (int i = count - count % kLanes; i < count; ++i) row[first + i] = sums[i];
  }

  const Matrix& matrix_;
  const Bands bands_;
  Pair* const packed_;
  const int blocks_;
  const int64_t panel_values_, band_pairs_;
  const int strip_outputs_;
};

}  // namespace kvgrove
