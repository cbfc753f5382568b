// x times an int8 matrix, with bias and gating fused.
//
// Sums are integers and each row has its own scale, so a row's result does not depend on its batch.
#pragma once

#include "int8_dots.h"
#include "linear.h"

namespace kvgrove::int8 {

constexpr int kColumns = 32;       // of a strip. When gated, 16 of the gate and their 16 of up
constexpr uint32_t kOffset = 128;  // added to each weight, since VNNI wants one side unsigned

// Matrix::panels is an array of strips.
struct Strip {
  float scales[kColumns], bias[kColumns];
  uint32_t quads[][kColumns];  // [blocks * kBlockQuads]

  static int64_t bytes(const Matrix& matrix) {
    return sizeof(Strip) + int64_t(blocks_of(matrix.inputs)) * kBlockInputs * kColumns;
  }
  static Strip* at(const Matrix& matrix, int index) {
    return (Strip*)(static_cast<const char*>(matrix.panels) + index * bytes(matrix));
  }
};

inline int64_t matrix_bytes(const Matrix& matrix) {
  const int64_t columns = int64_t(matrix.outputs) * (matrix.gated ? 2 : 1);
  return (columns + kColumns - 1) / kColumns * Strip::bytes(matrix);
}

// Stores the rows first..first + count - 1 of the weight. `bias` has one for each of all its rows.
inline void fill(const Matrix& matrix, const float* rows, const float* bias, int first, int count) {
  const int width = matrix.gated ? kColumns / 2 : kColumns;
#pragma omp parallel for if (int64_t(count) * matrix.inputs >= kParallelValues)
  for (int row = first; row < first + count; ++row) {
    const int output = row % matrix.outputs, column = row / matrix.outputs * width + output % width;
    Strip& strip = *Strip::at(matrix, output / width);
    const auto emit = [&](int block, int quad, Bits quads) {
      quads ^= kOffset * 0x01010101;
      auto* to = strip.quads + block * kBlockQuads + quad;
      for (int i = 0; i < kLanes; ++i) to[i][column] = quads[i];
    };
    const float* from = rows + int64_t(row - first) * matrix.inputs;
    strip.scales[column] = quantize(from, matrix.inputs, emit).scale / kBlockInputs;
    strip.bias[column] = bias ? bias[row] : 0.0f;
  }
}

// Gives back a row of a matrix that is not gated. The rotation is its own inverse.
inline void read_row(const Matrix& matrix, int row, float* out) {
  const Strip& strip = *Strip::at(matrix, row / kColumns);
  const int column = row % kColumns;
  for (int first = 0; first < matrix.inputs; first += kBlockInputs) {
    Vec block[kBlockVectors];
    for (int i = 0; i < kBlockInputs; ++i) {
      const uint32_t quad = strip.quads[first / 4 + i % kBlockQuads][column];
      block[i / kLanes][i % kLanes] = float(quad >> i / kBlockQuads * 8 & 0xff) - kOffset;
    }
    rotate(block);
    for (Vec& values : block) values *= strip.scales[column];
    std::memcpy(out + first, block, std::min(kBlockInputs, matrix.inputs - first) * sizeof(float));
  }
}

// The counterpart of LinearKernel.
template <class Dot>
class Kernel {
  // One block of one band's activations.
  struct Block {
    uint32_t quads[kMaxRows][Dot::kPlanes][kBlockQuads];
  };

 public:
  Kernel(const Matrix& matrix, int rows, void* packed)
      : matrix_(matrix),
        bands_(rows),
        blocks_(blocks_of(matrix.inputs)),
        strip_outputs_(matrix.gated ? kColumns / 2 : kColumns),
        packed_(static_cast<Block*>(packed)),
        rounded_(reinterpret_cast<Rounded*>(packed_ + int64_t(bands_.count) * blocks_)) {}

  const void* strip_at(int index) const { return Strip::at(matrix_, index); }

  void pack(int row, const float* x) const {
    const int band = bands_.band_of(row), i = row - bands_.start(band);
    Block* const blocks = packed_ + int64_t(band) * blocks_;
    const auto emit = [&](int block, int quad, Bits quads) {
      for (int plane = 0; plane < Dot::kPlanes; ++plane) {
        store(&blocks[block].quads[i][plane][quad], Dot::activations(quads, plane));
      }
    };
    rounded_[row] = quantize(x, matrix_.inputs, emit);
  }

