// Many rows times a run of strips on the matrix unit, for weights of any format.
//
// A block is some steps of one strip, and all the bands of rows pass over it. The same steps of
// every strip come one after another, so that part of the rows stays in the core's cache. The unit
// leaves the rest of the core idle, which meanwhile finishes the band before and prefetches the
// next block. A block that is stored in fewer bits is first expanded into the innermost cache.
//
// A sum adds its steps in order, so a row's result does not depend on its batch.
#pragma once

#include "amx.h"
#include "threads.h"

namespace kvgrove::amx {

constexpr int kStepLines = kStripPanels * kLines;

// Where the unit finds a strip's weights, from some step on.
struct Operand {
  const Line* first_panel;
  int64_t to_second_panel, to_next_step, to_next_line;  // in lines

  // Each line of the first panel is followed by that of the second.
  static Operand interleaved(const void* steps) {
    return {static_cast<const Line*>(steps), 1, kStepLines, kStripPanels};
  }
};

// Stored weights, as two runs of equal length: memory is quicker with two streams than with one.
struct Extent {
  const Line *first, *second;
  int lines;

  static Extent halves(const void* start, int64_t bytes) {
    const int lines = (bytes + 2 * kLineBytes - 1) / (2 * kLineBytes);
    return {static_cast<const Line*>(start), static_cast<const Line*>(start) + lines, lines};
  }
};

// Asks for an extent a few lines at a time, so that memory and unit work together.
class ExtentFetcher {
 public:
  ExtentFetcher(Extent extent, int steps)
      : rest_(extent), step_lines_((extent.lines + steps - 1) / steps) {}

  KVGROVE_INLINE void step() {
    for (int i = 0; i < step_lines_ && rest_.lines; ++i, --rest_.lines) {
      fetch(rest_.first++, 1);
      fetch(rest_.second++, 1);
    }
  }

 private:
  Extent rest_;
  const int step_lines_;
};

// A Kernel gives:
//   kIsInt8, and the Sum that follows from it
//   steps, rows, lines  the size of a strip, and the packed rows
//   strip_at            where a strip is stored
//   extent              the memory that holds some steps of a strip, given its address and index
//   is_expanded         whether a strip must be expanded before the unit can read it
//   expand              one step of such a strip, as an interleaved operand
//   operand             any other strip
//   fetch_output        prefetches where a row's results for a strip go
//   finish_row          turns its sums into them
template <class Kernel>
class BlockedMatmul {
  static constexpr int kMostBlockSteps = 16;  // 32 KiB, which the innermost cache holds

  using Sum = typename Kernel::Sum;
  using BandSums = Sum[kBandRows][kStripColumns];

  struct Block {
    int strip, first_step, steps;
  };

 public:
  // `beyond` is the strip that this thread will read next.
  BlockedMatmul(const Kernel& kernel, Strips strips, const void* beyond, float* out)
      : kernel_(kernel),
        strips_(strips),
        beyond_(beyond),
        out_(out),
        bands_(bands_of(kernel.rows())),
        block_steps_(block_steps(kernel.steps())),
        blocks_((kernel.steps() + block_steps_ - 1) / block_steps_ * strips.count),
        partial_sums_(scratch<BandSums, Extent>(strips.count * bands_)) {}

  __attribute__((noinline)) void run() {
    for (int nth = 0; nth < blocks_; ++nth) multiply_block(nth);
    while (next_row_ < stop_row_) finish_row();
  }

 private:
  // All about the same size.
  static int block_steps(int steps) {
    const int blocks = (steps + kMostBlockSteps - 1) / kMostBlockSteps;
    return (steps + blocks - 1) / blocks;
  }

  Block block_at(int nth) const {
    const int first_step = nth / strips_.count * block_steps_;
    const int steps = std::min(block_steps_, kernel_.steps() - first_step);
    return {strips_.first + nth % strips_.count, first_step, steps};
  }

  Extent extent_of(int nth) const {
    if (nth == blocks_) return kernel_.extent(beyond_, strips_.first, 0, block_steps_);
    const auto [strip, first_step, steps] = block_at(nth);
    return kernel_.extent(kernel_.strip_at(strip), strip, first_step, steps);
  }

  KVGROVE_INLINE Operand expand(Block block, ExtentFetcher& fetcher) const {
    Line* const lines = scratch<Line, Operand>(kMostBlockSteps * kStepLines);
    for (int step = 0; step < block.steps; ++step) {
      kernel_.expand(block.strip, block.first_step + step, lines + step * kStepLines);
      fetcher.step();
    }
    return Operand::interleaved(lines);
  }

  KVGROVE_INLINE void finish_row() {
    kernel_.finish_row(finished_sums_[next_row_ % kBandRows], next_row_, finished_strip_, out_);
    ++next_row_;
  }

  KVGROVE_INLINE void multiply_block(int nth) {
    const Block block = block_at(nth);
    const bool is_expanded = kernel_.is_expanded(block.strip);
    const bool is_last = block.first_step + block.steps == kernel_.steps();
    ExtentFetcher fetcher(extent_of(nth + 1), block.steps * (bands_ + is_expanded));
    const Operand weights =
        is_expanded ? expand(block, fetcher) : kernel_.operand(block.strip, block.first_step);
    const int step_rows = (kBandRows + block.steps - 1) / block.steps;

    for (int band = 0; band < bands_; ++band) {
      const int start = band * kBandRows, stop = std::min(start + kBandRows, kernel_.rows());
      const Line* rows =
          kernel_.lines() + first_line(start, kernel_.steps()) + block.first_step * kBandRows;
      const Line* panel = weights.first_panel;
      Sum* const partial = partial_sums_[nth % strips_.count * bands_ + band][0];
      int unfetched_row = is_last ? start : stop;
      with_matmul<Kernel::kIsInt8>(stop - start, [&](auto matmul) __attribute__((always_inline)) {
        block.first_step ? matmul.load_sums(partial, kStripColumns) : matmul.clear();
        for (int step = 0; step < block.steps; ++step) {
          matmul.template add<true>(rows, kLineBytes, panel, panel + weights.to_second_panel,
                                    weights.to_next_line * kLineBytes);
          rows += kBandRows;
          panel += weights.to_next_step;
          fetcher.step();
          for (int i = 0; i < step_rows && next_row_ < stop_row_; ++i) finish_row();
          for (int i = 0; i < step_rows && unfetched_row < stop; ++i) {
            kernel_.fetch_output(unfetched_row++, block.strip, out_);
          }
        }
        matmul.store_sums(is_last ? finished_sums_[0] : partial, kStripColumns);
      });
      if (is_last) {
        finished_strip_ = block.strip;
        next_row_ = start;
        stop_row_ = stop;
      }
    }
  }

  const Kernel kernel_;
  const Strips strips_;
  const void* const beyond_;
  float* const out_;
  const int bands_, block_steps_, blocks_;
  BandSums* const partial_sums_;  // [strip][band], between a strip's blocks
  // The band whose sums are complete, and its rows that are not yet written.
  alignas(64) BandSums finished_sums_;
  int finished_strip_ = 0, next_row_ = 0, stop_row_ = 0;
};

}  // namespace kvgrove::amx
