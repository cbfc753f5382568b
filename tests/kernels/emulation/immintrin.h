// The intrinsics that the AVX-512 and AMX builds use, in plain C++. With this header in front of
// the compiler's own, the 16-lane kernels run on any CPU.
#pragma once

#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef int8_t __m128i __attribute__((vector_size(16)));
#define _MM_FROUND_TO_NEAREST_INT 0

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint16_t _cvtss_sh(float value, int) { return same_bits<uint16_t>(_Float16(value)); }

inline __m256i _mm256_cvtepi8_epi16(__m128i bytes) {
  return __builtin_convertvector(bytes, __m256i);
}

inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
  return __builtin_convertvector(bytes, __m512i) & 255;
}

inline __m512 _mm512_permutexvar_ps(__m512i indices, __m512 table) {
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = table[indices[i] & 15];
  return out;
}

inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i table) {
  const __m512bh places = (__m512bh)indices, halves = (__m512bh)table;
  __m512bh out;
  for (int i = 0; i < 32; ++i) out[i] = halves[places[i] & 31];
  return (__m512i)out;
}

inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = same_bits<_Float16>(halves[i]);
  return out;
}

// The second argument fills the lower half.
inline __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  __m512bh out;
  for (int i = 0; i < 32; ++i) {
    const float value = i < 16 ? lower[i] : upper[i - 16];
    const uint32_t bits = same_bits<uint32_t>(value);
    out[i] = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return out;
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto wide = [](uint32_t half) { return same_bits<float>(half << 16); };
  for (int i = 0; i < 16; ++i) {
    sum[i] += wide(a[2 * i + 1]) * wide(b[2 * i + 1]);
    sum[i] += wide(a[2 * i]) * wide(b[2 * i]);
  }
  return sum;
}

inline __m512i _mm512_cvtps_epi32(__m512 values) {
  __m512i out;
  for (int i = 0; i < 16; ++i) out[i] = __builtin_lrintf(values[i]);
  return out;
}

inline __m512i _mm512_set4_epi32(uint32_t d, uint32_t c, uint32_t b, uint32_t a) {
  return __m512i{a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};
}

// This and the next three work within each 16 bytes.
inline __m512i _mm512_packus_epi32(__m512i first, __m512i second) {
  __m512bh out;
  for (int i = 0; i < 32; ++i) {
    const int32_t value = (i % 8 < 4 ? first : second)[i / 8 * 4 + i % 4];
    out[i] = value < 0 ? 0 : value > 0xffff ? 0xffff : value;
  }
  return (__m512i)out;
}

inline __m512i _mm512_shuffle_epi8(__m512i words, __m512i order) {
  typedef uint8_t Bytes __attribute__((vector_size(64)));
  const Bytes bytes = (Bytes)words, places = (Bytes)order;
  Bytes out;
  for (int i = 0; i < 64; ++i) out[i] = places[i] & 0x80 ? 0 : bytes[i / 16 * 16 + places[i] % 16];
  return (__m512i)out;
}

inline __m512i _mm512_unpacklo_epi64(__m512i first, __m512i second) {
  for (int i = 0; i < 16; ++i) first[i] = i % 4 < 2 ? first[i] : second[i - 2];
  return first;
}

inline __m512i _mm512_unpackhi_epi64(__m512i first, __m512i second) {
  for (int i = 0; i < 16; ++i) second[i] = i % 4 < 2 ? first[i + 2] : second[i];
  return second;
}

// AMX. What lies outside a register's shape is zero.
inline thread_local uint8_t tile_registers[8][16][64];
inline thread_local struct {
  uint8_t head[16];
  uint16_t line_bytes[16];
  uint8_t lines[16];
} tile_shapes;

inline void _tile_loadconfig(const void* shapes) {
  std::memcpy(&tile_shapes, shapes, sizeof tile_shapes);
  std::memset(tile_registers, 0, sizeof tile_registers);
}

inline void _tile_release() { tile_shapes = {}; }
inline void _tile_zero(int tile) { std::memset(tile_registers[tile], 0, sizeof *tile_registers); }

inline void _tile_loadd(int tile, const void* from, int64_t stride) {
  for (int i = 0; i < tile_shapes.lines[tile]; ++i) {
    std::memcpy(tile_registers[tile][i], (char*)from + i * stride, tile_shapes.line_bytes[tile]);
  }
}

inline void _tile_stored(int tile, void* to, int64_t stride) {
  for (int i = 0; i < tile_shapes.lines[tile]; ++i) {
    std::memcpy((char*)to + i * stride, tile_registers[tile][i], tile_shapes.line_bytes[tile]);
  }
}

// Calls add(a line of sums, four bytes of its line of `left`, the line of `right` that they meet).
template <class Lanes, class Add>
void multiply_tiles(int sums, int left, int right, Add add) {
  typedef uint32_t Words __attribute__((vector_size(64)));
  const int rows = tile_shapes.lines[sums], terms = tile_shapes.lines[right];
  if (!rows || rows != tile_shapes.lines[left] || 4 * terms != tile_shapes.line_bytes[left]) {
    __builtin_trap();  // as the CPU would
  }
  for (int i = 0; i < rows; ++i) {
    Lanes line;
    Words words, other;
    std::memcpy(&line, tile_registers[sums][i], 64);
    std::memcpy(&words, tile_registers[left][i], 64);
    for (int k = 0; k < terms; ++k) {
      std::memcpy(&other, tile_registers[right][k], 64);
      add(line, words[k], other);
    }
    std::memcpy(tile_registers[sums][i], &line, 64);
  }
}

inline void _tile_dpbf16ps(int sums, int left, int right) {
  multiply_tiles<__m512>(sums, left, right, [](__m512& sum, uint32_t pair, auto pairs) {
    sum += same_bits<float>(pair << 16) * (__m512)(pairs << 16);
    sum += same_bits<float>(pair & 0xffff0000) * (__m512)(pairs & 0xffff0000);
  });
}

inline void _tile_dpbsud(int sums, int left, int right) {
  typedef uint32_t Words __attribute__((vector_size(64)));
  multiply_tiles<Words>(sums, left, right, [](Words& sum, uint32_t quad, Words quads) {
    for (int bit = 0; bit < 32; bit += 8) {
      sum += uint32_t(int8_t(quad >> bit)) * (quads >> bit & 0xff);
    }
  });
}

inline void _tile_dpbusd(int sums, int left, int right) {
  typedef uint32_t Words __attribute__((vector_size(64)));
  typedef int32_t Ints __attribute__((vector_size(64)));
  multiply_tiles<Words>(sums, left, right, [](Words& sum, uint32_t quad, Words quads) {
    for (int bit = 0; bit < 32; bit += 8) {
      sum += (quad >> bit & 0xff) * (Words)((Ints)(quads << (24 - bit)) >> 24);
    }
  });
}

// As in GCC 11.2, which casts these arguments without bracketing them.
#define _tile_loadd(t, base, stride) _tile_loadd(t, (const void*) base, (long) stride)
#define _tile_stored(t, base, stride) _tile_stored(t, (void*) base, (long) stride)
#define _tile_stream_loadd _tile_loadd
