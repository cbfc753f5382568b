// Loops that do nothing but read memory, or nothing but multiply. Compiled with -march=native.
// Each runs on every OpenMP thread, and returns how many bytes or products that made in all.

#include <omp.h>

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));

template <class Step>
static double repeat(int64_t rounds, int products, Step step) {
  constexpr int kSums = 12;  // enough in flight to hide any instruction's latency
#pragma omp parallel
  {
    Vec sums[kSums] = {};
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vec& sum : sums) step(sum, Vec{} + 1.1f);
    }
  }
  return double(rounds) * kSums * products * omp_get_max_threads();
}

#if defined(__AMX_TILE__)
template <class Step>
static double repeat_on_tiles(int64_t rounds, int products, Step step) {
#pragma omp parallel
  {
    alignas(64) uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = 64, shapes[48 + tile] = 16;
    // The unit draws more power, and may run slower, on varied values than on zeros.
    alignas(64) uint32_t values[256];
    for (uint32_t i = 0; i < 256; ++i) values[i] = (i * 2654435761u & 0x81ff81ff) | 0x3c003c00;
    asm volatile("" ::"r"(shapes), "r"(values) : "memory");
    _tile_loadconfig(shapes);
    _tile_loadd(4, values, 64);
    _tile_loadd(5, values, 64);
    for (int64_t round = 0; round < rounds / 8; ++round) step();
    _tile_release();
  }
  return double(rounds / 8) * 4 * products * omp_get_max_threads();
}
#define ON_FOUR_TILES(product) \
  [] { product(0, 4, 5); product(1, 4, 5); product(2, 4, 5); product(3, 4, 5); }
#endif

extern "C" {

// `streams` runs of each thread's part are read side by side.
double read_bytes(const char* memory, int64_t bytes, int streams) {
  const int64_t run = bytes / omp_get_max_threads() / streams / 64 * 64;
#pragma omp parallel
  {
    const char* const part = memory + omp_get_thread_num() * streams * run;
    for (int64_t at = 0; at < run; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* const line = part + stream * run + at;
        __builtin_prefetch(line + 4096, 0, 2);
        (void)*reinterpret_cast<const volatile int64_t*>(line);
      }
    }
  }
  return double(run) * streams * omp_get_max_threads();
}

double multiply_float32(int64_t rounds) {
  return repeat(rounds, kBytes / 4, [](Vec& sum, Vec x) {
#if defined(__FMA__)
    asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(x));
#elif defined(__aarch64__)
    asm volatile("fmla %0.4s, %1.4s, %1.4s" : "+w"(sum) : "w"(x));
#else
    asm volatile("mulps %1, %1; addps %1, %0" : "+x"(sum), "+x"(x));
#endif
  });
}

// The rest use the fastest instructions that the CPU has for their type.
double multiply_bfloat16(int64_t rounds) {
#if defined(__AMX_BF16__)
  return repeat_on_tiles(rounds, 16 * 16 * 32, ON_FOUR_TILES(_tile_dpbf16ps));
#elif defined(__AVX512BF16__)
  return repeat(rounds, kBytes / 2, [](Vec& sum, Vec x) {
    asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x));
  });
#else
  return multiply_float32(rounds);
#endif
}

double multiply_int8(int64_t rounds) {
#if defined(__AMX_INT8__)
  return repeat_on_tiles(rounds, 16 * 16 * 64, ON_FOUR_TILES(_tile_dpbsud));
#elif defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
  return repeat(rounds, kBytes, [](Vec& sum, Vec x) {
#if defined(__AVX512VNNI__)
    asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));
#elif defined(__AVXVNNI__)
    asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x));
#elif defined(__AVX2__)
    Vec pairs;  // summed in 16 bits, as only 4-bit weights allow
    asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x));
#else
    asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x));
#endif
  });
#else
  return multiply_float32(rounds);
#endif
}

}  // extern "C"