  void multiply(int index, const void* next, float* out) const {
    const Strip& strip = *Strip::at(matrix_, index);
    const int first = index * strip_outputs_;
    const int count = std::min(strip_outputs_, matrix_.outputs - first);
    const char* const ahead = static_cast<const char*>(next);
    for (size_t line = 0; line < sizeof(Strip); line += kLineBytes) {
      __builtin_prefetch(ahead + line, 0, 2);
    }
    for (int band = 0; band < bands_.count; ++band) {
      const int start = bands_.start(band), rows = bands_.size(band);
      float* const to = out + int64_t(start) * matrix_.outputs + first;
      const Share share(Strip::bytes(matrix_) - sizeof(Strip), band, bands_.count);
      alignas(64) uint32_t sums[kMaxRows][kColumns];
      with_rows(rows, [&](auto size) {
        accumulate<size>(packed_ + int64_t(band) * blocks_, strip,
                         ahead + sizeof(Strip) + share.offset_bytes, share.line_step, sums);
      });
      for (int i = 0; i < rows; ++i) {
        finish(sums[i], rounded_[start + i], strip, to + int64_t(i) * matrix_.outputs, count);
      }
    }
  }

 protected:
  template <int kRows>
  __attribute__((noinline)) void accumulate(const Block* blocks, const Strip& strip,
                                            const char* ahead, int line_step,
                                            uint32_t (*out)[kColumns]) const {
    // The whole strip at once where sums and weights fit in the registers, and else half of it.
    constexpr int kPasses = (kRows + 1) * kColumns <= (kAccumulators + 2) * kLanes ? 1 : 2;
    constexpr int kVectors = kColumns / kLanes / kPasses;
    for (int first = 0; first < kColumns; first += kVectors * kLanes) {
      Bits sums[kRows][kVectors] = {};
      const uint32_t* right = &strip.quads[0][first];
      for (const Block *block = blocks, *end = blocks + blocks_; block != end; ++block) {
#pragma GCC unroll 1
        for (int quad = 0; quad < kBlockQuads; ++quad, right += kColumns) {
          KVGROVE_UNROLL
          for (int line = 0; line < 2 / kPasses; ++line, ahead += line_step) {
            __builtin_prefetch(ahead, 0, 2);
          }
          add_quad(sums, *block, quad, right);
        }
      }
      KVGROVE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        store(&out[i / kVectors][first + i % kVectors * kLanes], sums[i / kVectors][i % kVectors]);
      }
    }
  }

  template <int kRows, int kVectors>
  static KVGROVE_INLINE void add_quad(Bits (&sums)[kRows][kVectors], const Block& block, int quad,
                                      const uint32_t* right) {
    KVGROVE_UNROLL
    for (int plane = 0; plane < Dot::kPlanes; ++plane) {
      Bits weights[kVectors];
      KVGROVE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = Dot::weights(load<Bits>(right + v * kLanes), plane);
      }
      KVGROVE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Bits left = Bits{} + block.quads[row][plane][quad];
        KVGROVE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot::add(sums[row][v], weights[v], left);
      }
      // Without this the compiler keeps the weights in registers for the second plane, and spills.
      if constexpr (Dot::kPlanes > 1) asm volatile("" ::: "memory");
    }
  }

  KVGROVE_INLINE void finish(const uint32_t* sums, Rounded row, const Strip& strip, float* to,
                             int count) const {
    const auto column = [&](int i) {
      const Ints sum = (Ints)(load<Bits>(sums + i) - kOffset * row.total);
      const Vec scaled = __builtin_convertvector(sum, Vec) * row.scale;
      return scaled * load(strip.scales + i) + load(strip.bias + i);
    };
    for (int i = 0; i < count; i += kLanes) {
      const Vec value =
          matrix_.gated ? apply_glu(matrix_.glu, column(i), column(kColumns / 2 + i)) : column(i);
      if (i + kLanes <= count) {
        store(to + i, value);
      } else {
        for (int lane = 0; i + lane < count; ++lane) to[i + lane] = value[lane];
      }
    }
  }

  const Matrix& matrix_;
  const Bands bands_;
  const int blocks_, strip_outputs_;
  Block* const packed_;
  Rounded* const rounded_;
};

}  // namespace kvgrove::int8
