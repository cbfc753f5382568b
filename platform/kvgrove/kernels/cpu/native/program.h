// Runs a list of operations in one call. It knows nothing of any model's architecture.
//
// The list is cut into stages. Only a stage's first operations read other rows than their own, so
// rows go through the rest in blocks, and their activations stay in the CPU's cache. Within a
// block, the operations on single rows that precede a matmul run as its input rows are packed.
// schedule.py cuts the stages and places the values.
#pragma once

#include "norm.h"
#include "phases.h"

namespace kvgrove {

struct Arguments {
  float* const* tensors;
  const Rotary* rotaries;
  const int64_t* sample_rows;
  int samples;
};

class ProgramRun {
  // This many rows hide the reading of the weights, which happens once for each block.
  static constexpr int kBlockRows = 264;

 public:
  ProgramRun(const Program& program, const Pool& pool, const Step& step, Arguments arguments)
      : program_(program),
        pool_(pool),
        step_(step),
        arguments_(arguments),
        block_rows_(std::min(step.tokens, kBlockRows)),
        for_step_(scratch<float, Stage>(row_floats(kForStep) * step.tokens)),
        for_block_(scratch<float, Rows>(row_floats(kForBlock) * block_rows_)),
        results_(attention_results(pool, step)),
        packed_(packing_room(block_rows_, program.most_inputs)) {}

  // About how many a layer takes.
  int64_t products() const {
    return step_.tokens * program_.most_weights + count_scores(step_) * pool_.query_width();
  }

  void run(Team& team) const {
    for (int index = 0; index < program_.stage_count; ++index) {
      const Stage& stage = program_.stages[index];
      const Operation* const first = program_.operations + stage.start;
      if (first->kind == kAttend) {
        with_attention(*first, [&](const auto& attention) { attention.attend_to_pieces(team); });
      }
      const int64_t rows = stage.is_sampled ? arguments_.samples : step_.tokens;
      const int blocks = (rows + kBlockRows - 1) / kBlockRows;
      for (int nth = 0; nth < blocks; ++nth) {
        const int start = rows * nth / blocks, stop = rows * (nth + 1) / blocks;
        run_block(team, first, program_.operations + stage.stop, {start, stop - start});
      }
    }
  }

 private:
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
        write_kv(team, pool_, step_, op->layer, block, at(op->input, block, block.first),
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
      case kScale:
        for (int i = 0; i < width; ++i) out[i] *= op.factor;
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
    with_kv_format(pool_.format, [&](auto format) {
      visit(AttentionKernel<decltype(format)>(pool_, step_, op.layer, queries, op.factor, results_));
    });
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
        return for_step_ + slot_start * step_.tokens + row * place.width;
      case kForBlock:
        return for_block_ + slot_start * block_rows_ + (row - block.first) * place.width;
      default:
        return scratch<float, Place>(row_floats(kForThread)) + slot_start;
    }
  }

  const Program& program_;
  const Pool& pool_;
  const Step& step_;
  const Arguments arguments_;
  const int block_rows_;
  float* const for_step_;
  float* const for_block_;
  float* const results_;
  void* const packed_;
};

}  // namespace kvgrove
