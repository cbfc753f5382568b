// int8 KV: its tiles, and the write into them. kernels/int8_kv.py defines the numbers.
//
// A tile is a line of 16 quads, one for each token, for every four elements of the keys. Each byte
// has gained 128, as int8 weights have. Then come the values' panels. A panel is four lines, each
// with a quad of four tokens for each of 16 columns, in signed bytes. Last come the 16 keys'
// scales, and the logarithms of the 16 values' scales.
#pragma once

#include "int8_rows.h"
#include "pool.h"

namespace kvgrove::int8 {

constexpr uint32_t kKeyOffset = 128;
constexpr int kQuadLineBytes = 4 * kPanelColumns;
constexpr int kTileQuads = kTileTokens / 4;

// A quad has its tokens in the order 0, 2, 1, 3: its even bytes and its odd ones are each a pair.
constexpr int place_in_quad(int token) { return token % 2 * 2 + token / 2 % 2; }

inline int scales_start(const Pool& pool) { return pool.key_values() + pool.value_values(); }

inline void write_key(const Pool& pool, float* key, const float* smoothing, uint8_t* tile,
                      int token) {
  for (int i = 0; i < pool.head_dim; ++i) key[i] /= smoothing[i];
  const Rounded rounded = quantize(key, pool.head_dim, [&](int block, int first, Bits quads) {
    uint8_t* const to = tile + (block * kBlockQuads + first) * kQuadLineBytes + 4 * token;
    quads ^= kKeyOffset * 0x01010101;
    KVGROVE_UNROLL
    for (int i = 0; i < kLanes; ++i) store<uint32_t>(to + i * kQuadLineBytes, quads[i]);
  });
  store(tile + scales_start(pool) + token * sizeof(float), rounded.scale);
}

inline void write_value(const Pool& pool, const float* value, uint8_t* tile, int token) {
  // Sizes are compared as integers, so that a NaN wins.
  int32_t peak = bit_cast<int32_t>(0x1p-20f);
  for (int i = 0; i < pool.head_dim; ++i) {
    peak = std::max(peak, bit_cast<int32_t>(value[i]) & 0x7fffffff);
  }
  const float scale = bit_cast<float>(peak) / 127.0f;
  uint8_t* const to = tile + pool.key_values() + token / 4 * kQuadLineBytes + place_in_quad(token);
  narrow_head<Int8Kv>(value, pool.head_dim, scale, [&](int first, int i, uint8_t rounded) {
    to[first * kTileTokens + 4 * i] = rounded;
  });
  store(tile + scales_start(pool) + (kTileTokens + token) * sizeof(float), std::log2(scale));
}

}  // namespace kvgrove::int8

namespace kvgrove {

inline void write_head(Int8Kv, const Pool& pool, int layer, int kv_head, float* key,
                       const float* value, uint8_t* tile, int offset) {
  int8::write_key(pool, key, pool.smoothing(layer, kv_head), tile, offset);
  int8::write_value(pool, value, tile, offset);
}

}  // namespace kvgrove
