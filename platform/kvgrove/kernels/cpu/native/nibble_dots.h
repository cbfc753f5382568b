// The inner loop of all 4-bit weights: their codes times 8-bit activations, as integers.
//
// Codes are so small that AVX2's product of bytes cannot saturate, and that 32 inputs add up in
// 16 bits. That takes half the instructions of int8's PairDot.
#pragma once

#include "int4_grids.h"
#include "matmul.h"

namespace kvgrove::int8 {

// A pass multiplies a band of at most kNibbleRows rows by kNibbleVectors vectors of columns.
constexpr int kNibbleVectors = kLanes == 4 && kAccumulators >= 16 ? 4 : 2;
constexpr int kNibbleRows = std::min(6, kAccumulators / kNibbleVectors);
constexpr int kNibblePasses = kColumns / kLanes / kNibbleVectors;

// In each lane, the sum of the products of its two signed halves.
KVGROVE_INLINE Bits multiply_halves(Bits a, Bits b) {
#if defined(__AVX2__)
  Bits sum;
  asm("vpmaddwd %2, %1, %0" : "=v"(sum) : "v"(a), "vm"(b));
  return sum;
#else
  return (Bits)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
                ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// Partial sums of weights below 128 times activations. Each way gives:
//   start   the partial sum that begins at first + second, for a quad's first and last two bytes
//   first   the products of a quad, as a partial sum
//   add     partial sum + the products of a quad
//   times   a partial sum as 32 bits, times a small factor
template <class Dot>
struct NibbleDot {
  static uint32_t start(int first, int second) { return first + second; }
  static KVGROVE_INLINE Bits first(Bits weights, Bits activations) {
    return add(Bits{}, weights, activations);
  }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
    return Dot::add(sum, weights, activations);
  }
  static KVGROVE_INLINE Bits times(Bits sum, Bits factor) { return sum * factor; }
};

// Each half of a lane has its own sum, which must end within 16 signed bits.
template <>
struct NibbleDot<PairDot> {
  static uint32_t start(int first, int second) { return uint16_t(first) | uint32_t(second) << 16; }
  static KVGROVE_INLINE Bits first(Bits weights, Bits activations) {
#if defined(__AVX2__)
    Bits pairs;
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights), "v"(activations));
    return pairs;
#else
    return add(Bits{}, weights, activations);
#endif
  }
  static KVGROVE_INLINE Bits add(Bits sum, Bits weights, Bits activations) {
#if defined(__AVX2__)
    Bits pairs;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(weights), "v"(activations));
    return sum;
#else
    const ShortBits left = (ShortBits)weights, right = (ShortBits)activations;
    return (Bits)((ShortBits)sum + (left & 0xff) * (ShortBits)((Shorts)(right << 8) >> 8) +
                  (left >> 8) * (ShortBits)((Shorts)right >> 8));
#endif
  }
  static KVGROVE_INLINE Bits times(Bits sum, Bits factor) {
    return multiply_halves(sum, in_both_halves(factor));
  }
};

// Adds one quad of inputs, or with `is_first` begins the sums with it. weights(v) gives a vector of
// columns, and activations(row) a quad.
template <class Dot, int kRows, class Weights, class Activations>
KVGROVE_INLINE void add_nibbles(Bits (&sums)[kRows][kNibbleVectors], Weights weights,
                                Activations activations, bool is_first = false) {
  Bits right[kNibbleVectors];
  KVGROVE_UNROLL
  for (int v = 0; v < kNibbleVectors; ++v) right[v] = weights(v);
  KVGROVE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Bits left = Bits{} + activations(row);
    KVGROVE_UNROLL
    for (int v = 0; v < kNibbleVectors; ++v) {
      sums[row][v] = is_first ? NibbleDot<Dot>::first(right[v], left)
                              : NibbleDot<Dot>::add(sums[row][v], right[v], left);
    }
  }
  // Without this the compiler keeps the words in registers for their other halves, and spills.
  if constexpr (kLanes == 8 && kRows > 4) asm volatile("" ::: "memory");
}

// The low or the high halves of the bytes.
KVGROVE_INLINE Bits nibbles_of(const void* words, int half) {
  const Bits shifted = load<Bits>(words) >> 4 * half;
#if defined(KVGROVE_AVX2)
  // Read anew each time: with 16 registers, one kept for the mask would push out a sum.
  static const Bits kMask = Bits{} + kLowNibbles;
  Bits masked;
  asm("vpand %2, %1, %0" : "=x"(masked) : "x"(shifted), "m"(kMask));
  return masked;
#else
  return shifted & kLowNibbles;
#endif
}

// Fetches the next strip, a little with each step of each pass of each band. It reads both halves
// side by side, since one core gets more of the memory's bandwidth from two streams than from one.
template <int kStepBytes>
class NibbleFetcher {
  static constexpr int kLines = (kStepBytes / kNibblePasses + kLineBytes - 1) / kLineBytes;
  static constexpr int kLinePairs = (kLines + 1) / 2;

 public:
  NibbleFetcher(const void* from, int64_t bytes, int steps, int bands)
      : next_(static_cast<const char*>(from)),
        half_bytes_(bytes / 2),
        line_step_(1 + (half_bytes_ - 1) / (int64_t(steps) * bands * kNibblePasses * kLinePairs)) {}

  KVGROVE_INLINE void step() {
    KVGROVE_UNROLL
    for (int i = 0; i < kLinePairs; ++i, next_ += line_step_) {
      __builtin_prefetch(next_, 0, 2);
      __builtin_prefetch(next_ + half_bytes_, 0, 2);
    }
  }

 private:
  const char* next_;
  int64_t half_bytes_;
  int64_t line_step_;
};

}  // namespace kvgrove::int8
