// The C interface, which library.py loads. This file is compiled once for each instruction set.

#include "forward.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the matrix unit only once it has asked, which it does for all threads.
static bool ask_for_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__x86_64__)
static bool ask_for_amx() { return false; }
#endif

#define KVGROVE_EXPORT extern "C" __attribute__((visibility("default")))

using namespace kvgrove;

// setup.py's checksum of the files in this folder.
#ifdef KVGROVE_SOURCE
KVGROVE_EXPORT int kvgrove_source() { return KVGROVE_SOURCE; }
#endif

// How many of AVX2, AVX-512, BF16 and AMX this CPU and its system allow. Ask the portable build.
KVGROVE_EXPORT int kvgrove_cpu_level() {
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C, whose name older compilers do not know here.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return 1;
  }
  if (!__builtin_cpu_supports("avx512bf16")) return 2;
  return ask_for_amx() ? 4 : 3;
#else
  return 0;
#endif
}

KVGROVE_EXPORT int kvgrove_threads() {
  int threads = 1;
#pragma omp parallel
  if (thread_index() == 0) threads = thread_count();
  return threads;
}

KVGROVE_EXPORT void kvgrove_linear(const Matrix* matrix, const float* x, int rows, float* out) {
  void* const packed = packing_room(rows, matrix->inputs);
  const int64_t products = int64_t(rows) * matrix->inputs * matrix->outputs;
  Team::run(products >= kParallelProducts, [&](Team& team) {
    const auto row_of_x = [&](int64_t row) { return x + row * matrix->inputs; };
    multiply(team, *matrix, rows, row_of_x, packed, out, *matrix);
  });
}

KVGROVE_EXPORT int kvgrove_has_vnni() { return int8::has_vnni(); }

KVGROVE_EXPORT void kvgrove_fill_int8(const Matrix* matrix, const float* rows, const float* bias,
                                      int first, int count) {
  int8::fill(*matrix, rows, bias, first, count);
}

KVGROVE_EXPORT void kvgrove_read_int8(const Matrix* matrix, const int32_t* rows, int count,
                                      float* out) {
  for (int64_t i = 0; i < count; ++i) int8::read_row(*matrix, rows[i], out + i * matrix->inputs);
}

KVGROVE_EXPORT void kvgrove_add_norm(float* residual, const float* update, const float* weight,
                                     float eps, int rows, int width, float* out) {
  Team::run(int64_t(rows) * width >= kParallelValues, [&](Team& team) {
    team.each_row(rows, [&](int64_t row) {
      const int64_t at = row * width;
      add_norm(residual + at, update ? update + at : nullptr, weight, eps, width, out + at);
    });
  });
}

KVGROVE_EXPORT void kvgrove_rotate_and_write(const Pool* pool, const Step* step, int layer,
                                             float* qkv, const float* cos, const float* sin,
                                             const HeadNorm* norm, float* queries) {
  Team::run(int64_t(step->tokens) * pool->qkv_width() >= kParallelValues, [&](Team& team) {
    write_kv(team, *pool, *step, layer, {0, step->tokens}, qkv, {cos, sin}, *norm, queries);
  });
}

KVGROVE_EXPORT void kvgrove_attend(const Pool* pool, const Step* step, int layer,
                                   const float* queries, float* out) {
  float* const results = attention_results(*pool, *step);
  Team::run(2 * step->scores() * pool->query_width() >= kParallelProducts, [&](Team& team) {
    with_kv_format(pool->format, [&](auto format) {
      const AttentionKernel<decltype(format)> kernel(*pool, *step, layer, queries, results);
      kernel.attend_to_pieces(team);
      team.each_row(step->tokens,
                    [&](int64_t token) { kernel.merge(token, out + token * pool->query_width()); });
    });
  });
}

KVGROVE_EXPORT void kvgrove_forward(const Model* model, const Pool* pool, const Step* step,
                                    float* residual, const float* cos, const float* sin,
                                    const int64_t* sample_rows, int samples, float* logits) {
  const Forward forward(*model, *pool, *step, residual, {cos, sin}, sample_rows, samples, logits);
  Team::run(forward.products() >= kParallelProducts, [&](Team& team) { forward.run(team); });
}
