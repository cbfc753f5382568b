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

class Int8Kernel {
 public:
  Int8Kernel(const Matrix& matrix, int rows, void* packed)
      : matrix_(matrix),
        rows_(rows),
        blocks_(int8::blocks_of(matrix.inputs)),
        lines_(static_cast<Line*>(packed)),
        scales_(reinterpret_cast<int8::Rounded*>(lines_ + bands_of(rows) * kBandRows * blocks_)) {}

  // Vectors give the same sums, and are quicker for a few rows.
  static bool serves(const Matrix& matrix, int rows) {
    const bool is_int8 = matrix.format == kInt8PairFormat || matrix.format == kInt8QuadFormat;
    return is_int8 && rows > (matrix.int4_strips ? 4 : 2);
  }

  const void* strip_at(int index) const { return int8::strip_bytes_at(matrix_, index); }

  __attribute__((noinline)) void pack(int row, const float* x) const {
    Line* const first = lines_ + first_line(row, blocks_);
    const auto emit = [&](int block, int, Bits quads) { store(first + block * kBandRows, quads); };
    scales_[row] = int8::quantize(x, matrix_.inputs, emit);
  }

  __attribute__((noinline)) void multiply(int index, const void* ahead, float* out) const {
    const int8::Strip& strip = int8::widened_strip(matrix_, index);
    const int lines = int8::strip_bytes(matrix_, index) / kLineBytes;
    Fetcher fetcher(ahead, lines, blocks_ * bands_of(rows_));
    alignas(64) uint32_t sums[kBandRows][int8::kColumns];
    int finished = 0;
    const auto finish_before = [&](int stop) {
      for (; finished < stop; ++finished) {
        int8::finish<int8::kOffset>(matrix_, sums[finished % kBandRows], scales_[finished],
                                    strip.header, index, out + int64_t(finished) * matrix_.outputs);
      }
    };
    // While the unit multiplies a band, the vector units finish the band before.
    const int block_rows = (kBandRows + blocks_ - 1) / blocks_;
    for (int start = 0; start < rows_; start += kBandRows) {
      const Line* const band = lines_ + first_line(start, blocks_);
      with_matmul<true>(rows_ - start, [&](auto matmul) {
        matmul.clear();
        for (int block = 0; block < blocks_; ++block) {
          const uint32_t* const quads = strip.quads[block * int8::kBlockQuads];
          fetcher.step();
          matmul.add(band + block * kBandRows, kLineBytes, quads, quads + kPanelColumns,
                     sizeof *strip.quads);
          finish_before(std::min(finished + block_rows, start));
        }
        matmul.store_sums(sums[0], int8::kColumns);
      });
    }
    finish_before(rows_);
  }

 private:
  const Matrix& matrix_;
  const int rows_, blocks_;
  Line* const lines_;
  int8::Rounded* const scales_;
};

}  // namespace kvgrove::amx
