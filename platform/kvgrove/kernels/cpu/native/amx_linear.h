// The matmuls of linear.h, packed.h and int8.h on the matrix unit. amx_blocks.h runs them.
#pragma once

#include "amx_blocks.h"
#include "int8.h"
#include "linear.h"
#include "packed.h"

namespace kvgrove::amx {

// The lines of a row's outputs for a strip. A band's are too far apart for the CPU to foresee.
KVGROVE_INLINE void fetch_outputs(const Matrix& matrix, int64_t row, int strip, const float* out) {
  const int width = matrix.gated ? kPanelColumns : kStripColumns;
  const float* const first = out + row * matrix.outputs + strip * width;
  __builtin_prefetch(first, 1, 2);
  __builtin_prefetch(first + width - 1, 1, 2);
}

class LinearKernel : public kvgrove::LinearKernel<BFloat16> {
  static constexpr int kNearSteps = 4;

 public:
  using kvgrove::LinearKernel<BFloat16>::LinearKernel;
  using Sum = float;
  static constexpr bool kIsInt8 = false;

  // Any number of rows, so that a row's result does not depend on its batch.
  static bool serves(const Matrix& matrix) {
    return matrix.format == kBFloat16Format && matrix.inputs % kStepValues == 0;
  }

  void pack(int row, const float* x) const {
    pack_row(x, matrix_.inputs, 1.0f, reinterpret_cast<Line*>(packed_), row);
  }

  // Few rows only wait for memory, which is quickest when read just ahead.
  void multiply(int index, const void* ahead, float* out) const {
    const int steps = this->steps();
    const Line* const strip = reinterpret_cast<const Line*>(strip_at(index));
    alignas(64) float sums[kLines][kStripColumns];
    Matmul<false>::clear();
    for (int step = 0; step < steps; ++step) {
      const int near = step + kNearSteps;
      const Line* const panels = near < steps ? strip : static_cast<const Line*>(ahead);
      const Line* const first = panels + (near < steps ? near : near - steps) * kLines;
      fetch(first, kLines);
      fetch(first + steps * kLines, kLines);
      Matmul<false>::add(lines() + step * kBandRows, kLineBytes, strip + step * kLines,
                         strip + (steps + step) * kLines);
    }
    Matmul<false>::store_sums(sums[0], kStripColumns);
    for (int row = 0; row < rows(); ++row) finish_row(sums[row], row, index, out);
  }

  int steps() const { return matrix_.inputs / kStepValues; }
  int rows() const { return bands_.rows; }
  const Line* lines() const { return reinterpret_cast<const Line*>(packed_); }
  bool is_expanded(int) const { return false; }
  void expand(int, int, Line*) const {}

  Extent extent(const void* strip, int, int first_step, int count) const {
    const Line* const first = static_cast<const Line*>(strip) + first_step * kLines;
    return {first, first + steps() * kLines, count * kLines};
  }

  Operand operand(int strip, int step) const {
    const Line* const first = reinterpret_cast<const Line*>(strip_at(strip));
    return {first + step * kLines, steps() * kLines, kLines, 1};
  }

  KVGROVE_INLINE void fetch_output(int row, int strip, const float* out) const {
    fetch_outputs(matrix_, row, strip, out);
  }

  KVGROVE_INLINE void finish_row(float* sums, int64_t row, int strip, float* out) const {
    finish(sums, strip, out + row * matrix_.outputs);
  }
};

// Packed weights, which are rounded to bfloat16 as packed::dequantize rounds them.
class DequantizingKernel : public LinearKernel {
  static constexpr int kStepBlocks = kStepValues / packed::kBlockInputs;

 public:
  using LinearKernel::LinearKernel;

  const void* strip_at(int index) const { return packed::Strip(matrix_, index).bytes(); }
  bool is_expanded(int) const { return true; }

