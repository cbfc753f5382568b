// x times a packed matrix (kernels/packed.py), whose weights are dequantised as they are used.
//
// A strip is the codes of two panels, then its scales, zeros and column scales. A panel's codes are
// blocks of 8 inputs, and its scales and zeros are [group][column]. cpu/packed.py builds strips.
#pragma once

#include "linear.h"
#include "threads.h"

namespace kvgrove::packed {

constexpr int kBlockInputs = 8;
constexpr int kPassVectors = 2;  // of columns. With their scales, more would not fit in registers
constexpr int kPasses = kStripColumns / kLanes / kPassVectors;
constexpr int kDirectRows = 4;  // for more, it pays to dequantise a strip into memory first

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

KVGROVE_INLINE Vec to_floats(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

KVGROVE_INLINE Bits widen_bytes(const uint8_t* bytes) {
#if defined(KVGROVE_AVX512)
  return (Bits)_mm512_cvtepu8_epi32(load<__m128i>(bytes));
#elif defined(KVGROVE_AVX2)
  return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)bytes));
#else
  return Bits{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// Each element gives the size of a panel's block, and one vector of one of the block's inputs,
// divided by kShrink.

// A block is a word for each column, with input i in its bits 4 i to 4 i + 3.
struct Nibbles {
  static constexpr int kBlockBytes = 64;
  static constexpr float kShrink = 1;
  static KVGROVE_INLINE Bits lowest(const uint8_t* block, int input, int vector) {
    return load<Bits>(block + vector * sizeof(Bits)) >> 4 * input;
  }
};

struct Uint4 : Nibbles {
  static KVGROVE_INLINE Vec decode(const uint8_t* block, int input, int vector) {
#if defined(KVGROVE_AVX512)
    const Vec table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec)_mm512_permutexvar_ps((__m512i)lowest(block, input, vector), (__m512)table);
#else
    return to_floats(lowest(block, input, vector) & 15);
#endif
  }
};

struct Fp4 : Nibbles {
  static KVGROVE_INLINE Vec decode(const uint8_t* block, int input, int vector) {
    const Bits codes = lowest(block, input, vector);
#if defined(KVGROVE_AVX512)
    const Vec table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return (Vec)_mm512_permutexvar_ps((__m512i)codes, (__m512)table);
#elif defined(KVGROVE_AVX2)
    // The shift brings the sign, and three more bits that the table has been given beforehand.
    const Bits table = (Bits)Vec{0, 0.5, 1, 1.5, 2, 3, 4, 6} ^ Bits{0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return (Vec)((Bits)_mm256_permutevar8x32_ps((__m256)table, (__m256i)codes) ^ codes << 28);
#else
    const Bits size = codes & 7, normal = (size << 22) + (126 << 23);
    return (Vec)(((Ints)size < 2 ? -size & 126 << 23 : normal) | (codes & 8) << 28);
#endif
  }
};

// A block is [input][column].
struct Uint8 {
  static constexpr int kBlockBytes = 128;
  static constexpr float kShrink = 1;
  static KVGROVE_INLINE Vec decode(const uint8_t* block, int input, int vector) {
    return to_floats(widen_bytes(block + input * kPanelColumns + vector * kLanes));
  }
};

struct Fp8 {
  static constexpr int kBlockBytes = 128;
  static constexpr float kShrink = Float8::kShrink;
  static KVGROVE_INLINE Vec decode(const uint8_t* block, int input, int vector) {
    return Float8::widen(block, input, vector);
  }
};

template <class Visit>
KVGROVE_INLINE void with_element(int element, Visit visit) {
  if (element == kUint4) visit(Uint4{});
  if (element == kUint8) visit(Uint8{});
  if (element == kFp4) visit(Fp4{});
  if (element == kFp8) visit(Fp8{});
}

class Strip {
 public:
  Strip(const Matrix& matrix, int index)
      : packing_(matrix.packing),
        bytes_(static_cast<const uint8_t*>(matrix.panels) + index * packing_.strip_bytes),
        blocks_((matrix.inputs + kBlockInputs - 1) / kBlockInputs) {}

  const void* bytes() const { return bytes_; }

