// The counterpart of queries.h on the matrix unit.
#pragma once

#include "amx.h"
#include "queries.h"

namespace kvgrove::amx {

class Queries {
  using Span = kvgrove::Span<BFloat16::Stored>;
  static constexpr int kTileLines = kTileTokens / 2;  // of one panel of values
  static constexpr int kSpanLines = kSpanTiles * kTileLines;

 public:
  // The heads of one decoding token are quicker in vectors, which need no gathering.
  static bool serves(const Pool& pool, int rows) {
    return pool.head_dim % kStepValues == 0 && rows > 4;
  }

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

  void add(const Span& span, const Span& next) const {
    gather_values(span);
    for (int start = 0; start < rows_; start += kBandRows) {
      const int rows = std::min(kBandRows, rows_ - start);
      with_product(rows, [&](auto product) { add_band(product, span, next, start, rows); });
    }
  }

 private:
  // A step takes the values of two tiles, which need not be neighbours in the pool.
  void gather_values(const Span& span) const {
    for (int tile = 0; tile < span.tiles + span.tiles % 2; ++tile) {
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

  // Each row fetches its part of the span's lines. A tile's values follow its keys.
  void fetch_share(const Span& span, int row) const {
    const int parts = 2 * dim_ / kLines;  // of a tile, each of half a register
    for (int part = row; part < span.tiles * parts; part += rows_) {
      const Line* const tile = reinterpret_cast<const Line*>(span.keys[part / parts]);
      fetch(tile + part % parts * kTileLines, kTileLines);
    }
  }

  template <class Product>
  __attribute__((noinline)) void add_band(Product product, const Span& span, const Span& next,
                                          int start, int rows) const {
    const int tiles = span.tiles_seen(softmax_ + start, rows);
    if (tiles <= 0) return;
    const int tokens = (tiles + tiles % 2) * kTileTokens;
    const Line* const queries = packed_ + first_line(start, steps_);
    float* const sums = sums_ + start * dim_;

    // A line more in each row spreads a register's rows over the cache's sets.
    constexpr int kWidth = kSpanTokens + kLanes;
    alignas(64) float scores[kBandRows][kWidth];
    for (int tile = 0; tile < tiles; tile += 2) {
      const Line *first = reinterpret_cast<const Line*>(span.keys[tile]),
                 *second = reinterpret_cast<const Line*>(span.keys[tile + 1]);
      product.clear();
      for (int step = 0; step < steps_; ++step) {
        product.add(queries + step * kBandRows, kLineBytes, first + step * kLines,
                    second + step * kLines);
      }
      product.store_sums(&scores[0][tile * kTileTokens], kWidth);
    }

    alignas(64) BFloat16::Pair weights[kBandRows][kSpanTokens / 2 + kLanes];
    for (int row = 0; row < rows; ++row) {
      fetch_share(next, start + row);
      const float decay =
          softmax_[start + row].weigh<BFloat16>(scores[row], span.start, tokens, weights[row]);
      for (int i = 0; decay != 1.0f && i < dim_; i += kLanes) {
        store(sums + row * dim_ + i, load(sums + row * dim_ + i) * decay);
      }
    }

    for (int column = 0; column < dim_; column += kStripColumns) {
      const Line* const values = values_ + column / kPanelColumns * kSpanLines;
      product.load_sums(sums + column, dim_);
      for (int pair = 0; pair < tokens / 2; pair += kLines) {
        product.add(&weights[0][pair], sizeof *weights, values + pair, values + kSpanLines + pair);
      }
      product.store_sums(sums + column, dim_);
    }
  }

  const int dim_, steps_, rows_;
  Line *const packed_, *const values_;  // the second is [panel][pair of tokens]
  Softmax* const softmax_;
  float* const sums_;
};

}  // namespace kvgrove::amx
