// x times an int8 matrix, with bias and gating fused.
//
// Sums are integers and each row has its own scale, so a row's result does not depend on its batch.
#pragma once

#include "int8_strips.h"
#include "linear.h"

namespace kvgrove::int8 {

// Turns a row's sums with one strip into outputs. The sums hold kSumsOffset times the row's total.
template <uint32_t kSumsOffset>
KVGROVE_INLINE void finish(const Matrix& matrix, const uint32_t* sums, Rounded row,
                           const Header& header, int strip, float* out) {
  const auto column = [&](int i) {
    const Ints sum = (Ints)(load<Bits>(sums + i) - kSumsOffset * row.total);
    const Vec scaled = __builtin_convertvector(sum, Vec) * row.scale;
    return scaled * load(header.scales + i) + load(header.bias + i);
  };
  const int width = matrix.gated ? kColumns / 2 : kColumns;
  const int count = std::min(width, matrix.outputs - strip * width);
  float* const to = out + strip * width;
  for (int i = 0; i < count; i += kLanes) {
    const Vec value =
        matrix.gated ? apply_glu(matrix.glu, column(i), column(kColumns / 2 + i)) : column(i);
    if (i + kLanes <= count) {
      store(to + i, value);
    } else {
      for (int lane = 0; i + lane < count; ++lane) to[i + lane] = value[lane];
    }
  }
}

// Returns what follows the header.
KVGROVE_INLINE const char* fetch_header(const void* strip) {
  const char* const bytes = static_cast<const char*>(strip);
  for (size_t line = 0; line < sizeof(Header); line += kLineBytes) {
    __builtin_prefetch(bytes + line, 0, 2);
  }
  return bytes + sizeof(Header);
}

// The counterpart of LinearKernel. A strip of 4 bits is widened once, for all the rows.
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
        packed_(static_cast<Block*>(packed)),
        rounded_(reinterpret_cast<Rounded*>(packed_ + int64_t(bands_.count) * blocks_)) {}

  const void* strip_at(int index) const { return strip_bytes_at(matrix_, index); }

  __attribute__((noinline)) void pack(int row, const float* x) const {
    const int band = bands_.band_of(row), i = row - bands_.start(band);
    Block* const blocks = packed_ + int64_t(band) * blocks_;
    const auto emit = [&](int block, int quad, Bits quads) {
      for (int plane = 0; plane < Dot::kPlanes; ++plane) {
        store(&blocks[block].quads[i][plane][quad], Dot::activations(quads, plane));
      }
    };
    rounded_[row] = quantize(x, matrix_.inputs, emit);
  }

  __attribute__((noinline)) void multiply(int index, const void* next, float* out) const {
    const Strip& strip = widened_strip(matrix_, index);
    const char* const ahead = fetch_header(next);
    const int64_t ahead_bytes = strip_bytes(matrix_, index) - sizeof(Header);
    const int64_t lines = int64_t(blocks_) * kBlockInputs * kColumns / kLineBytes * bands_.count;
    const int line_step = (ahead_bytes + lines - 1) / lines;
    for (int band = 0; band < bands_.count; ++band) {
      const int start = bands_.start(band), rows = bands_.size(band);
      alignas(64) uint32_t sums[kMaxRows][kColumns];
      with_rows(rows, [&](auto size) {
        accumulate<size>(packed_ + int64_t(band) * blocks_, strip,
                         ahead + ahead_bytes / 2 * band / bands_.count, ahead_bytes / 2, line_step,
                         sums);
      });
      for (int i = 0; i < rows; ++i) {
        finish<Dot::kOffset>(matrix_, sums[i], rounded_[start + i], strip.header, index,
                             out + int64_t(start + i) * matrix_.outputs);
      }
    }
  }

 private:
  // Meanwhile it fetches from `ahead` and from `half_bytes` further on, as NibbleFetcher does.
  template <int kRows>
  __attribute__((noinline)) void accumulate(const Block* blocks, const Strip& strip,
                                            const char* ahead, int64_t half_bytes, int line_step,
                                            uint32_t (*out)[kColumns]) const {
    // The whole strip at once where sums and weights fit in the registers, and else half of it.
    constexpr int kPasses = (kRows + 1) * kColumns <= (kAccumulators + 2) * kLanes ? 1 : 2;
    constexpr int kVectors = kColumns / kLanes / kPasses;
    for (int first = 0; first < kColumns; first += kVectors * kLanes) {
      Bits sums[kRows][kVectors] = {};
      const uint32_t* right = &strip.quads[0][first];
      const char* fetched = first ? ahead + half_bytes : ahead;
      for (const Block *block = blocks, *end = blocks + blocks_; block != end; ++block) {
#pragma GCC unroll 1
        for (int quad = 0; quad < kBlockQuads; ++quad, right += kColumns) {
          __builtin_prefetch(fetched, 0, 2);
          if constexpr (kPasses == 1) __builtin_prefetch(fetched + half_bytes, 0, 2);
          fetched += line_step;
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

  const Matrix& matrix_;
  const Bands bands_;
  const int blocks_;
  Block* const packed_;
  Rounded* const rounded_;
};

}  // namespace kvgrove::int8
