// The operations as phases of a team, for any format. They serve alone and in program.h.
#pragma once

#include "attention.h"
#include "int8.h"
#include "linear.h"
#include "pool.h"
#include "threads.h"

#if defined(KVGROVE_AMX)
#include "amx_linear.h"
#endif

namespace kvgrove {

struct Rows {
  int first, count;
};

// Enough for the activations of any format. All the threads of a team are given the same.
inline void* packing_room(int rows, int inputs) {
  return scratch<float, Matrix>(int64_t(rows + amx::kBandRows) * (inputs + 128));
}

template <class Visit>
KVGROVE_INLINE void with_kernel(const Matrix& matrix, int rows, void* packed, Visit visit) {
#if defined(KVGROVE_AMX)
  if (amx::LinearKernel::serves(matrix)) return visit(amx::LinearKernel(matrix, rows, packed));
  if (amx::Int8Kernel::serves(matrix, rows)) return visit(amx::Int8Kernel(matrix, rows, packed));
#endif
  with_format(matrix.format,
              [&](auto format) { visit(LinearKernel<decltype(format)>(matrix, rows, packed)); });
  int8::with_dot(matrix.format,
                 [&](auto dot) { visit(int8::Product<decltype(dot)>(matrix, rows, packed)); });
}

// out = x times the matrix, where row_of_x(i) gives or makes row i. With its last strip, a thread
// fetches its first of the `following` matrix.
template <class RowOfX>
void multiply(Team& team, const Matrix& matrix, int rows, RowOfX row_of_x, void* packed, float* out,
              const Matrix& following) {
  if (rows == 0) return;
  const void* beyond = nullptr;
  with_kernel(following, rows, packed,
              [&](const auto& kernel) { beyond = kernel.strip_at(team.thread); });
  team.each_row(rows, [&](int row) {
    const float* const x = row_of_x(row);
    with_kernel(matrix, rows, packed, [&](const auto& kernel) { kernel.pack(row, x); });
  });
  with_kernel(matrix, rows, packed, [&](const auto& kernel) {
    team.each(kernel.strips(), [&](int strip) {
      const int next = strip + team.threads;
      kernel.multiply(strip, next < kernel.strips() ? kernel.strip_at(next) : beyond, out);
    });
  });
}

// `qkv` holds only these tokens, and `queries` all of the step's.
inline void write_kv(Team& team, const Pool& pool, const Step& step, int layer, Rows tokens,
                     float* qkv, Rotary rotary, HeadNorm norm, float* queries) {
  // Threads begin at different heads, so that they do not wait for the same new page of memory.
  const int first_head = team.thread * pool.kv_heads / team.threads;
  with_kv_format(pool.format, [&](auto format) {
    team.each_row(tokens.count, [&](int64_t row) {
      const int64_t token = tokens.first + row, angles = token * pool.head_dim / 2;
      rotate_and_write<decltype(format)>(
          pool, layer, qkv + row * pool.qkv_width(), rotary.cos + angles, rotary.sin + angles, norm,
          step.slots[token], first_head, queries + token * pool.query_width());
    });
  });
}

}  // namespace kvgrove