  // A part of a strip leaves its scales, which are few, to the CPU's own prefetching.
  Extent extent(const void* strip, int, int first_step, int count) const {
    if (count == steps()) return Extent::halves(strip, matrix_.packing.strip_bytes);
    const int panel_lines = matrix_.packing.scales_start / kStripPanels / kLineBytes;
    const int step_lines = panel_lines / steps();
    const Line* const first = static_cast<const Line*>(strip) + first_step * step_lines;
    return {first, first + panel_lines, count * step_lines};
  }

  __attribute__((noinline)) void expand(int strip, int step, Line* to) const {
    if (is_mxfp4()) return expand_mxfp4(packed::Strip(matrix_, strip), step, to);
    packed::with_element(matrix_.packing.element, [&](auto element) __attribute__((always_inline)) {
      dequantize<decltype(element)>(packed::Strip(matrix_, strip), step, to);
    });
  }

 private:
  bool is_mxfp4() const {
    const Packing& packing = matrix_.packing;
    return packing.element == kFp4 && packing.scale_type == kE8M0Scales &&
           packing.group_blocks == kStepBlocks && !packing.column_scales_start;
  }

  // A weight is a bfloat16 from a table, with its scale's exponent added.
  KVGROVE_INLINE void expand_mxfp4(const packed::Strip strip, int step, Line* __restrict to) const {
    typedef uint16_t Halves __attribute__((vector_size(kLineBytes)));
#define KVGROVE_E2M1                                                                  \
  0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0, /* and with the sign: */ \
      0, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0
    const Halves table = {KVGROVE_E2M1, KVGROVE_E2M1};  // twice, since a shuffle reads five bits
    const Halves to_odd_input = (Halves)(Bits{} + (4 << 16));
    KVGROVE_UNROLL
    for (int panel = 0; panel < kStripPanels; ++panel) {
      // Within these bounds, no exponent carries into the sign.
      const Vec scale =
          minimum(maximum(strip.scale(step, panel), splat(0x1p-125f)), splat(0x1p125f));
      const Halves exponent = (Halves)((Bits)scale | (Bits)scale >> 16) - 0x3f80;
      KVGROVE_UNROLL
      for (int block = 0; block < kStepBlocks; ++block) {
        const Bits words =
            load<Bits>(strip.nibbles(panel) + (step * kStepBlocks + block) * kLineBytes);
        const Bits swapped = words << 16 | words >> 16;
        const Bits doubled[] = {(words & 0xffff) | (swapped & 0xffff0000),
                                (swapped & 0xffff) | (words & 0xffff0000)};
        KVGROVE_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          const Halves codes = (Halves)doubled[pair / 2] >> (to_odd_input + uint16_t(pair % 2 * 8));
          const Halves value = (Halves)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)table);
          store(to + (block * 4 + pair) * kStripPanels + panel,
                value != 0 ? value + exponent : value);
        }
      }
    }
  }

  template <class Element>
  KVGROVE_INLINE void dequantize(const packed::Strip strip, int step, Line* __restrict to) const {
    const int group_blocks = matrix_.packing.group_blocks, panel_blocks = steps() * kStepBlocks;
    const uint8_t* const codes = static_cast<const uint8_t*>(strip.bytes());
    const int stop = (step + 1) * kStepBlocks;
    for (int block = step * kStepBlocks, group = block / group_blocks; block < stop; ++group) {
      Vec scales[kStripPanels], offsets[kStripPanels];
      KVGROVE_UNROLL
      for (int panel = 0; panel < kStripPanels; ++panel) {
        scales[panel] = strip.scale(group, panel) * Element::kShrink;
        offsets[panel] = strip.zero(group, panel) * -scales[panel];
      }
      for (const int end = std::min(stop, (group + 1) * group_blocks); block < end; ++block) {
        KVGROVE_UNROLL
        for (int i = 0; i < packed::kBlockInputs; ++i, ++to) {
          const int panel = i % kStripPanels, input = i - panel;
          const uint8_t* const from = codes + (panel * panel_blocks + block) * Element::kBlockBytes;
          const Bits even =
              (Bits)(Element::decode(from, input, 0) * scales[panel] + offsets[panel]);
          const Bits odd =
              (Bits)(Element::decode(from, input + 1, 0) * scales[panel] + offsets[panel]);
          store(to, (even + 0x8000) >> 16 | ((odd + 0x8000) & 0xffff0000));
        }
      }
    }
  }
};

