// Runs a list of operations in one call. It knows nothing of any model's architecture.
//
// The list is cut into stages. Only a stage's first operations read other rows than their own, so
// rows go through the rest in blocks, and their activations stay in the CPU's cache. Within a
// block, the operations on single rows that precede a matmul run as its input rows are packed.
// schedule.py cuts the stages and places the values.
#pragma once

#include "convolution.h"
#include "experts.h"
#include "norm.h"
#include "phases.h"
#include "scan.h"

namespace kvgrove {

class ProgramRun {
  // This many rows hide the reading of the weights, which happens once for each block.
  static constexpr int kBlockRows = 264;

 public:
  ProgramRun(const Program& program, Arguments arguments)
      : program_(program),
        arguments_(arguments),
        tokens_(arguments.tokens),
        block_rows_(std::min(tokens_, kBlockRows)),
        for_step_(scratch<float, Stage>(row_floats(kForStep) * tokens_)),
        for_block_(scratch<float, Rows>(row_floats(kForBlock) * block_rows_)),
        results_(attention_results(most_result_floats())),
        packed_(packing_room(block_rows_, program.most_inputs)),
        experts_room_(program.widest_expert),
        experts_runs_(program.widest_expert ? program.stage_count : 0) {}

  // About how many a layer takes.
  int64_t multiplies() const {
    const int64_t in_matrices = tokens_ * program_.most_weights;
    if (arguments_.groups == 0) return in_matrices;
    const Pool pool{*arguments_.layouts[0]};
    return in_matrices + count_scores(*arguments_.steps[0]) * pool.query_width();
  }

  void run(Team& team) {
    for (int index = 0; index < program_.stage_count; ++index) {
      const Stage& stage = program_.stages[index];
      const Operation* const first = program_.operations + stage.start;
      const int64_t rows = stage.is_sampled ? arguments_.samples : tokens_;
      const Operation* const rest = begin_stage(team, index, first, rows);
      const int blocks = (rows + kBlockRows - 1) / kBlockRows;
      for (int nth = 0; nth < blocks; ++nth) {
        const int start = rows * nth / blocks, stop = rows * (nth + 1) / blocks;
        run_block(team, rest, program_.operations + stage.stop, {start, stop - start});
      }
    }
  }

 private:
  // Does the work that spans the step's rows. Returns the first operation to run block by block.
  const Operation* begin_stage(Team& team, int stage, const Operation* op, int rows) {
    const auto all_rows = [&](Place place) { return at(place, Rows{}, 0); };
    const auto state = [&] { return LayerState(*arguments_.state, op->state_layer); };
    switch (op->kind) {
      case kAttend:
        with_attention(*op, [&](const auto& attention) { attention.attend_to_pieces(team); });
        return op;  // which merges a row's pieces
      case kExperts:
        experts_runs_[stage].run(team, *op->experts, op->second_input.width / 2, experts_room_,
                                 rows, all_rows(op->input), all_rows(op->second_input),
                                 all_rows(op->output));
        return op + 1;
      case kConvolve:
        ConvolutionKernel(op->convolution, state(), op->output.width, all_rows(op->input),
                          all_rows(op->output))
            .run(team);
        return op + 1;
      case kScan:
        ScanKernel(op->scan, state(), all_rows(op->input), all_rows(op->second_input),
                   all_rows(op->output))
            .run(team);
        return op + 1;
      default:
        return op;
    }
  }

