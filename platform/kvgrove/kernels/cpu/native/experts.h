// Routing, and a layer's routed experts over all the rows of a step.
//
// The rows that chose an expert are multiplied together, so a step reads each chosen expert once.
// Several experts form a wave, whose strips are the tasks of one phase: that keeps many threads
// busy when each expert has one row, and keeps activations in the CPU's cache when it has many.
#pragma once

#include <limits>
#include <numeric>
#include <vector>

#include "phases.h"

namespace kvgrove {

// The index of the highest rank, which is then taken out. NaN is never higher.
inline int take_highest(float* ranks, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i) best = ranks[i] > ranks[best] ? i : best;
  ranks[best] = -std::numeric_limits<float>::infinity();
  return best;
}

inline void leave_out_groups(const Router& router, int experts, float* ranks) {
  const int size = experts / router.groups;
  float* const group_ranks = scratch<float, Glu>(router.groups + size);
  float* const copy = group_ranks + router.groups;
  for (int group = 0; group < router.groups; ++group) {
    const float* const own = ranks + group * size;
    std::copy_n(own, size, copy);
    group_ranks[group] = own[take_highest(copy, size)];
    group_ranks[group] += own[take_highest(copy, size)];
  }
  for (int i = 0; i < router.top_groups; ++i) take_highest(group_ranks, router.groups);
  for (int group = 0; group < router.groups; ++group) {
    if (std::isinf(group_ranks[group])) continue;
    std::fill_n(ranks + group * size, size, -std::numeric_limits<float>::infinity());
  }
}

// One row of ops.Route.
inline void route(const Router& router, const float* logits, int experts, float* out) {
  float* const scores = scratch<float, Router>(2 * (experts + kLanes));
  float* const ranks = scores + experts + kLanes;
  const float top = *std::max_element(logits, logits + experts);
  each_vector(logits, experts, [&](int first, int, Vec x) {
    const Vec below_top = minimum(x - top, Vec{}) * kLog2E;
    store(scores + first, router.uses_sigmoid ? times_sigmoid(splat(1), x) : exp2(below_top));
  });
  if (!router.uses_sigmoid) {
    const float total = std::accumulate(scores, scores + experts, 0.0f);
    for (int i = 0; i < experts; ++i) scores[i] /= total;
  }
  const bool ranks_by_scores = router.selection_bias || router.groups > 1;
  std::copy_n(ranks_by_scores ? scores : logits, experts, ranks);
  for (int i = 0; router.selection_bias && i < experts; ++i) ranks[i] += router.selection_bias[i];
  if (router.groups > 1) leave_out_groups(router, experts, ranks);

  float total = 1e-20f;
  for (int i = 0; i < router.top_k; ++i) {
    const int expert = take_highest(ranks, experts);
    out[i] = expert;
    total += scores[expert];
  }
  for (int i = 0; i < router.top_k; ++i) {
    const int expert = out[i];
    const float scale = router.scale * (router.expert_scales ? router.expert_scales[expert] : 1);
    out[router.top_k + i] = scores[expert] / (router.normalizes ? total : 1) * scale;
  }
}

// One layer in one call. Its plan lasts for the whole call, since a thread that is late reads it to
// count the phases that the others have long finished.
class ExpertsRun {
  static constexpr int kWaveRows = 264, kWaveBatches = 32;

  struct Choice {
    int32_t row;
    float weight;
  };

  // Some of one expert's choices.
  struct Batch {
    int expert, first_choice, rows;
  };

 public:
  // Memory that all layers and all threads share.
  struct Room {
    float *packed, *hidden, *results;

    explicit Room(int64_t widest)
        : packed(
              scratch<float, Room>((kWaveRows + kWaveBatches * amx::kBandRows) * stride(widest))),
          hidden(scratch<float, Batch>(kWaveRows * widest)),
          results(scratch<float, Choice>(kWaveRows * widest)) {}
  };

  // `routes` and `out` have a row for each of x.
  void run(Team& team, const ExpertLayer& layer, int top_k, const Room& room, int rows,
           const float* x, const float* routes, float* out) {
    const int64_t width = layer.downs[0]->outputs, inner = layer.downs[0]->inputs;
    team.each(2, [&](int task) {
      if (task == 0) plan(layer, top_k, rows, routes);
      if (task == 1) std::fill_n(out, rows * width, 0.0f);
    });
    for (size_t nth = 0; nth + 1 < wave_starts_.size(); ++nth) {
      const Wave wave{batches_.data() + wave_starts_[nth],
                      wave_starts_[nth + 1] - wave_starts_[nth]};
      const Choice* const choices = choices_.data() + wave.batches[0].first_choice;
      const Matrix& first_down = *layer.downs[wave.batches[0].expert];
      const size_t next = std::min<size_t>(wave_starts_[nth + 1], batches_.size() - 1);
      multiply_wave(
          team, wave, layer.gate_ups, [&](int row) { return x + choices[row].row * width; },
          room.packed, room.hidden, first_down);
      const auto hidden_row = [&](int row) {
        float* const hidden = room.hidden + row * inner;
        if (layer.self_gate >= 0) apply_gate(layer.self_gate, hidden, hidden, inner, 1);
        return hidden;
      };
      multiply_wave(team, wave, layer.downs, hidden_row, room.packed, room.results,
                    *layer.gate_ups[batches_[next].expert]);
      add_results(team, choices, wave.rows(), room.results, width, out);
    }
  }

