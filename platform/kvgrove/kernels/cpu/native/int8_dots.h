// Two ways to add, in each lane, four unsigned weights times four signed activations. Both are
// exact, and wrap around instead of saturating.
//
// The instructions are written out, so that one build holds both and no compiler flag is needed.
// Each way gives:
//   kPlanes      how many products a quad takes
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

// Widens the even bytes and then the odd ones to 16 bits. AVX2's product of bytes would saturate.
struct PairDot {
  typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
  typedef uint16_t ShortBits __attribute__((vector_size(kLanes * 4)));
  static constexpr int kPlanes = 2;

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

#if defined(KVGROVE_VNNI)
struct QuadDot {
  static constexpr int kPlanes = 1;

  static KVGROVE_INLINE Bits weights(Bits quads, int) { return quads; }
  static KVGROVE_INLINE Bits activations(Bits quads, int) { return quads; }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
    asm volatile(KVGROVE_VNNI_ENCODING "vpdpbusd %2, %1, %0"
                 : "+v"(sum)
                 : "v"(weights), "v"(activations));
    return sum;
  }
};

inline bool has_vnni() { return __builtin_cpu_supports(KVGROVE_VNNI); }
#else
using QuadDot = PairDot;
inline bool has_vnni() { return false; }
#endif

// Calls visit with the way that the Python side numbers so, if that is an int8 format.
template <class Visit>
KVGROVE_INLINE void with_dot(int format, Visit visit) {
  if (format == kInt8PairFormat) visit(PairDot{});
  if (format == kInt8QuadFormat) visit(QuadDot{});
}

}  // namespace kvgrove::int8
