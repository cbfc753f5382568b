// The C interface, which library.py loads. This file is compiled once for each instruction set.

#include "attention.h"
#include "int8.h"
#include "linear.h"
#include "norm.h"
#include "pool.h"

#define KVGROVE_EXPORT extern "C" __attribute__((visibility("default")))

using namespace kvgrove;

// How many of AVX2, AVX-512 and AVX-512 BF16 this CPU and its system allow. Ask the portable build.
KVGROVE_EXPORT int kvgrove_cpu_level() {
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C, whose name older compilers do not know here.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return 1;
  }
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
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
  if (rows == 0) return;
  with_format(matrix->format,
              [&](auto format) { LinearKernel<decltype(format)>(*matrix, out).run(x, rows); });
  int8::with_dot(matrix->format,
                 [&](auto dot) { int8::Product<decltype(dot)>(*matrix, rows).run(x, out); });
}

KVGROVE_EXPORT int kvgrove_has_vnni() { return int8::has_vnni(); }

KVGROVE_EXPORT void kvgrove_fill_int8(const Matrix* matrix, const float* rows, const float* bias,
                                      int first, int count) {
  int8::fill(*matrix, rows, bias, first, count);
}

KVGROVE_EXPORT void kvgrove_add_norm(float* residual, const float* update, const float* weight,
                                     float eps, int rows, int width, float* out) {
  add_norm(residual, update, weight, eps, rows, width, out);
}

KVGROVE_EXPORT void kvgrove_rotate_and_write(const Pool* pool, int layer, float* qkv,
                                             const float* cos, const float* sin,
                                             const float* query_weight, const float* key_weight,
                                             float eps, const int64_t* slots, int tokens,
                                             float* queries) {
  with_kv_format(pool->format, [&](auto format) {
    rotate_and_write<decltype(format)>(*pool, layer, qkv, cos, sin, {query_weight, key_weight, eps},
                                       slots, tokens, queries);
  });
}

KVGROVE_EXPORT void kvgrove_attend(const Pool* pool, const Step* step, int layer,
                                   const float* queries, float* out) {
  with_kv_format(pool->format, [&](auto format) {
    AttentionKernel<decltype(format)>(*pool, *step, layer, queries).run(out);
  });
}
