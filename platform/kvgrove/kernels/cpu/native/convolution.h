// ops.Convolve. A task is one unit of one sequence: a run of columns, through all its rows.
#pragma once

#include "activations.h"
#include "state.h"
#include "threads.h"

namespace kvgrove {

class ConvolutionKernel {
 public:
  // `x` and `out` have a row of `width` for each of the step's tokens.
  ConvolutionKernel(const Convolution& convolution, LayerState state, int width, const float* x,
                    float* out)
      : convolution_(convolution),
        state_(state),
        width_(width),
        columns_(width / state.units()),
        x_(x),
        out_(out) {}

  void run(Team& team) const {
    const int units = state_.units();
    team.each(state_.sequences() * units, [&](int task) { run_unit(task / units, task % units); });
  }

 private:
  __attribute__((noinline)) void run_unit(int sequence, int unit) const {
    const int kept = convolution_.taps - 1, first_column = unit * columns_;
    const int first_row = state_.first_row(sequence), stop_row = state_.stop_row(sequence);
    float* const tail = state_.unit(sequence, unit);
    if (state_.is_fresh(sequence)) std::fill_n(tail, state_.unit_floats(), 0.0f);
    const auto input = [&](int64_t row) -> const float* {
      if (row < first_row) return tail + (row - first_row + kept) * columns_;
      return x_ + row * width_ + first_column;
    };

    const float** const inputs = scratch<const float*, ConvolutionKernel>(convolution_.taps);
    for (int64_t row = first_row; row < stop_row; ++row) {
      for (int tap = 0; tap <= kept; ++tap) inputs[tap] = input(row - kept + tap);
      const float* const ahead = input(std::min<int64_t>(row + kAheadRows, stop_row - 1));
      convolve_row(inputs, ahead, first_column, out_ + row * width_ + first_column);
    }

    // Oldest row first, so that the sequence's own tail can shift in place.
    const auto store_tail = [&](int stop, float* to) {
      for (int i = 0; i < kept; ++i) {
        std::memmove(to + i * columns_, input(stop - kept + i), columns_ * sizeof(float));
      }
    };
    state_.each_save(sequence, unit, store_tail);
    store_tail(state_.commit_stop(sequence), tail);
  }

  KVGROVE_INLINE void convolve_row(const float* const* inputs, const float* ahead, int first_column,
                                   float* out) const {
    const auto convolve = [&](int column, int count) __attribute__((always_inline)) {
      const int at = first_column + column;
      Vec sum = convolution_.bias ? load_first(convolution_.bias + at, count) : Vec{};
      for (int tap = 0; tap < convolution_.taps; ++tap) {
        sum += load_first(inputs[tap] + column, count) *
               load_first(convolution_.weight + tap * width_ + at, count);
      }
      const Vec result = activate(convolution_.activation, sum);
      std::memcpy(out + column, &result, count * sizeof(float));
    };
    int column = 0;
    for (; column + kLanes <= columns_; column += kLanes) {
      __builtin_prefetch(ahead + column);
      convolve(column, kLanes);
    }
    if (column < columns_) convolve(column, columns_ - column);
  }

  // A unit's rows are too far apart for the CPU to fetch them by itself.
  static constexpr int kAheadRows = 4;

  const Convolution& convolution_;
  const LayerState state_;
  const int64_t width_;
  const int columns_;  // of a unit
  const float* const x_;
  float* const out_;
};

}  // namespace kvgrove
