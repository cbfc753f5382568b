// The one inner loop: a few rows of activations times one or two panels, summed in registers.
//
// A sum adds its terms in the same order whatever the number of rows, so a row's result does not
// depend on its batch.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "formats.h"

namespace kvgrove {

constexpr int kStripPanels = 2;  // callers work on panels in twos
constexpr int kStripColumns = kStripPanels * kPanelColumns;
static_assert(kPanelColumns == kAbiPanelColumns && kStripColumns == kAbiStripColumns);
constexpr int kMaxRows = kAccumulators / std::max(kPanelVectors, kStripPanels);
constexpr int kLineBytes = 64;

// A band of activations is stored as [group of 16 columns][row][column], so that a row is packed
// by whole vectors and the matmul still reads one stream.
constexpr int kGroupColumns = 16, kGroupBlocks = kGroupColumns / 2;

constexpr int band_pairs(int width) {
  return (width + kGroupColumns - 1) / kGroupColumns * kGroupBlocks * kMaxRows;
}

// Panels are multiplied by several bands of rows in turn. Meanwhile each band fetches its share of
// the panels that come next, so that the memory bus and the arithmetic units are busy together.
struct Share {
  int64_t offset_bytes;
  int line_step;  // bytes to advance for each cache line multiplied

  Share(int64_t panel_bytes, int band, int bands)
      : offset_bytes(panel_bytes * band / bands), line_step((kLineBytes + bands - 1) / bands) {}
};

// With kFetchesNear, what is prefetched is about to be used, and goes to the innermost cache.
template <class Format, int kRows, bool kFetchesNear = false>
struct Matmul {
  using Stored = typename Format::Stored;
  using Pair = typename Format::Pair;
  using Panels = std::array<const Stored*, kStripPanels>;  // only the first kPanels are read

  // Few rows need a second panel to keep enough sums in flight.
  static constexpr bool kFitsStrip = kPanelVectors == 1 || kRows * kPanelVectors <= 4;
  static constexpr int kPanels = kFitsStrip ? kStripPanels : 1;
  static constexpr int kVectors = kPanels * kPanelVectors;

  Vec sums[kRows][kVectors];

  template <class Visit>
  KVGROVE_INLINE void each(Visit visit) {  // visit(sum, row, column)
    KVGROVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KVGROVE_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(sums[row][v], row, v * kLanes);
    }
  }

  KVGROVE_INLINE void clear() {
    each([](Vec& sum, int, int) { sum = Vec{}; });
  }

  // Row r's activations for block b are left[r * kRowStride + b].
  template <int kRowStride>
  KVGROVE_INLINE void add(const Pair* left, Panels right, int blocks, Panels next, Share share) {
    add_blocks<kRowStride>(left, right, blocks, next, share);
  }

  // For activations that pack_row has laid out.
  KVGROVE_INLINE void add_band(const Pair* left, Panels right, int blocks, Panels next,
                               Share share) {
    for (; blocks > 0; blocks -= kGroupBlocks, left += kGroupBlocks * kMaxRows) {
      add_blocks<kGroupBlocks>(left, right, std::min(blocks, kGroupBlocks), next, share);
    }
  }

 private:
  // Advances `right` and `share`.
  template <int kRowStride>
  KVGROVE_INLINE void add_blocks(const Pair* left, Panels& right, int blocks, Panels next,
                                 Share& share) {
    constexpr int kBlockBytes = kBlockValues * sizeof(Stored);
    constexpr int kBlockLines = std::max(kBlockBytes / kLineBytes, 1);
    const int step = kBlockBytes < kLineBytes ? (share.line_step + 1) / 2 : share.line_step;
#pragma GCC unroll 1
    for (const Pair* const end = left + blocks; left != end; ++left) {
      KVGROVE_UNROLL
      for (int line = 0; line < kBlockLines; ++line, share.offset_bytes += step) {
        KVGROVE_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          __builtin_prefetch(reinterpret_cast<const char*>(next[panel]) + share.offset_bytes, 0,
                             kFetchesNear ? 3 : 2);
        }
      }
      add_block<kRowStride>(left, right);
      right = {right[0] + kBlockValues, right[1] + kBlockValues};
    }
  }

  template <int kRowStride>
  KVGROVE_INLINE void add_block(const Pair* left, Panels right) {
    if constexpr (Format::kHasDotProduct) {
      const Bits blocks[] = {load<Bits>(right[0]), load<Bits>(right[1])};
      each([&](Vec& sum, int row, int column) {
        sum = Format::dot(sum, left[row * kRowStride], blocks[column / kLanes]);
      });
    } else {
      KVGROVE_UNROLL
      for (int half = 0; half < 2; ++half) {
        Vec weights[kVectors];
        KVGROVE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = Format::widen(right[v / kPanelVectors], half, v % kPanelVectors);
        }
        each([&](Vec& sum, int row, int column) {
          const Vec activation = splat(left[row * kRowStride].values[half]);
          sum = multiply_add(sum, activation, weights[column / kLanes]);
        });
        // Without this the compiler keeps the block in registers for its second row, and spills
        // sums.
        asm volatile("" ::: "memory");
      }
    }
  }
};

// Calls visit with `rows` as a compile-time constant.
template <int kRows = kMaxRows, class Visit>
KVGROVE_INLINE void with_rows(int rows, Visit visit) {
  if (rows == kRows) return visit(std::integral_constant<int, kRows>{});
  if constexpr (kRows > 1) with_rows<kRows - 1>(rows, visit);
}

// Rows cut into bands that are all about the same size.
struct Bands {
  int rows, count;
  explicit Bands(int rows, int most = kMaxRows) : rows(rows), count((rows + most - 1) / most) {}
  int start(int band) const { return int64_t(rows) * band / count; }
  int size(int band) const { return start(band + 1) - start(band); }
  int band_of(int row) const { return (int64_t(row + 1) * count - 1) / rows; }
};

// Lays out one row of a band for Matmul::add_band, padded with zeros to whole groups.
template <class Format>
void pack_row(const float* row, int width, float scale, typename Format::Pair* band, int index) {
  constexpr int kColumns = std::max(2 * kLanes, kGroupColumns);
  const auto pack = [&](const float* from, int column) {
    typename Format::Pair pairs[kColumns / 2];
    for (int i = 0; i < kColumns; i += 2 * kLanes) {
      Format::store_pairs(pairs + i / 2, load(from + i) * scale, load(from + i + kLanes) * scale);
    }
    for (int i = 0; i < kColumns && column + i < width; i += kGroupColumns) {
      std::memcpy(band + (column + i) / 2 * kMaxRows + index * kGroupBlocks, pairs + i / 2,
                  kGroupBlocks * sizeof *pairs);
    }
  };
  int column = 0;
  for (; column + kColumns <= width; column += kColumns) pack(row + column, column);
  if (column < width) {
    float rest[kColumns] = {};
    std::copy(row + column, row + width, rest);
    pack(rest, column);
  }
}

}  // namespace kvgrove
