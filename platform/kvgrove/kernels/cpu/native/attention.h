// Paged attention, reading pages in place.
//
// The step is cut into pieces: some query tokens against a range of one page table. The queries of
// a piece may come from many sequences, which is how a shared path is read once. Each piece leaves
// an unnormalised result per query, and a query's results are merged by log-sum-exp.
#pragma once

#include "amx.h"
#include "int8_queries.h"
#include "queries.h"

#if defined(KVGROVE_AMX)
#include "amx_int8_queries.h"
#include "amx_queries.h"
#endif

namespace kvgrove {

// How many scores one head computes.
inline int64_t count_scores(const Step& step) {
  int64_t count = 0;
  for (const Piece* piece = step.pieces; piece != step.pieces + step.piece_count; ++piece) {
    count += int64_t(piece->entries) * (piece->stop - piece->start);
  }
  return count;
}

// Of the pieces' results.
inline int64_t count_result_floats(const PoolLayout& pool, const Step& step) {
  return int64_t(step.token_starts[step.tokens]) * pool.heads * (pool.value_dim + kPanelColumns);
}

// Room for them, which all the threads of a team are given.
inline float* attention_results(int64_t floats) { return scratch<float, Step>(floats); }

template <class Format>
class AttentionKernel {
  using Stored = typename Format::Stored;
  using Span = kvgrove::Span<Stored>;
  static constexpr bool kIsInt8 = std::is_same_v<Format, Int8Kv>;

 public:
  AttentionKernel(const Pool& pool, const Step& step, int layer, const float* queries,
                  float score_scale, const float* sinks, float* results)
      : pool_(pool),
        step_(step),
        layer_(layer),
        queries_(queries),
        score_scale_(score_scale),
        sinks_(sinks),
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
      const float sink = sinks_ ? sinks_[head] * kLog2E : kNoScore;
      float top = sink;
      for (auto* entry = first; entry != last; ++entry) {
        top = std::max(top, result(*entry, head)[stats]);
      }
      float total = sinks_ ? exp2(splat(sink - top))[0] : 0;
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

  Span span_of(int task, int start) const {
    const Piece& piece = piece_of(task);
    const int32_t* table = step_.page_tables + int64_t(piece.sequence) * step_.table_width;
    const int kv_head = task % pool_.kv_heads;
    Span span;
    span.start = start;
    span.tokens = std::min(kSpanTokens, piece.stop - start);
    span.tiles = (span.tokens + kTileTokens - 1) / kTileTokens;
    for (int i = 0; i < kSpanTiles; ++i) {
      const int nth = start / kTileTokens + std::min(i, span.tiles - 1);
      const int64_t page = table[nth / pool_.page_tiles];
      span.keys[i] = pool_.tile<Stored>(layer_, kv_head, page, nth % pool_.page_tiles);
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
#if defined(KVGROVE_AMX)
    if constexpr (std::is_same_v<Format, BFloat16>) {
      if (amx::Queries::serves(pool_)) return attend_with<amx::Queries>(task, next_task);
    }
#endif
    if constexpr (!kIsInt8) {
      attend_with<Queries<Format>>(task, next_task);
    } else {
#if defined(KVGROVE_AMX)
      attend_with<amx::Int8Queries>(task, next_task);
#else
      int8::with_dot(pool_.format,
                     [&](auto dot) { attend_with<int8::Queries<decltype(dot)>>(task, next_task); });
#endif
    }
  }

  // A head's query, times what the keys that it meets were divided by.
  const float* query_of(int64_t token, int head) const {
    const float* const query = queries_ + (token * pool_.heads + head) * pool_.head_dim;
    if constexpr (!kIsInt8) return query;
    const float* const smoothing = pool_.smoothing(layer_, head / group_);
    float* const smoothed = scratch<float, Int8Kv>(pool_.head_dim);
    for (int i = 0; i < pool_.head_dim; ++i) smoothed[i] = query[i] * smoothing[i];
    return smoothed;
  }

  template <class Queries>
  void attend_with(int task, int next_task) const {
    const Piece& piece = piece_of(task);
    const int rows = piece.entries * group_, kv_head = task % pool_.kv_heads, dim = pool_.value_dim;
    Softmax* const softmax = scratch<Softmax, Softmax>(rows);
    float* const sums = scratch<float, Piece>(amx::bands_of(rows) * amx::kBandRows * dim);
    std::fill_n(sums, rows * dim, 0.0f);
    const Queries queries(pool_, rows, softmax, sums);

    const float scale =
        kLog2E * score_scale_ * pool_.read_scale<Format>(pool_.key_scales, layer_, kv_head);
    for (int row = 0; row < rows; ++row) {
      const int64_t token = step_.entry_tokens[piece.first_entry + row / group_];
      const int head = kv_head * group_ + row % group_;
      queries.pack(row, query_of(token, head), scale);
      const int end = step_.positions[token] + 1;
      const int first_visible = pool_.window ? end - pool_.window : 0;
      softmax[row] = {Vec{}, kNoScore, std::min(end, piece.stop), first_visible};
    }

    Span span = span_of(task, piece.start);
    for (int start = piece.start; start < piece.stop; start += kSpanTokens) {
      const bool is_last = start + kSpanTokens >= piece.stop;
      const Span next = is_last ? span_of(next_task, piece_of(next_task).start)
                                : span_of(task, start + kSpanTokens);
      if constexpr (!kIsInt8) {  // an integer is never NaN
        if (const int tokens = span.tokens % kTileTokens) {
          const Stored*& values = span.values[span.tiles - 1];
          values = without_leftovers(values, tokens);
        }
      }
      queries.add(span, next);
      span = next;
    }

    for (int row = 0; row < rows; ++row) {
      float* const to = result(piece.first_entry + row / group_, kv_head * group_ + row % group_);
      for (int i = 0; i < dim; i += kLanes) store(to + i, load(sums + row * dim + i));
      to[dim] = softmax[row].top;
      to[dim + 1] = lane_sum(softmax[row].total);
    }
  }

  const Pool& pool_;
  const Step& step_;
  const int layer_;
  const float* const queries_;
  const float score_scale_;
  const float* const sinks_;  // or null
  const int group_;
  const int result_floats_;
  float* const results_;
};

}  // namespace kvgrove
