// Paged attention, reading pages in place.
//
// The step is cut into pieces: some query tokens against a range of one page table. The queries of
// a piece may come from many sequences, which is how a shared path is read once. Each piece leaves
// an unnormalised result per query, and a query's results are merged by log-sum-exp.
#pragma once

#include <limits>

#include "pool.h"
#include "product.h"
#include "threads.h"

namespace kvgrove {

// Piece and Step are mirrored in pieces.py and library.py.
struct Piece {
  int32_t first_entry, entries;  // its query tokens, in Step::entry_tokens
  int32_t sequence;              // whose page table
  int32_t start, stop;           // positions; start is on a tile's edge
};

struct Step {
  const Piece* pieces;
  const int32_t* entry_tokens;   // [entries]
  const int32_t* token_entries;  // [entries], grouped by token
  const int32_t* token_starts;   // [tokens + 1], into token_entries
  const int32_t* positions;      // [tokens]
  const int64_t* slots;          // [tokens]
  const int32_t* page_tables;
  int32_t piece_count, tokens, table_width;

  int64_t scores() const {  // of one head
    int64_t count = 0;
    for (const Piece* piece = pieces; piece != pieces + piece_count; ++piece) {
      count += int64_t(piece->entries) * (piece->stop - piece->start);
    }
    return count;
  }
};

// Room for the pieces' results, which all the threads of a team are given.
inline float* attention_results(const Pool& pool, const Step& step) {
  const int64_t entries = step.token_starts[step.tokens];
  return scratch<float, Step>(entries * pool.heads * (pool.value_dim + kPanelColumns));
}

template <class Format>
class AttentionKernel {
  using Stored = typename Format::Stored;
  using Pair = typename Format::Pair;

  static constexpr int kSpanTiles = 16;  // keys scored between two updates of the running softmax
  static constexpr int kSpanTokens = kSpanTiles * kTileTokens;
  static constexpr float kNoScore = -1e30f;
  static constexpr float kHeadroom = 16;

  // The running softmax of one query head. A weight is 2^(score - top). `top` rises only when a
  // score passes it by kHeadroom, so most spans take one pass. It is a whole number, so weights
  // round alike however the context is cut.
  struct Row {
    Vec total;
    float top;
    int visible;  // positions below this count
    float* sum;   // [value_dim]
  };

  struct Span {
    int start, tiles;
    const Stored *keys[kSpanTiles], *values[kSpanTiles];
  };

 public:
  AttentionKernel(const Pool& pool, const Step& step, int layer, const float* queries,
                  float* results)
      : pool_(pool),
        step_(step),
        layer_(layer),
        queries_(queries),
        group_(pool.heads / pool.kv_heads),
        result_floats_(pool.value_dim + kPanelColumns),
        results_(results) {}

  void attend_to_pieces(Team& team) const {
    const int tasks = step_.piece_count * pool_.kv_heads;
    team.each(tasks, [&](int task) {
      attend(task, task + team.threads < tasks ? task + team.threads : task);
    });
  }

  // Afterwards: one token's row of the output.
  void merge(int64_t token, float* out) const {
    const int32_t* first = step_.token_entries + step_.token_starts[token];
    const int32_t* last = step_.token_entries + step_.token_starts[token + 1];
    const int dim = pool_.head_dim, stats = pool_.value_dim;
    for (int head = 0; head < pool_.heads; ++head) {
      float top = kNoScore, total = 0;
      for (auto* entry = first; entry != last; ++entry) {
        top = std::max(top, result(*entry, head)[stats]);
      }
      float* to = out + head * dim;
      std::fill_n(to, dim, 0.0f);
      for (auto* entry = first; entry != last; ++entry) {
        const float* part = result(*entry, head);
        const float weight = exp2(splat(part[stats] - top))[0];
        total += weight * part[stats + 1];
        for (int i = 0; i < dim; ++i) to[i] += weight * part[i];
      }
      const float scale =
          pool_.read_scale<Format>(pool_.value_scales, layer_, head / group_) / total;
      for (int i = 0; i < dim; ++i) to[i] *= scale;
    }
  }

 private:
  // [value_dim] weighted values, then the top score and the total weight.
  float* result(int64_t entry, int head) const {
    return results_ + (entry * pool_.heads + head) * result_floats_;
  }

