// Work sharing on OpenMP. torch has loaded the runtime already, so these are torch's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace kvgrove {

// Below these sizes, waiting for the other threads costs more than they save.
constexpr int64_t kParallelValues = 1 << 15, kParallelProducts = 1 << 18;

#ifdef _OPENMP
inline int thread_index() { return omp_get_thread_num(); }
inline int thread_count() { return omp_get_num_threads(); }
#else
inline int thread_index() { return 0; }
inline int thread_count() { return 1; }
#endif

// Hands the tasks 0..count-1 to whichever thread is free. A thread learns its next task early, so
// that it can prefetch for it; after its last task `next` is that task again.
class Tasks {
 public:
  explicit Tasks(int count) : count_(count) {}

  template <class Work>
  void run(Work work) {
    for (int task = thread_index(); task < count_;) {
      const int next = thread_count() + claimed_.fetch_add(1, std::memory_order_relaxed);
      work(task, next < count_ ? next : task);
      task = next;
    }
  }

 private:
  const int count_;
  alignas(64) std::atomic<int> claimed_{0};
};

// The calling thread's buffer for `Use`, aligned to a cache line and kept between calls.
template <class T, class Use>
T* scratch(int64_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = count * sizeof(T) / sizeof(Line) + 1;
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace kvgrove
