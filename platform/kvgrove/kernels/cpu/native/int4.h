// x times the 4-bit strips of an int8 matrix, straight from their codes.
//
// The sums are the same integers as those of the widened strips, so a row's result depends neither
// on the kernel nor on its batch.
#pragma once

#include <numeric>

#include "int8.h"
#include "nibble_dots.h"

namespace kvgrove::int8 {

template <class Dot>
class Int4Kernel {
  using Small = NibbleDot<Dot>;
  using Fetcher = NibbleFetcher<sizeof(Int4Block) / kBlockGroups>;

  // One block of one band's activations.
  struct Block {
    uint32_t quads[kNibbleRows][kBlockQuads];
    int16_t totals[kNibbleRows][kBlockGroups];
  };

 public:
  // Where a product of bytes is as quick as one of codes, more rows repay widening the strip.
  static constexpr bool kServesManyRows = Dot::kPlanes > 1;

  static bool serves(const Matrix& matrix, int rows) {
    return matrix.int4_strips && (kServesManyRows || rows <= kNibbleRows);
  }

  Int4Kernel(const Matrix& matrix, int rows, void* packed)
      : matrix_(matrix),
        bands_(rows, kNibbleRows),
        blocks_(blocks_of(matrix.inputs)),
        packed_(static_cast<Block*>(packed)),
        rounded_(reinterpret_cast<Rounded*>(packed_ + int64_t(bands_.count) * blocks_)) {}

  const void* strip_at(int index) const { return strip_bytes_at(matrix_, index); }

  __attribute__((noinline)) void pack(int row, const float* x) const {
    const int band = bands_.band_of(row), i = row - bands_.start(band);
    Block* const blocks = packed_ + int64_t(band) * blocks_;
    rounded_[row] = quantize(x, matrix_.inputs, [&](int block, int quad, Bits quads) {
      store(&blocks[block].quads[i][quad], quads);
    });
    for (Block* block = blocks; block != blocks + blocks_; ++block) {
      for (int group = 0; group < kBlockGroups; ++group) {
        const auto* bytes = reinterpret_cast<const int8_t*>(&block->quads[i][group * kGroupQuads]);
        block->totals[i][group] = std::accumulate(bytes, bytes + 4 * kGroupQuads, int16_t{0});
      }
    }
    if (matrix_.int4_strips < count_strips(matrix_)) int8_kernel().pack(row, x);
  }

  __attribute__((noinline)) void multiply(int index, const void* next, float* out) const {
    if (index >= matrix_.int4_strips) return int8_kernel().multiply(index, next, out);
    const Int4Strip& strip = *static_cast<const Int4Strip*>(strip_at(index));
    Fetcher fetcher(fetch_header(next), blocks_ * sizeof(Int4Block), blocks_ * kBlockGroups,
                    bands_.count);
    for (int band = 0; band < bands_.count; ++band) {
      const int start = bands_.start(band), rows = bands_.size(band);
      alignas(64) uint32_t sums[kNibbleRows][kColumns];
      with_rows<kNibbleRows>(rows, [&](auto size) {
        fetcher = accumulate<size>(packed_ + int64_t(band) * blocks_, strip, fetcher, sums);
      });
      for (int i = 0; i < rows; ++i) {
        finish<0>(matrix_, sums[i], rounded_[start + i], strip.header, index,
                  out + int64_t(start + i) * matrix_.outputs);
      }
    }
  }

 private:
  // For the strips that are stored in 8 bits. Its activations follow this kernel's.
  Kernel<Dot> int8_kernel() const {
    const uintptr_t end = reinterpret_cast<uintptr_t>(rounded_ + bands_.rows);
    return Kernel<Dot>(matrix_, bands_.rows, reinterpret_cast<void*>(end + -end % kLineBytes));
  }

  template <int kRows>
  __attribute__((noinline)) Fetcher accumulate(const Block* blocks, const Int4Strip& strip,
                                               Fetcher fetcher, uint32_t (*out)[kColumns]) const {
    std::memset(out, 0, kRows * sizeof *out);
    for (int first = 0; first < kColumns; first += kNibbleVectors * kLanes) {
      const auto add_to_sums = [&](auto term) __attribute__((always_inline)) {
        KVGROVE_UNROLL
        for (int i = 0; i < kRows * kNibbleVectors; ++i) {
          const int row = i / kNibbleVectors, v = i % kNibbleVectors;
          uint32_t* const sum = &out[row][first + v * kLanes];
          store(sum, load<Bits>(sum) + term(row, v));
        }
      };
      const Int4Block* weights = strip.blocks;
      for (const Block *block = blocks, *end = blocks + blocks_; block != end; ++block, ++weights) {
        Bits steps[kNibbleVectors], bases[kNibbleVectors];
        KVGROVE_UNROLL
        for (int v = 0; v < kNibbleVectors; ++v) {
          const Grids grids = Grids::of(*weights, first + v * kLanes);
          steps[v] = (Bits)grids.steps;
          bases[v] = (Bits)-grids.depths;
        }
        add_to_sums([&](int row, int v) {
          return multiply_halves(Bits{} + load<uint32_t>(block->totals[row]), bases[v]);
        });
#pragma GCC unroll 1
        for (int group = 0; group < kBlockGroups; ++group) {
          fetcher.step();
          Bits sums[kRows][kNibbleVectors] = {};
          KVGROVE_UNROLL
          for (int quad = 0; quad < kGroupQuads; ++quad) {
            const uint32_t* const words = &weights->codes[group][quad / 2][first];
            add_nibbles<Dot>(
                sums, [&](int v) { return nibbles_of(words + v * kLanes, quad % 2); },
                [&](int row) { return block->quads[row][group * kGroupQuads + quad]; }, quad == 0);
          }
          add_to_sums([&](int row, int v) {
            return Small::times(sums[row][v], steps[v] >> 16 * group & 0xffff);
          });
        }
      }
    }
    return fetcher;
  }

  const Matrix& matrix_;
  const Bands bands_;
  const int blocks_;
  Block* const packed_;
  Rounded* const rounded_;
};

}  // namespace kvgrove::int8
