// Ways to add, in each lane, four unsigned weights times four signed activations. All are exact,
// and wrap around instead of saturating.
//
// The instructions are written out, so that one build holds two ways and VNNI needs no compiler
// flag. Each way gives:
//   kPlanes      how many products a quad takes
//   kOffset      how much of the 128 that a stored weight has gained is still in the products
//   weights      a plane of some quads of weights
//   activations  a plane of some quads of activations
//   add          sum + the product of two planes
#pragma once

#include "int8_rows.h"

#if defined(__AVX512BW__)
#define KVGROVE_VNNI "avx512vnni"
#define KVGROVE_VNNI_ENCODING ""
#elif defined(__AVX2__) && __GNUC__ >= 12  // older ones come with assemblers that lack AVX-VNNI
#define KVGROVE_VNNI "avxvnni"
#define KVGROVE_VNNI_ENCODING "%{vex%} "
#endif

namespace kvgrove::int8 {

typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t ShortBits __attribute__((vector_size(kLanes * 4)));

constexpr uint32_t kOffset = 128;  // added to each weight, since VNNI wants one side unsigned
constexpr uint32_t kEachByte = 0x01010101;

// Widens the even bytes and then the odd ones to 16 bits. AVX2's product of bytes would saturate.
struct PairDot {
  static constexpr int kPlanes = 2;
  static constexpr uint32_t kOffset = int8::kOffset;

  static KVGROVE_INLINE Bits weights(Bits quads, int plane) {
    return (Bits)(plane ? (ShortBits)quads >> 8 : (ShortBits)quads & 0xff);
  }
  static KVGROVE_INLINE Bits activations(Bits quads, int plane) {
    return (Bits)((Shorts)(plane ? quads : quads << 8) >> 8);
  }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
#if defined(__AVX2__)
    Bits pairs;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(weights), "v"(activations));
    return sum;
#else
    const Bits products = (Bits)((Shorts)weights * (Shorts)activations);  // at most 255 * 127
    return sum + (Bits)((Ints)(products << 16) >> 16) + (Bits)((Ints)products >> 16);
#endif
  }
};

#if defined(KVGROVE_VNNI) || defined(KVGROVE_AVX512)
struct QuadDot {
  static constexpr int kPlanes = 1;
  static constexpr uint32_t kOffset = int8::kOffset;

  static KVGROVE_INLINE Bits weights(Bits quads, int) { return quads; }
  static KVGROVE_INLINE Bits activations(Bits quads, int) { return quads; }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
#if defined(KVGROVE_VNNI)
    asm volatile(KVGROVE_VNNI_ENCODING "vpdpbusd %2, %1, %0"
                 : "+v"(sum)
                 : "v"(weights), "v"(activations));
    return sum;
#else  // the build is emulated
    for (int plane = 0; plane < PairDot::kPlanes; ++plane) {
      sum = PairDot::add(sum, PairDot::weights(weights, plane),
                         PairDot::activations(activations, plane));
    }
    return sum;
#endif
  }
};
#else
using QuadDot = PairDot;
#endif

#if defined(KVGROVE_NEON_DOT)
// ARM's dot product wants both sides signed.
struct SignedDot {
  static constexpr int kPlanes = 1;
  static constexpr uint32_t kOffset = 0;

  static KVGROVE_INLINE Bits weights(Bits quads, int) { return quads ^ int8::kOffset * kEachByte; }
  static KVGROVE_INLINE Bits activations(Bits quads, int) { return quads; }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(activations));
    return sum;
  }
};
#endif

inline bool has_vnni() {
#if defined(KVGROVE_VNNI)
  return __builtin_cpu_supports(KVGROVE_VNNI);
#else
  return QuadDot::kPlanes == 1;
#endif
}

// Calls visit with the way that the Python side numbers so, if that is an int8 format. A build
// whose every CPU has the faster way holds only that one.
template <class Visit>
KVGROVE_INLINE void with_dot(int format, Visit visit) {
  if (format != kInt8PairFormat && format != kInt8QuadFormat) return;
#if defined(KVGROVE_NEON_DOT)
  visit(SignedDot{});
#elif defined(KVGROVE_AVX512_BF16)
  visit(QuadDot{});
#else
  format == kInt8QuadFormat ? visit(QuadDot{}) : visit(PairDot{});
#endif
}

}  // namespace kvgrove::int8