  // Calls visit(input, vector, weights of that input, weights of the next) for the even inputs in
  // order, and for each of the pass's vectors of columns. Fetches a part of the strip `ahead`.
  template <class Element, class Visit>
  KVGROVE_INLINE void each_pair(int pass, const void* ahead, Visit visit) const {
    constexpr int kStepBytes = kStripPanels * Element::kBlockBytes / kPasses;
    const char* fetched = static_cast<const char*>(ahead) + int64_t(pass) * blocks_ * kStepBytes;
    const int first_vector = pass * kPassVectors;
    for (int group = 0, block = 0; block < blocks_; ++group) {
      Vec scales[kPassVectors], offsets[kPassVectors];
      KVGROVE_UNROLL
      for (int v = 0; v < kPassVectors; ++v) {
        scales[v] = scale(group, first_vector + v) * Element::kShrink;
        offsets[v] = zero(group, first_vector + v) * -scales[v];
      }
      for (const int end = std::min<int>(block + packing_.group_blocks, blocks_); block < end;
           ++block) {
        KVGROVE_UNROLL
        for (int line = 0; line < kStepBytes; line += kLineBytes) {
          __builtin_prefetch(fetched + line, 0, 2);
        }
        fetched += kStepBytes;
        KVGROVE_UNROLL
        for (int i = 0; i < kBlockInputs; i += 2) {
          KVGROVE_UNROLL
          for (int v = 0; v < kPassVectors; ++v) {
            const int panel = (first_vector + v) / kPanelVectors;
            const int vector = (first_vector + v) % kPanelVectors;
            const uint8_t* codes = bytes_ + (panel * blocks_ + block) * Element::kBlockBytes;
            visit(block * kBlockInputs + i, v,
                  Element::decode(codes, i, vector) * scales[v] + offsets[v],
                  Element::decode(codes, i + 1, vector) * scales[v] + offsets[v]);
          }
        }
      }
    }
  }

  // What `each_pair` does not fetch of a strip.
  void fetch_scales(const void* ahead) const {
    for (int64_t at = packing_.scales_start; at < packing_.strip_bytes; at += kLineBytes) {
      __builtin_prefetch(static_cast<const char*>(ahead) + at, 0, 2);
    }
  }

  // Where a vector of columns has its first block of 4-bit codes.
  KVGROVE_INLINE const uint8_t* nibbles(int vector) const {
    const int64_t panel_start = vector / kPanelVectors * blocks_ * Nibbles::kBlockBytes;
    return bytes_ + panel_start + vector % kPanelVectors * sizeof(Bits);
  }

  KVGROVE_INLINE Vec scale(int group, int vector) const {
    const Vec stored = stored_scale(entry(group, vector));
    if (!packing_.column_scales_start) return stored;
    return stored * load(bytes_ + packing_.column_scales_start + vector * sizeof(Vec));
  }

  KVGROVE_INLINE Vec zero(int group, int vector) const {
    if (!packing_.zeros_start) return splat(packing_.zero);
    return to_floats(widen_bytes(bytes_ + packing_.zeros_start + entry(group, vector)));
  }

 private:
  // Where a vector of columns has its first entry for a group.
  KVGROVE_INLINE int entry(int group, int vector) const {
    const int panel = vector / kPanelVectors;
    return (panel * packing_.groups + group) * kPanelColumns + vector % kPanelVectors * kLanes;
  }

  KVGROVE_INLINE Vec stored_scale(int index) const {
    const uint8_t* const scales = bytes_ + packing_.scales_start;
    switch (packing_.scale_type) {
      case kE8M0Scales:
        return (Vec)(widen_bytes(scales + index) << 23);
      case kE4M3Scales:
        return Float8::widen(scales + index, 0, 0) * Float8::kShrink;
      case kFloat16Scales:
        return Float16::widen(load<HalfBits>(scales + index * 2));
      case kBFloat16Scales:
        return (Vec)(__builtin_convertvector(load<HalfBits>(scales + index * 2), Bits) << 16);
      case kPanelScales:
        return splat(load<float>(scales + index / kPanelColumns * 4));
      default:
        return load(scales + index * 4);
    }
  }

  const Packing& packing_;
  const uint8_t* const bytes_;
  const int64_t blocks_;
};

// Few rows: weights go from their codes to the sums without leaving the registers.
class DirectKernel : public LinearKernel<Float32> {
 public:
  DirectKernel(const Matrix& matrix, int rows, void* packed)
      : LinearKernel(matrix, rows, packed),
        x_(static_cast<float*>(packed)),
        width_((matrix.inputs + kBlockInputs - 1) / kBlockInputs * kBlockInputs) {}

  const void* strip_at(int index) const { return Strip(matrix_, index).bytes(); }

