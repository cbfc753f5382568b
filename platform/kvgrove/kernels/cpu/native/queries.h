// Some query heads on their way along the keys and values of one KV head, a span at a time.
#pragma once

#include "matmul.h"
#include "pool.h"
#include "softmax.h"
#include "threads.h"

namespace kvgrove {

constexpr int kSpanTiles = 16;  // keys scored between two updates of the running softmax
constexpr int kSpanTokens = kSpanTiles * kTileTokens;

// Entries past `tiles` repeat the last, so that they are safe to read.
template <class Stored>
struct Span {
  int start, tokens, tiles;
  const Stored *keys[kSpanTiles], *values[kSpanTiles];

  // How many of the tiles any of these rows can see. May be negative.
  int tiles_seen(const Softmax* rows, int count) const {
    int visible = 0;
    for (int row = 0; row < count; ++row) visible = std::max(visible, rows[row].visible);
    return std::min(tiles, (visible - start + kTileTokens - 1) / kTileTokens);
  }
};

// Asks for a span's tiles in even parts, so that memory is never idle.
class SpanFetcher {
 public:
  template <class Stored>
  SpanFetcher(const Span<Stored>& span, int tile_bytes, int steps)
      : tiles_(span.tiles),
        tile_lines_(tile_bytes / kLineBytes),
        step_lines_((span.tiles * tile_lines_ + steps - 1) / steps) {
    for (int i = 0; i < kSpanTiles; ++i) starts_[i] = reinterpret_cast<const char*>(span.keys[i]);
  }

  KVGROVE_INLINE void step() {
    for (int due = step_lines_; due > 0 && tile_ != tiles_;) {
      const int count = std::min(due, tile_lines_ - line_);
      const char* const from = starts_[tile_] + line_ * kLineBytes;
      for (int i = 0; i < count; ++i) __builtin_prefetch(from + i * kLineBytes, 0, 2);
      due -= count;
      if ((line_ += count) == tile_lines_) ++tile_, line_ = 0;
    }
  }

 private:
  const char* starts_[kSpanTiles];
  const int tiles_, tile_lines_, step_lines_;
  int tile_ = 0, line_ = 0;
};

template <class Format>
class Queries {
  using Stored = typename Format::Stored;
  using Pair = typename Format::Pair;

 public:
  // `sums` is [rows][value_dim].
  Queries(const Pool& pool, int rows, Softmax* softmax, float* sums)
      : pool_(pool),
        bands_(rows),
        band_pairs_(band_pairs(pool.head_dim)),
        packed_(scratch<Pair, Queries>(bands_.count * band_pairs_)),
        softmax_(softmax),
        sums_(sums) {}

  void pack(int row, const float* query, float scale) const {
    const int band = bands_.band_of(row);
    pack_row<Format>(query, pool_.head_dim, scale, packed_ + band * band_pairs_,
                     row - bands_.start(band));
  }

  // Fetches `next` meanwhile.
  void add(const Span<Stored>& span, const Span<Stored>& next) const {
    for (int band = 0; band < bands_.count; ++band) {
      with_rows(bands_.size(band), [&](auto size) { add_band<size>(span, next, band); });
    }
  }

 private:
  template <int kRows>
  __attribute__((noinline)) void add_band(const Span<Stored>& span, const Span<Stored>& next,
                                          int band) const {
    const Pair* const queries = packed_ + band * band_pairs_;
    Softmax* const rows = softmax_ + bands_.start(band);
    const int dim = pool_.value_dim;
    float* const sums = sums_ + bands_.start(band) * dim;
    const int tiles = span.tiles_seen(rows, kRows);
    if (tiles <= 0) return;
    const int tokens = (tiles + kStripPanels - 1) / kStripPanels * kStripColumns;

    const Share key_share(pool_.key_values() * sizeof(Stored), band, bands_.count);
    const Share value_share(kValuePanelValues * sizeof(Stored), band, bands_.count);

    Matmul<Format, kRows> matmul;
    alignas(64) float scores[kRows][kSpanTokens];
    for (int tile = 0; tile < tiles; tile += matmul.kPanels) {
      const int second = tile + matmul.kPanels - 1;
      matmul.clear();
      matmul.add_band(queries, {span.keys[tile], span.keys[second]}, pool_.head_dim / 2,
                      {next.keys[tile], next.keys[second]}, key_share);
      matmul.each([&](Vec& sum, int row, int column) {
        store(&scores[row][tile * kTileTokens + column], sum);
      });
    }

    alignas(64) Pair weights[kRows][kSpanTokens / 2];
    float decays[kRows];
    for (int row = 0; row < kRows; ++row) {
      decays[row] = rows[row].weigh<Format>(scores[row], span.start, tokens, weights[row]);
    }

    for (int first = 0; first < dim; first += matmul.kPanels * kPanelColumns) {
      matmul.each([&](Vec& sum, int row, int column) {
        sum = load(sums + row * dim + first + column) * decays[row];
      });
      const int panel = first * kTileTokens, second = panel + kValuePanelValues;
      for (int tile = 0; tile < tiles; ++tile) {
        const Stored *values = span.values[tile], *ahead = next.values[tile];
        matmul.template add<kSpanTokens / 2>(&weights[0][tile * kTileTokens / 2],
                                             {values + panel, values + second}, kTileTokens / 2,
                                             {ahead + panel, ahead + second}, value_share);
      }
      matmul.each(
          [&](Vec& sum, int row, int column) { store(sums + row * dim + first + column, sum); });
    }
  }

  const Pool& pool_;
  const Bands bands_;
  const int band_pairs_;
  Pair* const packed_;
  Softmax* const softmax_;
  float* const sums_;
};

}  // namespace kvgrove