  const Piece& piece_of(int task) const { return step_.pieces[task / pool_.kv_heads]; }

  // Tiles past the piece's end repeat its last, so that they are safe to read.
  Span span_of(int task, int start) const {
    const Piece& piece = piece_of(task);
    const int32_t* table = step_.page_tables + int64_t(piece.sequence) * step_.table_width;
    Span span;
    span.start = start;
    span.tiles = std::min(kSpanTiles, (piece.stop - start + kTileTokens - 1) / kTileTokens);
    for (int i = 0; i < kSpanTiles; ++i) {
      const int nth = start / kTileTokens + std::min(i, span.tiles - 1);
      const int64_t page = table[nth / pool_.page_tiles];
      const int64_t tile = page * pool_.page_tiles + nth % pool_.page_tiles;
      span.keys[i] = pool_.tile<Stored>(layer_, task % pool_.kv_heads, tile);
      span.values[i] = span.keys[i] + pool_.key_values();
    }
    return span;
  }

  // Slots past the end hold leftovers, and a weight of zero would not cancel a NaN among them.
  const Stored* without_leftovers(const Stored* values, int tokens) const {
    Stored* copy = scratch<Stored, Span>(pool_.value_values());
    std::copy_n(values, pool_.value_values(), copy);
    for (int panel = 0; panel < pool_.value_values(); panel += kValuePanelValues) {
      for (int token = tokens; token < kTileTokens; ++token) {
        for (int i = 0; i < kPanelColumns; ++i) copy[panel + Format::index(token, i)] = 0;
      }
    }
    return copy;
  }

  // One piece, for the query heads of one KV head.
  void attend(int task, int next_task) const {
    const Piece& piece = piece_of(task);
    const Bands bands(piece.entries * group_);
    const int band_pairs = kvgrove::band_pairs(pool_.head_dim);
    Pair* const queries = scratch<Pair, Piece>(bands.count * band_pairs);
    Row* const rows = scratch<Row, Row>(bands.rows);

    const float scale = kLog2E / std::sqrt(float(pool_.head_dim)) *
                        pool_.read_scale<Format>(pool_.key_scales, layer_, task % pool_.kv_heads);
    for (int band = 0; band < bands.count; ++band) {
      for (int i = 0; i < bands.size(band); ++i) {
        const int row = bands.start(band) + i;
        const int entry = piece.first_entry + row / group_;
        const int head = task % pool_.kv_heads * group_ + row % group_;
        const int64_t token = step_.entry_tokens[entry];
        const float* query = queries_ + (token * pool_.heads + head) * pool_.head_dim;
        pack_row<Format>(query, pool_.head_dim, scale, queries + band * band_pairs, i);
        const int visible = std::min(step_.positions[token] + 1, piece.stop);
        rows[row] = {Vec{}, kNoScore, visible, result(entry, head)};
        std::fill_n(rows[row].sum, pool_.value_dim, 0.0f);
      }
    }

    Span span = span_of(task, piece.start);
    for (int start = piece.start; start < piece.stop; start += kSpanTokens) {
      const bool is_last = start + kSpanTokens >= piece.stop;
      const Span next = is_last ? span_of(next_task, piece_of(next_task).start)
                                : span_of(task, start + kSpanTokens);
      if (is_last && piece.stop % kTileTokens) {
        const Stored*& values = span.values[span.tiles - 1];
        values = without_leftovers(values, piece.stop % kTileTokens);
      }
      for (int band = 0; band < bands.count; ++band) {
        with_rows(bands.size(band), [&](auto size) {
          add_span<size>(queries + band * band_pairs, rows + bands.start(band), span, next, band,
                         bands.count);
        });
      }
      span = next;
    }

    for (Row* row = rows; row != rows + bands.rows; ++row) {
      row->sum[pool_.value_dim] = row->top;
      row->sum[pool_.value_dim + 1] = lane_sum(row->total);
    }
  }

