// x times a weight matrix, straight from its stored type, with bias and gating fused.
#pragma once

#include "product.h"
#include "threads.h"

namespace kvgrove {

// Mirrored in library.py.
struct Matrix {
  const void* panels;  // whole strips. When gated, a strip is a gate panel and its up panel
  const float* bias;   // one per stored column, or null
  int32_t format, inputs, outputs, gated;
};

template <class Format>
class LinearKernel {
  using Stored = typename Format::Stored;
  using Pair = typename Format::Pair;

 public:
  LinearKernel(const Matrix& matrix, float* out)
      : matrix_(matrix),
        out_(out),
        blocks_((matrix.inputs + 1) / 2),
        panel_values_(int64_t(blocks_) * kBlockValues),
        strip_outputs_(matrix.gated ? kPanelColumns : kStripColumns) {}

  // A strip comes from memory once, and stays in the core's cache while all the rows pass by.
  void run(const float* x, int rows) {
    const Bands bands(rows);
    const int64_t band_pairs = int64_t(blocks_) * kMaxRows;
    Pair* const packed = scratch<Pair, Matrix>(bands.count * band_pairs);
    const auto pack = [&](int band) {
      for (int row = 0; row < bands.size(band); ++row) {
        const float* from = x + int64_t(bands.start(band) + row) * matrix_.inputs;
        pack_row<Format>(from, matrix_.inputs, 1.0f, packed + band * band_pairs + row);
      }
    };
    if (bands.count == 1) pack(0);  // not worth a barrier
    Tasks strips((matrix_.outputs + strip_outputs_ - 1) / strip_outputs_);
#pragma omp parallel if (int64_t(rows) * matrix_.inputs * matrix_.outputs >= kParallelProducts)
    {
      if (bands.count > 1) {
#pragma omp for
        for (int band = 0; band < bands.count; ++band) pack(band);
      }
      strips.run([&](int strip, int next) {
        for (int band = 0; band < bands.count; ++band) {
          const Share share(panel_values_ * sizeof(Stored), band, bands.count);
          alignas(64) float sums[kMaxRows][kStripColumns];
          with_rows(bands.size(band), [&](auto size) {
            multiply<size>(packed + band * band_pairs, strip, next, share, sums);
          });
          for (int row = 0; row < bands.size(band); ++row) {
            finish(sums[row], bands.start(band) + row, strip);
          }
        }
      });
    }
  }

 private:
  std::array<const Stored*, kStripPanels> panels_from(int strip, int panel) const {
    const Stored* first = static_cast<const Stored*>(matrix_.panels);
    first += (strip * kStripPanels + panel) * panel_values_;
    return {first, first + panel_values_};
  }

  template <int kRows>
  __attribute__((noinline)) void multiply(const Pair* band, int strip, int next, Share share,
                                          float (*sums)[kStripColumns]) const {
    Product<Format, kRows> product;
    for (int panel = 0; panel < kStripPanels; panel += product.kPanels) {
      product.clear();
      product.template add<1, kMaxRows>(band, panels_from(strip, panel), blocks_,
                                        panels_from(next, panel), share);
      product.each([&](Vec& sum, int row, int column) {
        store(&sums[row][panel * kPanelColumns + column], sum);
      });
    }
  }

  KVGROVE_INLINE void finish(float* sums, int64_t row, int strip) const {
    if (matrix_.bias) {
      for (int i = 0; i < kStripColumns; ++i) sums[i] += matrix_.bias[strip * kStripColumns + i];
    }
    if (matrix_.gated) {
      for (int i = 0; i < kPanelColumns; i += kLanes) {
        store(sums + i, silu(load(sums + i)) * load(sums + kPanelColumns + i));
      }
    }
    const int first = strip * strip_outputs_;
    const int count = std::min(strip_outputs_, matrix_.outputs - first);
    float* to = out_ + row * matrix_.outputs + first;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load(sums + i));
    for (; i < count; ++i) to[i] = sums[i];
  }

  const Matrix& matrix_;
  float* const out_;
  const int blocks_;
  const int64_t panel_values_;
  const int strip_outputs_;
};

}  // namespace kvgrove
