// x times a checkpoint's 4-bit matrix, as integers.
//
// The weights are exactly the checkpoint's, so they cannot be rotated as int8's are. Instead each
// run of 16 or 32 activations is rounded to 8 bits with a scale of its own, and an outlier costs
// only its neighbours their precision.
#pragma once

#include "nibble_dots.h"
#include "packed.h"

namespace kvgrove::packed {

// For more rows, it pays to dequantise a strip for the matrix unit.
constexpr int kIntegerRowsBesideAmx = 12;

// Twice each e2m1 value, plus kFp4Centre.
constexpr int kFp4Centre = 12, kUint4Centre = 8;

KVGROVE_INLINE Bits fp4_integers(Bits codes) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));
  [[maybe_unused]] alignas(64) static constexpr uint8_t kTable[64] = {
#define KVGROVE_FP4 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
      KVGROVE_FP4, KVGROVE_FP4, KVGROVE_FP4, KVGROVE_FP4};
  Bytes integers;
#if defined(__AVX2__)
  asm("vpshufb %2, %1, %0" : "=v"(integers) : "v"(load<Bytes>(kTable)), "v"(codes));
#elif defined(__aarch64__)
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(integers) : "w"(load<Bytes>(kTable)), "w"(codes));
#else
  const Bytes size = (Bytes)codes & 7;
  const Bytes twice = size < 5 ? size : size == 7 ? size + 5 : size + size - 4;
  integers = ((Bytes)codes < 8 ? twice : -twice) + kFp4Centre;
#endif
  return (Bits)integers;
}

template <class Dot>
class IntegerKernel : public LinearKernel<Float32> {
  static constexpr int kRows = int8::kNibbleRows, kVectors = int8::kNibbleVectors;
  static constexpr int kStepInputs = 16, kStepBlocks = kStepInputs / kBlockInputs;
  using Small = int8::NibbleDot<Dot>;
  using Fetcher = int8::NibbleFetcher<kStepInputs * kStripColumns / 2 + kLineBytes>;

  // 16 inputs of one band. Only the first step of a run has more than its quads.
  struct Step {
    uint32_t quads[kRows][2 * kStepBlocks];  // a block's even inputs, and then its odd ones
    uint32_t starts[kRows];                  // take the centre of the codes out of a run's sum
    float scales[kRows], totals[kRows];
  };

 public:
  IntegerKernel(const Matrix& matrix, int rows, void* packed)
      : LinearKernel(matrix, rows, packed),
        nibble_bands_(rows, kRows),
        steps_(static_cast<Step*>(packed)),
        step_count_(matrix.inputs / kStepInputs),
        run_steps_(matrix.packing.run_inputs / kStepInputs),
        is_fp4_(matrix.packing.element == kFp4) {}

  const void* strip_at(int index) const { return Strip(matrix_, index).bytes(); }

  __attribute__((noinline)) void pack(int row, const float* x) const {
    const int band = nibble_bands_.band_of(row), i = row - nibble_bands_.start(band);
    Step* const steps = steps_ + int64_t(band) * step_count_;
    for (int first = 0; first < step_count_; first += run_steps_) {
      pack_run(x + first * kStepInputs, steps + first, i);
    }
  }

  __attribute__((noinline)) void multiply(int index, const void* ahead, float* out) const {
    const Strip strip(matrix_, index);
    Fetcher fetcher(ahead, matrix_.packing.strip_bytes, step_count_, nibble_bands_.count);
    for (int band = 0; band < nibble_bands_.count; ++band) {
      const int start = nibble_bands_.start(band), rows = nibble_bands_.size(band);
      const Step* const steps = steps_ + int64_t(band) * step_count_;
      alignas(64) float sums[kRows][kStripColumns];
      with_rows<kRows>(rows, [&](auto size) {
        fetcher = is_fp4_ ? accumulate<size, true>(steps, strip, fetcher, sums)
                          : accumulate<size, false>(steps, strip, fetcher, sums);
      });
      for (int i = 0; i < rows; ++i) {
        finish(sums[i], index, out + int64_t(start + i) * matrix_.outputs);
      }
    }
  }