  void pack(int row, const float* x) const {
    float* const to = x_ + row * width_;
    std::fill(std::copy_n(x, matrix_.inputs, to), to + width_, 0.0f);
  }

  __attribute__((noinline)) void multiply(int index, const void* ahead, float* out) const {
    const Strip strip(matrix_, index);
    strip.fetch_scales(ahead);
    alignas(64) float sums[kDirectRows][kStripColumns];
    with_element(matrix_.packing.element, [&](auto element) {
      using Element = decltype(element);
      if constexpr (std::is_base_of_v<Nibbles, Element>) {  // rare, since most multiply as integers
        for (int i = 0; i < bands_.rows; ++i) accumulate<Element, 1>(i, strip, ahead, sums + i);
      } else {
        with_rows<kDirectRows>(
            bands_.rows, [&](auto rows) { accumulate<Element, rows>(0, strip, ahead, sums); });
      }
    });
    for (int i = 0; i < bands_.rows; ++i)
      finish(sums[i], index, out + int64_t(i) * matrix_.outputs);
  }

 private:
  template <class Element, int kRows>
  __attribute__((noinline)) void accumulate(int first_row, const Strip& strip, const void* ahead,
                                            float (*out)[kStripColumns]) const {
    // One row has a sum for even inputs and one for odd, or each product would wait for the last.
    constexpr int kOdd = kRows == 1;
    const float* const x = x_ + first_row * width_;
    const int width = width_;
    for (int pass = 0; pass < kPasses; ++pass) {
      Vec sums[kRows + kOdd][kPassVectors] = {};
      strip.each_pair<Element>(
          pass, ahead, [&](int input, int v, Vec even, Vec odd) __attribute__((always_inline)) {
            KVGROVE_UNROLL
            for (int row = 0; row < kRows; ++row) {
              const float* const pair = x + row * width + input;
              sums[row][v] = multiply_add(sums[row][v], splat(pair[0]), even);
              sums[row + kOdd][v] = multiply_add(sums[row + kOdd][v], splat(pair[1]), odd);
            }
          });
      KVGROVE_UNROLL
      for (int i = 0; i < kRows * kPassVectors; ++i) {
        const int row = i / kPassVectors, v = i % kPassVectors;
        const Vec sum = kOdd ? sums[row][v] + sums[row + kOdd][v] : sums[row][v];
        store(&out[row][(pass * kPassVectors + v) * kLanes], sum);
      }
    }
  }

  float* const x_;
  const int width_;
};

// The strip as two dense panels of float32 or bfloat16, in the calling thread's scratch memory.
template <class Stored, class Element>
__attribute__((noinline)) const Stored* dequantize(const Matrix& matrix, const Strip& strip,
                                                   const void* ahead) {
  const int64_t panel_values = int64_t(matrix.inputs + 1) / 2 * kBlockValues;
  Stored* const panels = scratch<Stored, Strip>(kStripPanels * panel_values);
  const int inputs = matrix.inputs;
  for (int pass = 0; pass < kPasses; ++pass) {
    strip.each_pair<Element>(
        pass, ahead, [&](int input, int v, Vec even, Vec odd) __attribute__((always_inline)) {
          if (input >= inputs) return;
          const int vector = pass * kPassVectors + v, column = vector % kPanelVectors * kLanes;
          Stored* const block =
              panels + vector / kPanelVectors * panel_values + input * kPanelColumns;
          if constexpr (std::is_same_v<Stored, float>) {
            store(block + column, even);
            store(block + kPanelColumns + column, odd);
          } else {  // rounds halves away from zero
            store(block + 2 * column,
                  ((Bits)even + 0x8000) >> 16 | (((Bits)odd + 0x8000) & 0xffff0000));
          }
        });
  }
  return panels;
}

// Many rows: each strip is dequantised once, and then multiplied as a dense one.
template <class Dense>
class DequantizingKernel : public Dense {
 public:
  using Dense::Dense;

  const void* strip_at(int index) const { return Strip(this->matrix_, index).bytes(); }

  __attribute__((noinline)) void multiply(int index, const void* ahead, float* out) const {
    const Strip strip(this->matrix_, index);
    strip.fetch_scales(ahead);
    const typename Dense::Stored* panels = nullptr;
    with_element(this->matrix_.packing.element, [&](auto element) {
      panels = dequantize<typename Dense::Stored, decltype(element)>(this->matrix_, strip, ahead);
    });
    this->multiply_strip(panels, index, panels, out);
  }
};

}  // namespace kvgrove::packed
