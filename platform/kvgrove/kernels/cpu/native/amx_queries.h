// The counterpart of queries.h on the matrix unit.
#pragma once

#include "amx.h"
#include "queries.h"

namespace kvgrove::amx {

class Queries {
  using Span = kvgrove::Span<BFloat16::Stored>;
  static constexpr int kTileLines = kTileTokens / 2;  // of one panel of values
  static constexpr int kSpanLines = kSpanTiles * kTileLines;

  // A line more in each row spreads a register's rows over the cache's sets.
  static constexpr int kScoreWidth = kSpanTokens + kLanes, kWeightWidth = kSpanTokens / 2 + kLanes;

 public:
  static bool serves(const Pool& pool) { return pool.head_dim % kStepValues == 0; }

  // `sums` is [rows, up to whole bands][head_dim].
  Queries(const Pool& pool, int rows, Softmax* softmax, float* sums)
      : dim_(pool.head_dim),
        steps_(dim_ / kStepValues),
        rows_(rows),
        packed_(scratch<Line, Queries>(bands_of(rows) * kBandRows * steps_)),
        values_(scratch<Line, Line>(dim_ / kPanelColumns * kSpanLines)),
        softmax_(softmax),
        sums_(sums) {}

  void pack(int row, const float* query, float scale) const {
    pack_row(query, dim_, scale, packed_, row);
  }

  // One band reads the values in place, with half steps. For more, it pays to gather them.
  void add(const Span& span, const Span& next) const {
    const int bands = bands_of(rows_);
    // The fetcher steps with each tile gathered, and in a band with each matmul and each row.
    const int matmuls = kSpanTiles / 2 * (1 + (bands == 1 ? 2 : 1) * steps_);
    const int steps = (bands == 1 ? 0 : kSpanTiles) + bands * matmuls + rows_;
    SpanFetcher fetcher(next, dim_ * kLineBytes, steps);
    if (bands > 1) gather_values(span, fetcher);
    for (int start = 0; start < rows_; start += kBandRows) {
      const int rows = std::min(kBandRows, rows_ - start);
      with_matmul(rows, [&](auto matmul) { add_band(matmul, span, fetcher, start, rows); });
    }
  }

 private:
  // A whole step takes the values of two tiles, which need not be neighbours in the pool.
  void gather_values(const Span& span, SpanFetcher& fetcher) const {
    for (int tile = 0; tile < span.tiles + span.tiles % 2; ++tile) {
      fetcher.step();
      const Line* const from = reinterpret_cast<const Line*>(span.values[tile]);
      for (int panel = 0; panel < dim_ / kPanelColumns; ++panel) {
        Line* const to = values_ + panel * kSpanLines + tile * kTileLines;
        KVGROVE_UNROLL
        for (int i = 0; i < kTileLines; ++i) {
          store(to + i, tile < span.tiles ? load(from + panel * kTileLines + i) : Vec{});
        }
      }
    }
  }

  template <class Matmul>
  __attribute__((noinline)) void add_band(Matmul matmul, const Span& span, SpanFetcher& fetcher,
                                          int start, int rows) const {
    const int tiles = span.tiles_seen(softmax_ + start, rows);
    if (tiles <= 0) return;
    const int tokens = (tiles + tiles % 2) * kTileTokens;
    const Line* const queries = packed_ + first_line(start, steps_);
    float* const sums = sums_ + start * dim_;

    const bool is_alone = rows == rows_;
    if (is_alone) Shapes(rows).apply();
    alignas(64) float scores[kBandRows][kScoreWidth];
    for (int tile = 0; tile < tiles; tile += 2) {
      const Line *first = reinterpret_cast<const Line*>(span.keys[tile]),
                 *second = reinterpret_cast<const Line*>(span.keys[tile + 1]);
      fetcher.step();
      matmul.clear();
      for (int step = 0; step < steps_; ++step) {
        matmul.add(queries + step * kBandRows, kLineBytes, first + step * kLines,
                   second + step * kLines);
      }
      matmul.store_sums(&scores[0][tile * kTileTokens], kScoreWidth);
    }

    alignas(64) BFloat16::Pair weights[kBandRows][kWeightWidth];
    for (int row = 0; row < rows; ++row) {
      fetcher.step();
      const float decay =
          softmax_[start + row].weigh<BFloat16>(scores[row], span.start, tokens, weights[row]);
      for (int i = 0; decay != 1.0f && i < dim_; i += kLanes) {
        store(sums + row * dim_ + i, load(sums + row * dim_ + i) * decay);
      }
    }

    if (is_alone) Shapes(rows, kTileLines).apply();
    for (int column = 0; column < dim_; column += kStripColumns) {
      const int panel = column / kPanelColumns;
      matmul.load_sums(sums + column, dim_);
      for (int tile = 0; tile < tiles; tile += is_alone ? 1 : 2) {
        const Line* const first =
            is_alone ? reinterpret_cast<const Line*>(span.values[tile]) + panel * kTileLines
                     : values_ + panel * kSpanLines + tile * kTileLines;
        fetcher.step();
        matmul.add(&weights[0][tile * kTileLines], sizeof *weights, first,
                   first + (is_alone ? kTileLines : kSpanLines));
      }
      matmul.store_sums(sums + column, dim_);
    }
    if (is_alone) Shapes().apply();
  }

  const int dim_, steps_, rows_;
  Line *const packed_, *const values_;  // the second is [panel][pair of tokens]
  Softmax* const softmax_;
  float* const sums_;
};

}  // namespace kvgrove::amx