  void run_block(Team& team, const Operation* op, const Operation* end, Rows block) const {
    while (op != end) {
      const Operation* const pending = op;
      while (op != end && op->kind != kMatmul && op->kind != kWriteKV) ++op;
      const auto run_pending = [&](int nth) {
        for (auto* each = pending; each != op; ++each) run_row(*each, block, block.first + nth);
      };
      if (op != end && op->kind == kMatmul) {
        const auto input = [&](int nth) {
          run_pending(nth);
          return at(op->input, block, block.first + nth);
        };
        float* const out = at(op->output, block, block.first);
        multiply(team, *op->matrix, block.count, input, packed_, out, *op->next_matrix);
      } else {
        if (pending != op) team.each_row(block.count, run_pending);
        if (op == end) return;
        write_kv(team, Pool{*arguments_.layouts[op->group]}, *arguments_.steps[op->group],
                 op->layer, block, at(op->input, block, block.first),
                 arguments_.rotaries[op->rotary], op->head_norm, at(op->output, block, 0));
      }
      ++op;
    }
  }

  void run_row(const Operation& op, Rows block, int64_t row) const {
    float* const out = at(op.output, block, row);
    const int width = op.output.width;
    switch (op.kind) {
      case kAddNorm: {
        const float* update = op.second_input.width ? at(op.second_input, block, row) : nullptr;
        add_norm(at(op.input, block, row), update, op.weight, op.eps, width, out);
        break;
      }
      case kNormColumns:
        rms_norm(out + op.start, op.weight, op.eps, op.columns, out + op.start);
        break;
      case kNormGroups:
        for (int start = 0; start < width; start += op.columns) {
          rms_norm(out + start, op.weight + start, op.eps, op.columns, out + start);
        }
        break;
      case kAdd:
        add_row(out, at(op.second_input, block, row), width);
        break;
      case kScale:
        scale_row(out, op.factor, width);
        break;
      case kSoftCap:
        soft_cap(out, width, op.factor);
        break;
      case kGate: {
        const int gates = op.second_input.width;
        apply_gate(op.activation, out, at(op.second_input, block, row), gates, width / gates);
        break;
      }
      case kSlice:
        std::copy_n(at(op.input, block, row) + op.start, width, out);
        break;
      case kRoute:
        route(op.router, at(op.input, block, row), op.input.width, out);
        break;
      case kSelectRows:
        std::copy_n(at(op.input, block, arguments_.sample_rows[row]), width, out);
        break;
      case kAttend:
        with_attention(op, [&](const auto& attention) { attention.merge(row, out); });
        break;
    }
  }

  template <class Visit>
  void with_attention(const Operation& op, Visit visit) const {
    const float* const queries = at(op.input, Rows{}, 0);
    const Pool pool{*arguments_.layouts[op.group]};
    with_kv_format(pool.format, [&](auto format) {
      visit(AttentionKernel<decltype(format)>(pool, *arguments_.steps[op.group], op.layer, queries,
                                              op.factor, op.weight, results_));
    });
  }

  int64_t most_result_floats() const {
    int64_t most = 0;
    for (int group = 0; group < arguments_.groups; ++group) {
      most =
          std::max(most, count_result_floats(*arguments_.layouts[group], *arguments_.steps[group]));
    }
    return most;
  }

  // Of all the slots of one kind of storage.
  int64_t row_floats(int storage) const {
    return int64_t(program_.slots[storage]) * program_.slot_width[storage];
  }

  float* at(Place place, Rows block, int64_t row) const {
    const int64_t slot_start = int64_t(place.slot) * program_.slot_width[place.storage];
    switch (place.storage) {
      case kInTensor:
        return arguments_.tensors[place.slot] + row * place.width;
      case kForStep:
        return for_step_ + slot_start * tokens_ + row * place.width;
      case kForBlock:
        return for_block_ + slot_start * block_rows_ + (row - block.first) * place.width;
      default:
        return scratch<float, Place>(row_floats(kForThread)) + slot_start;
    }
  }

  const Program& program_;
  const Arguments arguments_;
  const int tokens_, block_rows_;
  float* const for_step_;
  float* const for_block_;
  float* const results_;
  void* const packed_;
  const ExpertsRun::Room experts_room_;
  std::vector<ExpertsRun> experts_runs_;  // by stage
};

}  // namespace kvgrove