 private:
  struct Wave {
    const Batch* batches;
    int count;

    int first_row(int nth) const { return batches[nth].first_choice - batches[0].first_choice; }
    int rows() const { return first_row(count - 1) + batches[count - 1].rows; }
  };

  // Floats for each row of packed activations, as `packing_room` allows them.
  static int64_t stride(int64_t inputs) { return (inputs + 128 + 15) / 16 * 16; }

  void plan(const ExpertLayer& layer, int top_k, int rows, const float* routes) {
    const auto each_choice = [&](auto visit) {
      for (int row = 0; row < rows; ++row) {
        const float* const route = routes + int64_t(row) * 2 * top_k;
        for (int i = 0; i < top_k; ++i) {
          const int expert = int(route[i]) - layer.first_expert;
          if (expert >= 0 && expert < layer.count) visit(expert, Choice{row, route[top_k + i]});
        }
      }
    };
    std::vector<int> starts(layer.count + 1);
    each_choice([&](int expert, Choice) { ++starts[expert + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    choices_.resize(starts.back());
    int wave_rows = kWaveRows;
    for (int expert = 0; expert < layer.count; ++expert) {
      const int64_t count = starts[expert + 1] - starts[expert];
      const int batches = (count + kWaveRows - 1) / kWaveRows;
      for (int nth = 0; nth < batches; ++nth) {
        const int first = count * nth / batches, size = count * (nth + 1) / batches - first;
        if (wave_rows + size > kWaveRows || batches_.size() - wave_starts_.back() == kWaveBatches) {
          wave_starts_.push_back(batches_.size());
          wave_rows = 0;
        }
        batches_.push_back({expert, starts[expert] + first, size});
        wave_rows += size;
      }
    }
    wave_starts_.push_back(batches_.size());
    each_choice([&](int expert, Choice choice) { choices_[starts[expert]++] = choice; });
  }

  // As `multiply`, with each batch's rows times its expert's matrix.
  template <class RowOfX>
  static void multiply_wave(Team& team, Wave wave, const Matrix* const* matrices, RowOfX row_of_x,
                            float* packed, float* out, const Matrix& following) {
    const Matrix& any = *matrices[0];
    const auto with_batch = [&](int nth, auto visit) {
      const int64_t padded_row = wave.first_row(nth) + nth * amx::kBandRows;
      with_kernel(*matrices[wave.batches[nth].expert], wave.batches[nth].rows,
                  packed + padded_row * stride(any.inputs), visit);
    };
    team.each_row(wave.rows(), [&](int row) {
      int nth = 0;
      while (row >= wave.first_row(nth) + wave.batches[nth].rows) ++nth;
      const float* const x = row_of_x(row);
      with_batch(nth, [&](const auto& kernel) { kernel.pack(row - wave.first_row(nth), x); });
    });
    const StripTasks cut(any, wave.rows() / wave.count, team.threads);
    const int each = cut.count(), tasks = wave.count * each;
    team.each(tasks, [&](int task) {
      const int next = task + team.threads, nth = task / each;
      const bool is_last = next >= tasks;
      const Matrix& read_next = is_last ? following : *matrices[wave.batches[next / each].expert];
      const int strip = cut.first_strip(is_last ? team.thread : next % each);
      const void* const ahead = strip_at(read_next, strip);
      float* const to = out + int64_t(wave.first_row(nth)) * any.outputs;
      with_batch(nth, [&](const auto& kernel) {
        multiply_strips(kernel, cut.strips(task % each), ahead, to);
      });
    });
  }

  // A row's results are added in the order of their experts, whatever else is in the step.
  static void add_results(Team& team, const Choice* choices, int count, const float* results,
                          int64_t width, float* out) {
    constexpr int kColumns = 256;
    team.each((width + kColumns - 1) / kColumns, [&](int task) {
      const int first = task * kColumns, last = std::min<int>(first + kColumns, width);
      for (int nth = 0; nth < count; ++nth) {
        float* __restrict const to = out + choices[nth].row * width;
        const float* const from = results + nth * width;
        const float weight = choices[nth].weight;
        for (int i = first; i < last; ++i) to[i] += weight * from[i];
      }
    });
  }

  std::vector<Choice> choices_;  // by expert, and then by row
  std::vector<Batch> batches_;
  std::vector<int> wave_starts_;  // into batches_, with an entry for the end
};

}  // namespace kvgrove