// A step is one of int8's blocks.
class Int8Kernel {
 public:
  using Sum = uint32_t;
  static constexpr bool kIsInt8 = true;

  Int8Kernel(const Matrix& matrix, int rows, void* packed)
      : matrix_(matrix),
        rows_(rows),
        steps_(int8::blocks_of(matrix.inputs)),
        lines_(static_cast<Line*>(packed)),
        scales_(reinterpret_cast<int8::Rounded*>(lines_ + bands_of(rows) * kBandRows * steps_)) {}

  // Vectors give the same sums, and are quicker for a few rows.
  static bool serves(const Matrix& matrix, int rows) {
    const bool is_int8 = matrix.format == kInt8PairFormat || matrix.format == kInt8QuadFormat;
    return is_int8 && rows > (matrix.int4_strips ? 4 : 2);
  }

  const void* strip_at(int index) const { return int8::strip_bytes_at(matrix_, index); }

  __attribute__((noinline)) void pack(int row, const float* x) const {
    Line* const first = lines_ + first_line(row, steps_);
    const auto emit = [&](int block, int, Bits quads) { store(first + block * kBandRows, quads); };
    scales_[row] = int8::quantize(x, matrix_.inputs, emit);
  }

  int steps() const { return steps_; }
  int rows() const { return rows_; }
  const Line* lines() const { return lines_; }
  bool is_expanded(int strip) const { return strip < matrix_.int4_strips; }

  Extent extent(const void* strip, int index, int first_step, int count) const {
    const int64_t step_bytes = (int8::strip_bytes(matrix_, index) - sizeof(int8::Header)) / steps_;
    const char* const start = static_cast<const char*>(strip) + first_step * step_bytes;
    return Extent::halves(start, sizeof(int8::Header) + count * step_bytes);
  }

  KVGROVE_INLINE void expand(int strip, int step, Line* to) const {
    const auto& stored = *static_cast<const int8::Int4Strip*>(strip_at(strip));
    int8::widen(stored.blocks[step], reinterpret_cast<uint32_t (*)[int8::kColumns]>(to));
  }

  Operand operand(int strip, int step) const {
    const auto& stored = *static_cast<const int8::Strip*>(strip_at(strip));
    return Operand::interleaved(stored.quads[step * int8::kBlockQuads]);
  }

  KVGROVE_INLINE void fetch_output(int row, int strip, const float* out) const {
    fetch_outputs(matrix_, row, strip, out);
  }

  KVGROVE_INLINE void finish_row(const uint32_t* sums, int64_t row, int strip, float* out) const {
    const auto& header = *static_cast<const int8::Header*>(strip_at(strip));
    int8::finish<int8::kOffset>(matrix_, sums, scales_[row], header, strip,
                                out + row * matrix_.outputs);
  }

 private:
  const Matrix& matrix_;
  const int rows_, steps_;
  Line* const lines_;
  int8::Rounded* const scales_;
};

inline void multiply_strips(const LinearKernel& kernel, Strips strips, const void* beyond,
                            float* out) {
  if (kernel.rows() <= kLines) return kvgrove::multiply_strips(kernel, strips, beyond, out);
  BlockedMatmul(kernel, strips, beyond, out).run();
}

inline void multiply_strips(const DequantizingKernel& kernel, Strips strips, const void* beyond,
                            float* out) {
  BlockedMatmul(kernel, strips, beyond, out).run();
}

inline void multiply_strips(const Int8Kernel& kernel, Strips strips, const void* beyond,
                            float* out) {
  BlockedMatmul(kernel, strips, beyond, out).run();
}

}  // namespace kvgrove::amx