  template <int kRows>
  __attribute__((noinline)) void add_span(const Pair* queries, Row* rows, const Span& span,
                                          const Span& next, int band, int bands) const {
    int visible = 0;
    for (int row = 0; row < kRows; ++row) visible = std::max(visible, rows[row].visible);
    const int tiles = std::min(span.tiles, (visible - span.start + kTileTokens - 1) / kTileTokens);
    if (tiles <= 0) return;
    const int tokens = (tiles + kStripPanels - 1) / kStripPanels * kStripColumns;

    const Share key_share(pool_.key_values() * sizeof(Stored), band, bands);
    const Share value_share(kValuePanelValues * sizeof(Stored), band, bands);

    Product<Format, kRows> product;
    alignas(64) float scores[kRows][kSpanTokens];
    for (int tile = 0; tile < tiles; tile += product.kPanels) {
      const int second = tile + product.kPanels - 1;
      product.clear();
      product.add_band(queries, {span.keys[tile], span.keys[second]}, pool_.head_dim / 2,
                       {next.keys[tile], next.keys[second]}, key_share);
      product.each([&](Vec& sum, int row, int column) {
        store(&scores[row][tile * kTileTokens + column], sum);
      });
    }

    alignas(64) Pair weights[kRows][kSpanTokens / 2];
    float decays[kRows];
    for (int row = 0; row < kRows; ++row) {
      const int seen = std::clamp(rows[row].visible - span.start, 0, tokens);
      std::fill(scores[row] + seen, scores[row] + tokens, -std::numeric_limits<float>::infinity());
      decays[row] = weigh(scores[row], tokens, rows[row], weights[row]);
    }

    for (int first = 0; first < pool_.value_dim; first += product.kPanels * kPanelColumns) {
      product.each([&](Vec& sum, int row, int column) {
        sum = load(rows[row].sum + first + column) * decays[row];
      });
      const int panel = first * kTileTokens, second = panel + kValuePanelValues;
      for (int tile = 0; tile < tiles; ++tile) {
        const Stored *values = span.values[tile], *ahead = next.values[tile];
        product.template add<kSpanTokens / 2>(&weights[0][tile * kTileTokens / 2],
                                              {values + panel, values + second}, kTileTokens / 2,
                                              {ahead + panel, ahead + second}, value_share);
      }
      product.each(
          [&](Vec& sum, int row, int column) { store(rows[row].sum + first + column, sum); });
    }
  }

  // Turns scores into weights. Returns the factor by which the row's earlier sums shrink.
  static KVGROVE_INLINE float weigh(const float* scores, int tokens, Row& row, Pair* weights) {
    if (row.top != kNoScore && try_to_weigh(scores, tokens, row, weights)) return 1.0f;
    Vec tops = splat(row.top);
    for (int i = 0; i < tokens; i += 2 * kLanes) {
      tops = maximum(tops, maximum(load(scores + i), load(scores + i + kLanes)));
    }
    const float top = std::ceil(lane_max(tops)), decay = exp2(splat(row.top - top))[0];
    row.top = top;
    row.total *= decay;
    try_to_weigh(scores, tokens, row, weights);
    return decay;
  }

  // Fails, and leaves the row as it was, if a score is too far above the row's top.
  static KVGROVE_INLINE bool try_to_weigh(const float* scores, int tokens, Row& row,
                                          Pair* weights) {
    constexpr bool kRounds = Format::kHasDotProduct;
    const Vec top = splat(row.top);
    Vec highest{}, total = row.total;
    for (int i = 0; i < tokens; i += 2 * kLanes) {
      const Vec exponents[] = {load(scores + i) - top, load(scores + i + kLanes) - top};
      const Vec first = exp2<kRounds>(exponents[0]), second = exp2<kRounds>(exponents[1]);
      highest = maximum(maximum(exponents[0], exponents[1]), highest);
      Format::store_pairs(weights + i / 2, first, second);
      if constexpr (kRounds) {  // add up the weights as they were rounded
        total = Format::dot(total, Format::kOnes, load<Bits>(weights + i / 2));
      } else {
        total += first + second;
      }
    }
    if (lane_max(highest) > kHeadroom) return false;
    row.total = total;
    return true;
  }

  const Pool& pool_;
  const Step& step_;
  const int layer_;
  const float* const queries_;
  const int group_;
  const int result_floats_;
  float* const results_;
};

}  // namespace kvgrove
