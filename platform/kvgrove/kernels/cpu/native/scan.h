// ops.DeltaRule and ops.Mamba2, in the chunked form of kernels/recurrence.py.
//
// A task takes a few value heads that share a key through one sequence's rows, a chunk at a time,
// so their matrices stay in the core's cache. A chunk's outputs need only the matrix S from before
// the chunk, and the state after any of its rows is one more matmul. So saves and drafts end no
// chunk, and a decode reads S from memory once and writes it once.
#pragma once

#include "activations.h"
#include "norm.h"
#include "small_matmul.h"
#include "state.h"
#include "threads.h"

namespace kvgrove {

class ScanKernel {
  // Work within a chunk grows with its square, and passes over S shrink with it.
  static constexpr int kChunkRows = 16;
  static constexpr int kMostTaskHeads = 8;
  static constexpr float kDeltaRuleEps = 1e-6f;

  // Some rows of one key head.
  struct Chunk {
    int first_row, rows;
    float* queries;  // [rows][key_dim], and then the keys likewise
    float* keys;
    // [i][j] is the dot product of row i's query or key with row j's key, for j <= i.
    alignas(64) float scores[kChunkRows][kChunkRows] = {}, overlaps[kChunkRows][kChunkRows] = {};
  };

  // What one value head makes of a chunk.
  struct Gates {
    alignas(64) float strengths[kChunkRows];
    alignas(64) float decays[kChunkRows][kChunkRows];  // [i][j] is from row j to row i, or 0
    float from_start[kChunkRows];                      // the decay of S up to each row
  };

 public:
  // `qkv`, `gates` and `out` have a row for each of the step's tokens.
  ScanKernel(const Scan& scan, LayerState state, const float* qkv, const float* gates, float* out)
      : scan_(scan),
        state_(state),
        is_delta_rule_(scan.skip == nullptr),
        key_width_(scan.key_heads * scan.key_dim),
        value_width_(scan.value_heads * scan.value_dim),
        qkv_(qkv),
        gates_(gates),
        out_(out) {}

  void run(Team& team) const {
    const int heads = task_heads(team.threads), groups = scan_.value_heads / heads;
    const int tasks = state_.sequences() * groups;
    team.each(tasks, [&](int task) {
      const int next = task + team.threads;
      const float* const ahead =
          next < tasks ? state_.unit(next / groups, next % groups * heads) : nullptr;
      run_heads(task / groups, task % groups * heads, heads, ahead);
    });
  }

 private:
  // As many as leave every thread several tasks.
  int task_heads(int threads) const {
    const int sharing = scan_.value_heads / scan_.key_heads;
    int heads = std::clamp(scan_.value_heads / (4 * threads), 1, kMostTaskHeads);
    while (sharing % heads) --heads;
    return heads;
  }

  // `following` is the state that this thread will read next, or null.
  __attribute__((noinline)) void run_heads(int sequence, int first_head, int heads,
                                           const float* following) const {
    const int first_row = state_.first_row(sequence), stop_row = state_.stop_row(sequence);
    const int commit_stop = state_.commit_stop(sequence);
    const int64_t unit_floats = state_.unit_floats();
    const int key_head = first_head / (scan_.value_heads / scan_.key_heads);
    float* const updates = scratch<float, Gates>(2 * kChunkRows * scan_.value_dim);
    // For a draft that goes on in another chunk.
    float* const draft_states = scratch<float, ScanKernel>(heads * unit_floats);
    Chunk chunk;
    Gates gates;
    for (int start = first_row; start < stop_row; start += kChunkRows) {
      const int stop = std::min(start + kChunkRows, stop_row);
      load_chunk(key_head, start, stop - start, chunk);
      for (int nth = 0; nth < heads; ++nth) {
        const int head = first_head + nth;
        float* const stored = state_.unit(sequence, head);
        float* const draft_state = draft_states + nth * unit_floats;
        if (start == first_row && state_.is_fresh(sequence)) std::fill_n(stored, unit_floats, 0.0f);
        const float* const before = start <= commit_stop ? stored : draft_state;
        const float* ahead = stop == stop_row ? following : nullptr;
        if (nth + 1 < heads) ahead = start == first_row ? state_.unit(sequence, head + 1) : nullptr;

        load_gates(head, chunk, gates);
        write_outputs(head, chunk, gates, before, ahead, updates);
        const auto store_state = [&](int row, float* to) {
          if (row <= start || row > stop) return;
          write_state(chunk, gates, updates, row - start, before, to);
        };
        state_.each_save(sequence, head, store_state);
        if (commit_stop < stop && stop < stop_row) store_state(stop, draft_state);
        store_state(std::min(stop, commit_stop), stored);
      }
    }
  }

  const float* qkv_row(int64_t row) const { return qkv_ + row * (2 * key_width_ + value_width_); }

