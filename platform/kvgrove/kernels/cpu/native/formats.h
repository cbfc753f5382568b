// How matrices are stored, and how each format multiplies.
//
// A panel is 16 columns of a matrix, stored in blocks of two rows. Weights, keys (a column per
// token) and values (a row per token) are all panels, so one matmul serves all three.
#pragma once

#include <cmath>

#include "interface.h"
#include "simd.h"

#if defined(KVGROVE_AVX2) || defined(KVGROVE_AVX512)
#pragma GCC diagnostic push  // GCC 12 warns about its own header, for thousands of lines
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace kvgrove {

constexpr int kPanelColumns = 16;
constexpr int kBlockValues = 2 * kPanelColumns;
constexpr int kPanelVectors = kPanelColumns / kLanes;

// Each format gives:
//   Stored      an element in memory
//   Pair        two neighbouring activations, as the matmul wants them
//   index       where (row, column) stands in a panel
//   narrow      float -> Stored
//   widen       one vector of a block's first or second row
//   store_pairs two vectors of activations -> kLanes Pairs
// Float8 alone is for KV only, and has scales.

struct FloatPair {
  float values[2];
};

struct FloatActivations {
  using Pair = FloatPair;
  static constexpr bool kHasDotProduct = false;
  static KVGROVE_INLINE void store_pairs(Pair* to, Vec first, Vec second) {
    store(to, first);
    store(to + kLanes / 2, second);
  }
};

struct RowMajor : FloatActivations {
  static KVGROVE_INLINE int index(int row, int column) { return row * kPanelColumns + column; }
};

struct Float32 : RowMajor {
  using Stored = float;
  static KVGROVE_INLINE Stored narrow(float value) { return value; }
  static KVGROVE_INLINE Vec widen(const Stored* block, int row, int vector) {
    return load(block + index(row, vector * kLanes));
  }
};

struct Float16 : RowMajor {
  using Stored = uint16_t;

  static KVGROVE_INLINE Stored narrow(float value) {
#if defined(KVGROVE_AVX2) || defined(KVGROVE_AVX512)
    return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
    const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
    const float size = std::fabs(value);
    if (!(size < 65520.0f)) return sign | (size == size ? 0x7c00 : 0x7e00);
    if (size < 0x1p-14f) return sign | uint32_t(std::nearbyint(size * 0x1p24f));
    const uint32_t bits = bit_cast<uint32_t>(size) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
  }

  static KVGROVE_INLINE Vec widen(const Stored* block, int row, int vector) {
    return widen(load<HalfBits>(block + index(row, vector * kLanes)));
  }

  static KVGROVE_INLINE Vec widen(HalfBits halves) {
#if defined(KVGROVE_AVX512)
    return (Vec)_mm512_cvtph_ps((__m256i)halves);
#elif defined(KVGROVE_AVX2)
    return (Vec)_mm256_cvtph_ps((__m128i)halves);
#else
    const Bits bits = __builtin_convertvector(halves, Bits);
    const Bits shifted = (bits & 0x7fff) << 13;
    const Bits finite = (Bits)((Vec)shifted * 0x1p112f);  // moves the exponent's bias
    return (Vec)((shifted >= 0x0f800000 ? shifted | 0x7f800000 : finite) | (bits >> 15) << 31);
#endif
  }
};

// e4m3. Its bits, moved into a float16, read as its value / kShrink, subnormal numbers included.
// The caller's scale makes up for that. NaN reads as 480, so leftovers are always finite.
struct Float8 : RowMajor {
  using Stored = uint8_t;
  static constexpr float kShrink = 256;

  static KVGROVE_INLINE Stored narrow(float value) {
    const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
    const float size = std::fabs(value);
    if (!(size < 448.0f)) return sign | (size == size ? 0x7e : 0x7f);
    if (size < 0x1p-6f) return sign | uint32_t(std::nearbyint(size * 0x1p9f));
    const uint32_t bits = bit_cast<uint32_t>(size) - (120u << 23);
    return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  }

  static KVGROVE_INLINE Vec widen(const Stored* block, int row, int vector) {
    const Stored* bytes = block + index(row, vector * kLanes);
#if defined(KVGROVE_AVX512)
    const HalfBits extended = (HalfBits)_mm256_cvtepi8_epi16(load<__m128i>(bytes));
#elif defined(KVGROVE_AVX2)
    const HalfBits extended = (HalfBits)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)bytes));
#else
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    const HalfBits extended = __builtin_convertvector(load<Bytes>(bytes), HalfBits);
#endif
    return Float16::widen(extended << 7 & 0xbfff);  // the sign came twice: clear the lower one
  }
};

// The two rows of a block are interleaved: a shift or a mask widens either, and it is the layout
// of AVX-512's bfloat16 dot product.
struct BFloat16Storage {
  using Stored = uint16_t;
  static KVGROVE_INLINE int index(int row, int column) {
    return row / 2 * kBlockValues + column * 2 + row % 2;
  }
  static KVGROVE_INLINE Stored narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
};

#if defined(KVGROVE_AVX512_BF16)
struct BFloat16 : BFloat16Storage {
  using Pair = uint32_t;
  static constexpr bool kHasDotProduct = true;
  static constexpr Pair kOnes = 0x3f803f80;
  static KVGROVE_INLINE void store_pairs(Pair* to, Vec first, Vec second) {
    store(to, _mm512_cvtne2ps_pbh((__m512)second, (__m512)first));
  }
  static KVGROVE_INLINE Vec dot(Vec sum, Pair pair, Bits block) {
    return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)block, (__m512bh)(pair + Bits{}));
  }
};
#else
struct BFloat16 : BFloat16Storage, FloatActivations {
  static KVGROVE_INLINE Vec widen(const Stored* block, int row, int vector) {
    const Bits both = load<Bits>(block + vector * kLanes * 2);
    // Read anew each time: with 16 registers, one kept for the mask would push out a sum.
    static const volatile Bits kUpperHalves = Bits{} + 0xffff0000;
    return (Vec)(row == 0 ? both << 16 : both & kUpperHalves);
  }
};
#endif

// For KV only. Each token has scales, and the products are of integers: see int8_kv.h.
struct Int8Kv {
  using Stored = uint8_t;
  static KVGROVE_INLINE Stored narrow(float value) { return bit_cast<uint32_t>(value + 0x1.8p23f); }
};

// Calls visit with the format that has this number in abi.h.
template <class Visit>
KVGROVE_INLINE void with_format(int format, Visit visit) {
  if (format == kFloat32Format) visit(Float32{});
  if (format == kFloat16Format) visit(Float16{});
  if (format == kBFloat16Format) visit(BFloat16{});
}

template <class Visit>
KVGROVE_INLINE void with_kv_format(int format, Visit visit) {
  if (format == kFloat8Format) visit(Float8{});
  if (format == kInt8PairFormat || format == kInt8QuadFormat) visit(Int8Kv{});
  with_format(format, visit);
}

}  // namespace kvgrove
