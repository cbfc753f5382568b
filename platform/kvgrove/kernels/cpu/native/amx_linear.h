// The matmuls of linear.h and int8.h on the matrix unit.
#pragma once

#include "amx.h"
#include "int8.h"
#include "linear.h"

namespace kvgrove::amx {

class LinearKernel : public kvgrove::LinearKernel<BFloat16> {
  static constexpr int kNearSteps = 4;

 public:
  using kvgrove::LinearKernel<BFloat16>::LinearKernel;

  // Any number of rows, so that a row's result does not depend on its batch.
  static bool serves(const Matrix& matrix) {
    return matrix.format == kBFloat16Format && matrix.inputs % kStepValues == 0;
  }

  void pack(int row, const float* x) const {
    pack_row(x, matrix_.inputs, 1.0f, reinterpret_cast<Line*>(packed_), row);
  }

  void multiply(int index, const void* ahead, float* out) const {
    multiply_strip(strip_at(index), index, ahead, out);
  }

 protected:
  void multiply_strip(const Stored* panels, int index, const void* ahead, float* out) const {
    const int steps = matrix_.inputs / kStepValues;
    const Line* const strip = reinterpret_cast<const Line*>(panels);
    Fetcher fetcher(ahead, steps * kStripPanels * kLines, steps * bands_of(bands_.rows));
    for (int start = 0; start < bands_.rows; start += kBandRows) {
      const int rows = std::min(kBandRows, bands_.rows - start);
      const Line* const band = reinterpret_cast<const Line*>(packed_) + first_line(start, steps);
      alignas(64) float sums[kBandRows][kStripColumns];
      with_matmul(rows, [&](auto matmul) {
        matmul.clear();
        for (int step = 0; step < steps; ++step) {
          if (bands_.rows > kLines) {
            fetcher.step();
          } else {  // few rows only wait for memory, which is quickest when read just ahead
            const int near = step + kNearSteps;
            const Line* const panels = near < steps ? strip : static_cast<const Line*>(ahead);
            const Line* const first = panels + (near < steps ? near : near - steps) * kLines;
            fetch(first, kLines);
            fetch(first + steps * kLines, kLines);
          }
          matmul.add(band + step * kBandRows, kLineBytes, strip + step * kLines,
                     strip + (steps + step) * kLines);
        }
        matmul.store_sums(sums[0], kStripColumns);
      });
      for (int i = 0; i < rows; ++i) {
        finish(sums[i], index, out + int64_t(start + i) * matrix_.outputs);
      }
    }
  }
};

class Int8Kernel : public int8::Kernel<int8::QuadDot> {
 public:
  Int8Kernel(const Matrix& matrix, int rows, void* packed)
      : Kernel(matrix, rows, packed),
        lines_(static_cast<Line*>(packed)),
        scales_(reinterpret_cast<int8::Rounded*>(lines_ + bands_of(rows) * kBandRows * blocks_)) {}

  // Vectors give the same sums, and are quicker for one or two rows.
  static bool serves(const Matrix& matrix, int rows) {
    return (matrix.format == kInt8PairFormat || matrix.format == kInt8QuadFormat) && rows > 2;
  }

  void pack(int row, const float* x) const {
    Line* const first = lines_ + first_line(row, blocks_);
    const auto emit = [&](int block, int, Bits quads) { store(first + block * kBandRows, quads); };
    scales_[row] = int8::quantize(x, matrix_.inputs, emit);
  }

  void multiply(int index, const void* ahead, float* out) const {
    const int8::Strip& strip = *int8::Strip::at(matrix_, index);
    const int first = index * strip_outputs_;
    const int count = std::min(strip_outputs_, matrix_.outputs - first);
    const int lines = int8::Strip::bytes(matrix_) / kLineBytes;
    Fetcher fetcher(ahead, lines, blocks_ * bands_of(bands_.rows));
    for (int start = 0; start < bands_.rows; start += kBandRows) {
      const int rows = std::min(kBandRows, bands_.rows - start);
      const Line* const band = lines_ + first_line(start, blocks_);
      alignas(64) uint32_t sums[kBandRows][int8::kColumns];
      with_matmul<true>(rows, [&](auto matmul) {
        matmul.clear();
        for (int block = 0; block < blocks_; ++block) {
          const uint32_t* const quads = strip.quads[block * int8::kBlockQuads];
          fetcher.step();
          matmul.add(band + block * kBandRows, kLineBytes, quads, quads + kPanelColumns,
                     sizeof *strip.quads);
        }
        matmul.store_sums(sums[0], int8::kColumns);
      });
      for (int i = 0; i < rows; ++i) {
        float* const to = out + int64_t(start + i) * matrix_.outputs + first;
        finish(sums[i], scales_[start + i], strip, to, count);
      }
    }
  }

 private:
  Line* const lines_;
  int8::Rounded* const scales_;
};

}  // namespace kvgrove::amx