  void load_chunk(int key_head, int first_row, int rows, Chunk& chunk) const {
    const int dim = scan_.key_dim;
    chunk.first_row = first_row;
    chunk.rows = rows;
    chunk.queries = scratch<float, Chunk>(2 * kChunkRows * dim);
    chunk.keys = chunk.queries + rows * dim;
    for (int i = 0; i < rows; ++i) {
      float* const query = chunk.queries + i * dim;
      float* const key = chunk.keys + i * dim;
      std::copy_n(qkv_row(first_row + i) + key_head * dim, dim, query);
      std::copy_n(qkv_row(first_row + i) + key_width_ + key_head * dim, dim, key);
      if (!is_delta_rule_) continue;
      scale_row(query, 1 / std::sqrt((dot(query, query, dim) + kDeltaRuleEps) * dim), dim);
      scale_row(key, 1 / std::sqrt(dot(key, key, dim) + kDeltaRuleEps), dim);
    }
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j <= i; ++j) {
        const float* const key = chunk.keys + j * dim;
        chunk.scores[i][j] = dot(chunk.queries + i * dim, key, dim);
        if (is_delta_rule_ && j < i) chunk.overlaps[i][j] = dot(chunk.keys + i * dim, key, dim);
      }
    }
  }

  void load_gates(int head, const Chunk& chunk, Gates& gates) const {
    const int64_t width = (is_delta_rule_ ? 2 : 1) * scan_.value_heads;
    alignas(64) float a[kChunkRows] = {}, b[kChunkRows] = {}, row_decays[kChunkRows];
    for (int i = 0; i < chunk.rows; ++i) {
      const float* const row = gates_ + (chunk.first_row + i) * width;
      a[i] = row[width - scan_.value_heads + head];
      b[i] = row[head];
    }
    const float rate = -std::exp(scan_.a_log[head]) * kLog2E;
    for (int i = 0; i < chunk.rows; i += kLanes) {
      Vec dt = softplus(load(a + i) + scan_.dt_bias[head]);
      if (!is_delta_rule_) dt = minimum(splat(scan_.most_dt), maximum(splat(scan_.least_dt), dt));
      store(gates.strengths + i, is_delta_rule_ ? times_sigmoid(splat(1), load(b + i)) : dt);
      store(row_decays + i, exp2(dt * rate));
    }
    // Products of decays become exactly 0 before they are subnormal, which is slow on many CPUs.
    const auto flushed = [](auto decay) { return decay < 0x1p-40f ? decltype(decay){} : decay; };
    for (int i = 0; i < chunk.rows; ++i) {
      for (int j = 0; j < kChunkRows; j += kLanes) {
        const Vec above = i ? load(gates.decays[i - 1] + j) : Vec{};
        store(gates.decays[i] + j, flushed(above * row_decays[i]));
      }
      gates.decays[i][i] = 1;
      gates.from_start[i] = flushed(row_decays[i] * (i ? gates.from_start[i - 1] : 1));
    }
  }

  // Also leaves each row's u in `updates`.
  void write_outputs(int head, const Chunk& chunk, const Gates& gates, const float* before,
                     const float* ahead, float* updates) const {
    const int rows = chunk.rows, dim = scan_.value_dim;
    const auto values = [&](int i) {
      return qkv_row(chunk.first_row + i) + 2 * key_width_ + head * dim;
    };
    const auto output = [&](int64_t i) {
      return out_ + (chunk.first_row + i) * value_width_ + head * dim;
    };
    for (int i = 0; i < rows; ++i) {
      for (int column = 0; column < dim; column += 16) {
        __builtin_prefetch(values(i) + column, 0, 2);
        __builtin_prefetch(output(i) + column, 1, 2);
      }
    }
    // q S for each row, and then k S.
    float* const recalled = scratch<float, SmallMatmul>(2 * kChunkRows * dim);
    const int recalled_rows = is_delta_rule_ ? 2 * rows : rows;
    SmallMatmul recall{chunk.queries, scan_.key_dim, 1,   before,
                       recalled_rows, scan_.key_dim, dim, recalled};
    recall.ahead = ahead;
    recall.run();

    alignas(64) float weights[kChunkRows][kChunkRows];
    for (int i = 0; i < rows; ++i) {
      const float* const value = values(i);
      float* const update = updates + i * dim;
      float* const result = recalled + i * dim;
      const float strength = gates.strengths[i], kept = gates.from_start[i];
      if (is_delta_rule_) {
        const float* const known = recalled + (rows + i) * dim;
        for (int c = 0; c < dim; ++c) update[c] = strength * (value[c] - kept * known[c]);
        for (int c = 0; c < dim; ++c) result[c] *= kept;
        for (int j = 0; j < kChunkRows; ++j) {
          weights[i][j] = -strength * gates.decays[i][j] * chunk.overlaps[i][j];
        }
        if (i) SmallMatmul{weights[i], 0, 1, updates, 1, i, dim, update, update}.run();
      } else {
        const float skip = scan_.skip[head];
        for (int c = 0; c < dim; ++c) update[c] = strength * value[c];
        for (int c = 0; c < dim; ++c) result[c] = kept * result[c] + skip * value[c];
      }
      for (int j = 0; j < kChunkRows; ++j) weights[i][j] = gates.decays[i][j] * chunk.scores[i][j];
    }
    SmallMatmul{weights[0], kChunkRows, 1, updates, rows, rows, dim, recalled, recalled}.run();
    for (int i = 0; i < rows; ++i) std::copy_n(recalled + i * dim, dim, output(i));
  }

  // The state after the chunk's first `rows` rows. `after` may be `before`.
  void write_state(const Chunk& chunk, const Gates& gates, float* updates, int rows,
                   const float* before, float* after) const {
    const int dim = scan_.value_dim, key_dim = scan_.key_dim;
    float* const decayed = updates + kChunkRows * dim;
    for (int i = 0; i < rows; ++i) {
      const float decay = gates.decays[rows - 1][i];
      for (int c = 0; c < dim; ++c) decayed[i * dim + c] = updates[i * dim + c] * decay;
    }
    const float kept = gates.from_start[rows - 1];
    SmallMatmul{chunk.keys, 1, key_dim, decayed, key_dim, rows, dim, after, before, kept}.run();
  }

  const Scan& scan_;
  const LayerState state_;
  const bool is_delta_rule_;
  const int64_t key_width_, value_width_;
  const float* const qkv_;
  const float* const gates_;
  float* const out_;
};

}  // namespace kvgrove
