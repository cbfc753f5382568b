// The functions of abi.h. This file is compiled once for each instruction set.

#include "program.h"

namespace kvgrove {
extern "C" {

#ifdef KVGROVE_SOURCE
const char* kvgrove_source() { return KVGROVE_SOURCE; }
#endif

int kvgrove_threads() {
  int threads = 1;
#pragma omp parallel
  if (thread_index() == 0) threads = thread_count();
  return threads;
}

void kvgrove_linear(const Matrix* matrix, const float* x, int rows, float* out) {
  void* const packed = packing_room(rows, matrix->inputs);
  const int64_t multiplies = int64_t(rows) * matrix->inputs * matrix->outputs;
  Team::run(multiplies >= kParallelMultiplies, [&](Team& team) {
    const auto row_of_x = [&](int64_t row) { return x + row * matrix->inputs; };
    multiply(team, *matrix, rows, row_of_x, packed, out, *matrix);
  });
}

int kvgrove_has_vnni() { return int8::has_vnni(); }

int64_t kvgrove_int8_bytes(const Matrix* matrix) { return int8::matrix_bytes(*matrix); }

void kvgrove_fill_int8(const Matrix* matrix, const float* rows, const float* bias, int first,
                       int count) {
  int8::fill(*matrix, rows, bias, first, count);
}

void kvgrove_read_int8(const Matrix* matrix, const int32_t* rows, int count, float* out) {
  for (int64_t i = 0; i < count; ++i) int8::read_row(*matrix, rows[i], out + i * matrix->inputs);
}

void kvgrove_add_norm(float* residual, const float* update, const float* weight, float eps,
                      int rows, int width, float* out) {
  Team::run(int64_t(rows) * width >= kParallelValues, [&](Team& team) {
    team.each_row(rows, [&](int64_t row) {
      const int64_t at = row * width;
      add_norm(residual + at, update ? update + at : nullptr, weight, eps, width, out + at);
    });
  });
}

void kvgrove_rotate_and_write(const PoolLayout* layout, const Step* step, int layer, float* qkv,
                              const Rotary* rotary, const HeadNorm* norm, float* queries) {
  const Pool pool{*layout};
  Team::run(int64_t(step->tokens) * pool.qkv_width() >= kParallelValues, [&](Team& team) {
    write_kv(team, pool, *step, layer, {0, step->tokens}, qkv, *rotary, *norm, queries);
  });
}

void kvgrove_attend(const PoolLayout* layout, const Step* step, int layer, const float* queries,
                    float scale, const float* sinks, float* out) {
  const Pool pool{*layout};
  float* const results = attention_results(count_result_floats(pool, *step));
  Team::run(2 * count_scores(*step) * pool.query_width() >= kParallelMultiplies, [&](Team& team) {
    with_kv_format(pool.format, [&](auto format) {
      const AttentionKernel<decltype(format)> kernel(pool, *step, layer, queries, scale, sinks,
                                                     results);
      kernel.attend_to_pieces(team);
      team.each_row(step->tokens,
                    [&](int64_t token) { kernel.merge(token, out + token * pool.query_width()); });
    });
  });
}

void kvgrove_run(const Program* program, const Arguments* arguments) {
  ProgramRun run(*program, *arguments);
  Team::run(run.multiplies() >= kParallelMultiplies, [&](Team& team) { run.run(team); });
}

}  // extern "C"
}  // namespace kvgrove
