// Stores int8 weights in 4 bits, and widens them again. kernels/int4.py defines the result.
//
// Each group of 32 weights has a grid of 16 evenly spaced int8 values, and a weight's code is its
// place on the grid. A vector's lanes are columns, so nothing here moves between lanes.
#pragma once

#include "int8_dots.h"

namespace kvgrove::int8 {

constexpr int kColumns = 32;  // of a strip. When gated, 16 of the gate and their 16 of up
constexpr int kBlockGroups = 2, kGroupQuads = kBlockQuads / kBlockGroups;
constexpr uint32_t kLowNibbles = 15 * kEachByte;

// One block of inputs, for all the columns of a strip.
struct Int4Block {
  uint8_t grids[kColumns][kBlockGroups];  // the step less 1, and above it the zero point's number
  // The low halves of a word's bytes are one quad, and the high halves the next.
  uint32_t codes[kBlockGroups][kGroupQuads / 2][kColumns];
};

KVGROVE_INLINE Bits in_both_halves(Bits low) { return low | low << 16; }
KVGROVE_INLINE Bits half_of(Bits halves, int half) { return half ? halves >> 16 : halves & 0xffff; }

// The code c stands for c * step - depth. Each lane has two grids, of 16 bits each.
struct Grids {
  ShortBits steps, depths;

  explicit KVGROVE_INLINE Grids(ShortBits bytes)
      : steps((bytes & 15) + 1), depths(steps * ((bytes >> 4) + 23) >> 2) {}

  // Those of a block's two groups.
  static KVGROVE_INLINE Grids of(const Int4Block& block, int first_column) {
    typedef uint8_t Bytes __attribute__((vector_size(kLanes * kBlockGroups)));
    return Grids(__builtin_convertvector(load<Bytes>(block.grids[first_column]), ShortBits));
  }
};

KVGROVE_INLINE void widen(const Int4Block& block, uint32_t (*quads)[kColumns]) {
  for (int column = 0; column < kColumns; column += kLanes) {
    const Grids grids = Grids::of(block, column);
    const Bits bases = (Bits)((uint16_t(kOffset) - grids.depths) * 0x0101);
    KVGROVE_UNROLL
    for (int group = 0; group < kBlockGroups; ++group) {
      const ShortBits step = (ShortBits)in_both_halves(half_of((Bits)grids.steps, group));
      const ShortBits base = (ShortBits)in_both_halves(half_of(bases, group));
      KVGROVE_UNROLL
      for (int quad = 0; quad < kGroupQuads; ++quad) {
        const Bits words = load<Bits>(&block.codes[group][quad / 2][column]);
        // Every value that is used fits in its byte, so two are worked out as one number.
        const ShortBits codes = (ShortBits)(words >> quad % 2 * 4 & kLowNibbles);
        store(&quads[group * kGroupQuads + quad][column], codes * step + base);
      }
    }
  }
}

// The search for the grids of one group of kLanes columns. A column's weights fill both halves of
// its lane.
class GridSearch {
  static constexpr int kVectors = 2 * kGroupQuads;
  static constexpr int16_t kLimit = 119;  // so that the nearest point of any grid is an int8 value

 public:
  GridSearch(const uint32_t (*quads)[kColumns], int first_column) {
    for (int v = 0; v < kVectors; ++v) {
      const Bits bytes = PairDot::weights(load<Bits>(&quads[v / 2][first_column]), v % 2);
      weights_[v] = clamp((Shorts)bytes - int16_t(kOffset), Shorts{} - kLimit, Shorts{} + kLimit);
    }
  }

  // The byte of the grid with the least squared error, among those near the weights' range.
  Bits best_grid() const {
    Shorts lows{}, highs{};
    for (const Shorts& each : weights_) {
      lows = each < lows ? each : lows;
      highs = each > highs ? each : highs;
    }
    const Ints below = larger_half(-lows), above = larger_half(highs);
    const Ints least_step = larger((above + below + 12) >> 4, larger(above, below) * 27 >> 8);
    Ints best{}, least_error = Ints{} + INT32_MAX;
    for (int extra = 0; extra < 2; ++extra) {
      const Ints step = larger(least_step, Ints{} + 1) + extra;
      const Ints centred = divide(7 * step - 2 * (above - below), step);
      const Ints first_zero = clamp(centred, Ints{} + 1, Ints{} + 13) - 1;
      for (int nth = 0; nth < 4; ++nth) {
        const Ints grid = (step - 1) | (first_zero + nth) << 4;
        Shorts squares{};
        round_to((Bits)grid, [&](int, Shorts, Shorts error) { squares += error * error; });
        const Ints error = (Ints)(half_of((Bits)squares, 0) + half_of((Bits)squares, 1));
        best = error < least_error ? grid : best;
        least_error = error < least_error ? error : least_error;
      }
    }
    return (Bits)best;
  }

  // Calls visit(vector, codes, errors) for the even and then the odd bytes of each quad.
  template <class Visit>
  KVGROVE_INLINE void round_to(Bits grid, Visit visit) const {
    const Grids grids((ShortBits)in_both_halves(grid));
    const Ints step = (Ints)(grid & 15) + 1;
    const ShortBits inverse = (ShortBits)in_both_halves((Bits)divide(4096 + (step >> 1), step));
    const Shorts top = (Shorts)grids.steps * 15;
    for (int v = 0; v < kVectors; ++v) {
      const Shorts height = weights_[v] + (Shorts)grids.depths;
      const ShortBits codes = ((ShortBits)clamp(height, Shorts{}, top) * inverse + 2048) >> 12;
      visit(v, (Shorts)codes, (Shorts)(codes * grids.steps) - height);
    }
  }

 private:
  template <class V>
  static KVGROVE_INLINE V larger(V a, V b) {
    return a > b ? a : b;
  }
  template <class V>
  static KVGROVE_INLINE V clamp(V value, V low, V high) {
    return larger(value < high ? value : high, low);
  }
  static KVGROVE_INLINE Ints larger_half(Shorts halves) {
    return larger((Ints)half_of((Bits)halves, 0), (Ints)half_of((Bits)halves, 1));
  }
  // Exact for numbers this small.
  static KVGROVE_INLINE Ints divide(Ints a, Ints b) {
    return __builtin_convertvector(
        __builtin_convertvector(a, Vec) / __builtin_convertvector(b, Vec), Ints);
  }

  Shorts weights_[kVectors];
};

inline void narrow(const uint32_t (*quads)[kColumns], Int4Block& block) {
  for (int column = 0; column < kColumns; column += kLanes) {
    for (int group = 0; group < kBlockGroups; ++group) {
      const GridSearch search(quads + group * kGroupQuads, column);
      const Bits grid = search.best_grid();
      for (int i = 0; i < kLanes; ++i) block.grids[column + i][group] = grid[i];
      Bits words[kGroupQuads / 2] = {};
      search.round_to(grid, [&](int v, Shorts codes, Shorts) {
        words[v / 4] |= (Bits)codes << (v % 2 * 8 + v / 2 % 2 * 4);
      });
      for (int i = 0; i < kGroupQuads / 2; ++i) store(&block.codes[group][i][column], words[i]);
    }
  }
}

}  // namespace kvgrove::int8
