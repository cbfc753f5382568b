// Vectors of floats, as wide as the instruction set that this build is for.
//
// Everything is written with the compiler's vector extensions, so one source serves AVX2, AVX-512
// and the portable build (SSE2, NEON). The few intrinsics are in formats.h, packed.h and amx.h.
#pragma once

#include <cstdint>
#include <cstring>

#define KVGROVE_INLINE inline __attribute__((always_inline))
#define KVGROVE_UNROLL _Pragma("GCC unroll 32")

namespace kvgrove {

// kAccumulators is how many vector registers a matmul may fill with sums.
#if defined(KVGROVE_AVX512)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(KVGROVE_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 20;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfBits __attribute__((vector_size(kLanes * 2)));

template <class V = Vec>
KVGROVE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
KVGROVE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
KVGROVE_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

KVGROVE_INLINE Vec splat(float value) { return value - Vec{}; }
KVGROVE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// sum + a * b. Left to itself, the compiler reorders a matmul's sums until they spill.
KVGROVE_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// Combines all lanes, first as vectors of four.
template <class Combine>
KVGROVE_INLINE float reduce(Vec value, Combine combine) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quad = {value[0], value[1], value[2], value[3]};
  KVGROVE_UNROLL
  for (int i = 4; i < kLanes; i += 4) {
    quad = combine(quad, Quad{value[i], value[i + 1], value[i + 2], value[i + 3]});
  }
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}

KVGROVE_INLINE float lane_sum(Vec value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

KVGROVE_INLINE float lane_max(Vec value) {
  return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
}

// 2^x for x <= 126, to a relative error of 2e-7. Below 2^-80 it is exactly zero, which masks
// scores and keeps subnormal numbers, slow on many CPUs, out of the matmuls that follow.
// kRough, with an error of 1e-4, is for results that are rounded to bfloat16.
template <bool kRough = false>
KVGROVE_INLINE Vec exp2(Vec x) {
  constexpr float kRound = 12582912.0f + 127;  // leaves round(x) + 127 in the low mantissa bits
  const Vec rounded = x + kRound;
  const Vec f = x - (rounded - kRound);
  Vec power;  // a minimax fit of 2^f on [-1/2, 1/2]
  if constexpr (kRough) {
    power = f * 5.500893e-2f + 2.4221096e-1f;
    power = power * f + 6.9328293e-1f;
  } else {
    power = f * 1.3264727e-3f + 9.6715128e-3f;
    power = power * f + 5.5507337e-2f;
    power = power * f + 2.4022242e-1f;
    power = power * f + 6.9314698e-1f;
  }
  power = power * f + 1.0f;
  return x < -80.0f ? Vec{} : power * (Vec)((Bits)rounded << 23);
}

constexpr float kLog2E = 1.44269504f;

}  // namespace kvgrove