 private:
  KVGROVE_INLINE void pack_run(const float* x, Step* steps, int row) const {
    typedef float Floats __attribute__((vector_size(16)));
    typedef int32_t Words __attribute__((vector_size(16)));
    // Sizes are compared as integers, so that a NaN wins and makes the whole result NaN.
    Words peaks = Words{} + bit_cast<int32_t>(0x1p-100f);
    for (int i = 0; i < run_steps_ * kStepInputs; i += 4) {
      const Words sizes = load<Words>(x + i) & 0x7fffffff;
      peaks = sizes > peaks ? sizes : peaks;
    }
    const int32_t peak = std::max<int32_t>({peaks[0], peaks[1], peaks[2], peaks[3]});
    const float scale = bit_cast<float>(peak) / 127.0f, inverse = 1.0f / scale;

    constexpr float kRound = 0x1.8p23f;  // leaves the nearest integer in the low bits
    Words totals[2] = {};                // of the quads' first two bytes, and of their last two
    for (int step = 0; step < run_steps_; ++step, x += kStepInputs) {
      Words quads{};
      KVGROVE_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const float* const from = x + 2 * byte;
        const Floats value = Floats{from[0], from[1], from[8], from[9]} * inverse;
        // The bound keeps the product and the sum from being fused, which not every build could do.
        const Floats bounded = value > -127.0f ? value : Floats{} - 127.0f;
        const Words nearest = (Words)(bounded + kRound) - bit_cast<int32_t>(kRound);
        totals[byte / 2] += nearest;
        quads |= (nearest & 0xff) << 8 * byte;
      }
      store(steps[step].quads[row], quads);
    }
    const auto total = [&](int half) {
      return totals[half][0] + totals[half][1] + totals[half][2] + totals[half][3];
    };
    const int centre = is_fp4_ ? kFp4Centre : kUint4Centre;
    steps->starts[row] = Small::start(-centre * total(0), -centre * total(1));
    steps->scales[row] = is_fp4_ ? scale / 2 : scale;
    steps->totals[row] = scale * (total(0) + total(1));
  }

  template <int kBandRows, bool kIsFp4>
  __attribute__((noinline)) Fetcher accumulate(const Step* steps, const Strip strip,
                                               Fetcher fetcher, float (*out)[kStripColumns]) const {
    const int run_steps = run_steps_, step_count = step_count_;
    const int group_steps = (matrix_.packing.group_blocks + 1) / kStepBlocks;
    const bool has_zeros = !kIsFp4 && matrix_.packing.zeros_start;
    std::memset(out, 0, kBandRows * sizeof *out);
    for (int first = 0; first < kStripColumns / kLanes; first += kVectors) {
      const auto add_to_sums = [&](auto add) __attribute__((always_inline)) {
        KVGROVE_UNROLL
        for (int i = 0; i < kBandRows * kVectors; ++i) {
          const int row = i / kVectors, v = i % kVectors;
          float* const sum = &out[row][(first + v) * kLanes];
          store(sum, add(load(sum), row, v));
        }
      };
      const uint8_t* codes[kVectors];
      for (int v = 0; v < kVectors; ++v) codes[v] = strip.nibbles(first + v);
      for (int group = 0, step = 0; step < step_count; ++group) {
        Vec scales[kVectors], offsets[kVectors] = {};
        KVGROVE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          scales[v] = strip.scale(group, first + v);
          if (!has_zeros) continue;
          offsets[v] = (float(kUint4Centre) - strip.zero(group, first + v)) * scales[v];
        }
        for (const int group_end = std::min(step + group_steps, step_count); step < group_end;) {
          const Step& run = steps[step];
          Bits sums[kBandRows][kVectors];
          KVGROVE_UNROLL
          for (int i = 0; i < kBandRows * kVectors; ++i) {
            sums[i / kVectors][i % kVectors] = Bits{} + run.starts[i / kVectors];
          }
          const int run_end = step + run_steps;
          do {
            fetcher.step();
            KVGROVE_UNROLL
            for (int quad = 0; quad < 2 * kStepBlocks; ++quad) {
              const int64_t at = (int64_t(step) * kStepBlocks + quad / 2) * Nibbles::kBlockBytes;
              const auto weights = [&](int v) {
                const Bits nibbles = int8::nibbles_of(codes[v] + at, quad % 2);
                return kIsFp4 ? fp4_integers(nibbles) : nibbles;
              };
              int8::add_nibbles<Dot>(sums, weights,
                                     [&](int row) { return steps[step].quads[row][quad]; });
            }
          } while (++step < run_end);
          add_to_sums([&](Vec sum, int row, int v) {
            const Vec product = to_floats(Small::times(sums[row][v], Bits{} + 1));
            return sum + product * run.scales[row] * scales[v];
          });
          if (!has_zeros) continue;
          add_to_sums([&](Vec sum, int row, int v) { return sum + offsets[v] * run.totals[row]; });
        }
      }
    }
    return fetcher;
  }

  const Bands nibble_bands_;
  Step* const steps_;
  const int step_count_, run_steps_;
  const bool is_fp4_;
};

}  // namespace kvgrove::packed
