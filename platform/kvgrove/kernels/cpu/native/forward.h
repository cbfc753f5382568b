// All the layers and the logits in one call. Decoder.run defines the result.
#pragma once

#include "norm.h"
#include "phases.h"

namespace kvgrove {

// Layer and Model are mirrored in library.py.
struct Layer {
  const float *attention_norm, *mlp_norm;
  HeadNorm head_norm;
  Matrix qkv, attention_output, gate_up, down;
};

struct Model {
  const Layer* layers;
  const float* final_norm;
  Matrix output;
  int32_t layer_count;
  float eps;
};

class Forward {
  // Rows go through the matrices in blocks, so that their activations stay in the CPU's cache. This
  // many hide the reading of the weights, which happens once for each block.
  static constexpr int kBlockRows = 264;

 public:
  // `sample_rows` are the tokens that get logits, none of them twice.
  Forward(const Model& model, const Pool& pool, const Step& step, float* residual, Rotary rotary,
          const int64_t* sample_rows, int samples, float* logits)
      : model_(model),
        pool_(pool),
        step_(step),
        rotary_(rotary),
        sample_rows_(sample_rows),
        samples_(samples),
        hidden_(model.output.inputs),
        widest_(std::max({hidden_, pool.qkv_width(), model.layers->down.inputs})),
        residual_(residual),
        logits_(logits),
        update_(scratch<float, Layer>(int64_t(step.tokens) * hidden_)),
        queries_(scratch<float, Pool>(int64_t(step.tokens) * pool.query_width())),
        results_(attention_results(pool, step)),
        wide_(scratch<float, Model>(int64_t(std::min(step.tokens, kBlockRows)) * widest_)),
        packed_(packing_room(std::min(step.tokens, kBlockRows), widest_)) {}

  // About how many a layer takes.
  int64_t products() const {
    return int64_t(step_.tokens) * hidden_ * widest_ + step_.scores() * pool_.query_width();
  }

  void run(Team& team) const {
    for (int index = 0; index < model_.layer_count; ++index) {
      in_blocks(step_.tokens, [&](Rows tokens) { write(team, index, tokens); });
      // Once the last KV is written, only the sampled rows have any effect.
      const bool is_last = index == model_.layer_count - 1;
      if (is_last && samples_ == 0) return;
      with_attention(index, [&](const auto& attention) { attention.attend_to_pieces(team); });
      in_blocks(is_last ? samples_ : step_.tokens,
                [&](Rows rows) { finish_layer(team, index, rows, is_last); });
    }
  }

 private:
  template <class Visit>
  static void in_blocks(int64_t rows, Visit visit) {
    const int blocks = (rows + kBlockRows - 1) / kBlockRows;
    for (int block = 0; block < blocks; ++block) {
      const int first = rows * block / blocks;
      visit(Rows{first, int(rows * (block + 1) / blocks - first)});
    }
  }

  template <class Visit>
  void with_attention(int layer, Visit visit) const {
    with_kv_format(pool_.format, [&](auto format) {
      visit(AttentionKernel<decltype(format)>(pool_, step_, layer, queries_, results_));
    });
  }

  // The calling thread's own.
  float* spare_row() const { return scratch<float, Forward>(widest_); }

  const float* normed(int64_t token, const float* update, const float* weight) const {
    float* const row = spare_row();
    add_norm(residual_ + token * hidden_, update, weight, model_.eps, hidden_, row);
    return row;
  }

  void write(Team& team, int index, Rows tokens) const {
    const Layer& layer = model_.layers[index];
    const auto input = [&](int64_t row) {
      const int64_t token = tokens.first + row;
      return normed(token, index ? update_ + token * hidden_ : nullptr, layer.attention_norm);
    };
    multiply(team, layer.qkv, tokens.count, input, packed_, wide_, layer.attention_output);
    write_kv(team, pool_, step_, index, tokens, wide_, rotary_, layer.head_norm, queries_);
  }

  // From attention's results to the layer's update. In the last layer, rows count samples.
  void finish_layer(Team& team, int index, Rows rows, bool is_last) const {
    const Layer& layer = model_.layers[index];
    float* const update = update_ + int64_t(rows.first) * hidden_;
    const auto token = [&](int row) {
      return is_last ? sample_rows_[rows.first + row] : rows.first + row;
    };
    const auto attended = [&](int row) {
      float* const out = spare_row();
      with_attention(index, [&](const auto& attention) { attention.merge(token(row), out); });
      return out;
    };
    const auto normed_by = [&](const float* weight) {
      return
          [&, weight](int64_t row) { return normed(token(row), update + row * hidden_, weight); };
    };
    const auto gated = [&](int64_t row) { return wide_ + row * layer.down.inputs; };

    const Matrix& following = is_last ? model_.output : model_.layers[index + 1].qkv;
    multiply(team, layer.attention_output, rows.count, attended, packed_, update, layer.gate_up);
    multiply(team, layer.gate_up, rows.count, normed_by(layer.mlp_norm), packed_, wide_,
             layer.down);
    multiply(team, layer.down, rows.count, gated, packed_, update, following);
    if (is_last) {
      float* const logits = logits_ + int64_t(rows.first) * following.outputs;
      multiply(team, following, rows.count, normed_by(model_.final_norm), packed_, logits,
               model_.layers->qkv);
    }
  }

  const Model& model_;
  const Pool& pool_;
  const Step& step_;
  const Rotary rotary_;
  const int64_t* const sample_rows_;
  const int samples_, hidden_, widest_;
  float* const residual_;  // [tokens][hidden]
  float* const logits_;    // [samples][vocabulary]
  float* const update_;    // [tokens][hidden]
  float* const queries_;   // [tokens][heads * head_dim]
  float* const results_;
  float* const wide_;  // a block's qkv, or its gated activations
  void* const packed_;
};

}  // namespace kvgrove
