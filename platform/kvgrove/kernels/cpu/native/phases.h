// The operations as phases of a team, for any format. They serve alone and in program.h.
#pragma once

#include "attention.h"
#include "int4.h"
#include "linear.h"
#include "packed_integers.h"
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
KVGROVE_INLINE void with_packed_kernel(const Matrix& matrix, int rows, void* room, Visit visit) {
  using packed::DequantizingKernel;
  const bool has_integers = matrix.packing.run_inputs;
#if defined(KVGROVE_AMX)
  const int most_rows = has_integers ? packed::kIntegerRowsBesideAmx : packed::kDirectRows;
  if (rows > most_rows && amx::LinearKernel::serves(matrix)) {
    return visit(amx::DequantizingKernel(matrix, rows, room));
  }
#endif
  if (has_integers) {
    return int8::with_dot(matrix.packing.dot_format, [&](auto dot) {
      visit(packed::IntegerKernel<decltype(dot)>(matrix, rows, room));
    });
  }
  if (rows <= packed::kDirectRows) return visit(packed::DirectKernel(matrix, rows, room));
  if (matrix.format == kBFloat16Format) {
    return visit(DequantizingKernel<LinearKernel<BFloat16>>(matrix, rows, room));
  }
  visit(DequantizingKernel<LinearKernel<Float32>>(matrix, rows, room));
}

template <class Visit>
KVGROVE_INLINE void with_kernel(const Matrix& matrix, int rows, void* packed, Visit visit) {
  if (matrix.packing.element != kNotPacked) return with_packed_kernel(matrix, rows, packed, visit);
#if defined(KVGROVE_AMX)
  if (amx::LinearKernel::serves(matrix)) return visit(amx::LinearKernel(matrix, rows, packed));
  if (amx::Int8Kernel::serves(matrix, rows)) return visit(amx::Int8Kernel(matrix, rows, packed));
#endif
  with_format(matrix.format,
              [&](auto format) { visit(LinearKernel<decltype(format)>(matrix, rows, packed)); });
  int8::with_dot(matrix.format, [&](auto dot) {
    using Int4Kernel = int8::Int4Kernel<decltype(dot)>;
    if (Int4Kernel::serves(matrix, rows)) return visit(Int4Kernel(matrix, rows, packed));
    visit(int8::Kernel<decltype(dot)>(matrix, rows, packed));
  });
}

// Only for prefetching, so the strip need not exist.
inline const void* strip_at(const Matrix& matrix, int index) {
  const void* strip = nullptr;
  with_kernel(matrix, 1, nullptr, [&](const auto& kernel) { strip = kernel.strip_at(index); });
  return strip;
}

// A matrix's strips, cut into tasks. The matrix unit overlaps the work of a task's strips, and
// shares its rows' way into the cache among them. For other kernels a task is one strip.
class StripTasks {
 public:
  StripTasks(const Matrix& matrix, int rows, int threads) : strips_(count_strips(matrix)) {
    const int round_strips = threads * (rows > kFewRows ? kMostStrips : 1);
    count_ = std::min(strips_, (strips_ + round_strips - 1) / round_strips * threads);
  }

  int count() const { return count_; }
  int first_strip(int64_t task) const { return count_ == strips_ ? task : strips_ * task / count_; }
  Strips strips(int task) const {
    return {first_strip(task), first_strip(task + 1) - first_strip(task)};
  }

 private:
#if defined(KVGROVE_AMX)
  static constexpr int kMostStrips = 16;
#else
  static constexpr int kMostStrips = 1;
#endif
  static constexpr int kFewRows = 4;

  int strips_, count_;
};

// out = x times the matrix, where row_of_x(i) gives or makes row i. With its last task, a thread
// fetches its first strip of the `following` matrix.
template <class RowOfX>
void multiply(Team& team, const Matrix& matrix, int rows, RowOfX row_of_x, void* packed, float* out,
              const Matrix& following) {
  if (rows == 0) return;
  const StripTasks tasks(matrix, rows, team.threads), later(following, rows, team.threads);
  const void* const beyond = strip_at(following, later.first_strip(team.thread));
  team.each_row(rows, [&](int row) {
    const float* const x = row_of_x(row);
    with_kernel(matrix, rows, packed, [&](const auto& kernel) { kernel.pack(row, x); });
  });
  with_kernel(matrix, rows, packed, [&](const auto& kernel) {
    team.each(tasks.count(), [&](int task) {
      const int next = task + team.threads;
      const void* const ahead =
          next < tasks.count() ? kernel.strip_at(tasks.first_strip(next)) : beyond;
      multiply_strips(kernel, tasks.strips(task), ahead, out);
    });
  });
}

// `qkv` holds only these tokens, and `queries` all of the step's. With a layer of -1, `qkv` has
// only queries.
inline void write_kv(Team& team, const Pool& pool, const Step& step, int layer, Rows tokens,
                     float* qkv, Rotary rotary, HeadNorm norm, float* queries) {
  // Threads begin at different heads, so that they do not wait for the same new page of memory.
  const int first_head = team.thread * pool.kv_heads / team.threads;
  with_kv_format(pool.format, [&](auto format) {
    team.each_row(tokens.count, [&](int64_t row) {
      const int64_t token = tokens.first + row;
      float* const heads = qkv + row * (layer < 0 ? pool.query_width() : pool.qkv_width());
      rotate_queries(pool, heads, rotary, token, norm, queries + token * pool.query_width());
      if (layer < 0) return;
      rotate_and_write<decltype(format)>(pool, layer, heads + pool.query_width(), rotary, token,
                                         norm, step.slots[token], first_head);
    });
  });
}

}  // namespace kvgrove
