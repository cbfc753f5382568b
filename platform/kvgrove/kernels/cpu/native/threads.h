// Work sharing on OpenMP. torch has loaded the runtime already, so these are torch's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "amx.h"

namespace kvgrove {

// Below these sizes, waiting for the other threads costs more than they save.
constexpr int64_t kParallelValues = 1 << 15, kParallelMultiplies = 1 << 18;

#ifdef _OPENMP
inline int thread_index() { return omp_get_thread_num(); }
inline int thread_count() { return omp_get_num_threads(); }
inline int thread_limit() { return omp_get_max_threads(); }
#else
inline int thread_index() { return 0; }
inline int thread_count() { return 1; }
inline int thread_limit() { return 1; }
#endif

// One thread's place in a team. The work is a series of phases, and a phase is numbered tasks.
//
// A phase ends when its tasks are done, not when every thread has come by. So a thread that starts
// late, or has lost its core to the gateway, holds up the others only by the task that it is in.
// All threads go through the same phases, and touch shared memory only inside tasks.
class Team {
 public:
  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };

  // Calls work(team) on each thread.
  template <class Work>
  static void run(bool is_parallel, Work work) {
    Counter done;
    std::vector<Counter> claimed(is_parallel ? thread_limit() : 1);
#pragma omp parallel if (is_parallel)
    {
      const amx::Session session;
      Team team(done, claimed.data());
      work(team);
    }
  }

  const int thread = thread_index(), threads = thread_count();

  // One phase. A thread takes the tasks thread, thread + threads, ..., so it knows what to
  // prefetch. Then it takes what is left of the others'.
  template <class Work>
  void each(int tasks, Work work) {
    const int64_t first_round = rounds_;
    rounds_ += (tasks + threads - 1) / threads;
    int finished = 0;
    for (int i = 0; i < std::min(threads, tasks); ++i) {
      const int owner = (thread + i) % std::min(threads, tasks);
      std::atomic<int64_t>& claimed = claimed_[owner].value;
      int64_t seen = claimed.load(std::memory_order_relaxed);
      for (;;) {
        const int64_t round = std::max(seen, first_round);
        const int64_t task = (round - first_round) * threads + owner;
        if (task >= tasks) break;
        if (!claimed.compare_exchange_weak(seen, round + 1, std::memory_order_relaxed)) continue;
        work(int(task));
        seen = round + 1;
        ++finished;
      }
    }
    if (finished) done_.value.fetch_add(finished, std::memory_order_release);
    wait_for(tasks_ += tasks);
  }

  // One phase of little work for each row. Neighbours share cache lines, so they go together.
  template <class Work>
  void each_row(int rows, Work work) {
    const int group = std::clamp(rows / threads, 1, 16);
    each((rows + group - 1) / group, [&](int task) {
      for (int row = task * group; row < std::min((task + 1) * group, rows); ++row) work(row);
    });
  }

 private:
  Team(Counter& done, Counter* claimed) : done_(done), claimed_(claimed) {}

  // A long wait means that a task's thread has no core. Sleeping offers it this one.
  void wait_for(int64_t tasks) const {
    using namespace std::chrono;
    const auto is_done = [&] { return done_.value.load(std::memory_order_acquire) >= tasks; };
    if (is_done()) return;
    for (const auto patience = steady_clock::now() + 200us; !is_done();) {
      if (steady_clock::now() > patience) std::this_thread::sleep_for(20us);
    }
  }

  Counter& done_;           // tasks, over all phases
  Counter* const claimed_;  // for each thread: the round, over all phases, of its next free task
  int64_t tasks_ = 0, rounds_ = 0;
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
