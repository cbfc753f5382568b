// The KV pool's layout, and the write into it, fused with the head norms and the rotation.
//
// A page is [layer][KV head][tile], with one or more tiles of 16 tokens. A tile is one panel of
// keys, with a column per token, then value_dim / 16 panels of values, with a row per token.
#pragma once

#include <algorithm>
#include <type_traits>

#include "formats.h"
#include "norm.h"

namespace kvgrove {

constexpr int kTileTokens = kPanelColumns;
constexpr int kValuePanelValues = kTileTokens * kPanelColumns;

struct Pool : PoolLayout {
  int query_width() const { return heads * head_dim; }
  int qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
  int key_values() const { return key_dim * kTileTokens; }
  int value_values() const { return value_dim * kTileTokens; }

  template <class Stored>
  Stored* tile(int layer, int kv_head, int64_t page, int nth) const {
    const int index = (layer * kv_heads + kv_head) * page_tiles + nth;
    char* const first = static_cast<char*>(data) + page * page_stride;
    return reinterpret_cast<Stored*>(first + int64_t(index) * tile_bytes);
  }

  const float* smoothing(int layer, int kv_head) const {
    return key_smoothing + (layer * kv_heads + kv_head) * head_dim;
  }

  // What a number is divided by before Format::narrow.
  template <class Format>
  float write_scale(const float* scales, int layer, int kv_head) const {
    return std::is_same_v<Format, Float8> ? scales[layer * kv_heads + kv_head] : 1.0f;
  }

  // What it is multiplied by after Format::widen.
  template <class Format>
  float read_scale(const float* scales, int layer, int kv_head) const {
    if constexpr (!std::is_same_v<Format, Float8>) return 1.0f;
    return write_scale<Format>(scales, layer, kv_head) * Float8::kShrink;
  }
};

// Norms a head if there is a weight, and rotates it. `out` may be `head`.
inline void rotate(float* head, int dim, const float* weight, float eps, const Rotary& rotary,
                   int64_t token, float* out) {
  if (weight) rms_norm(head, weight, eps, dim, head);
  const int half = rotary.pairs;
  const float *const cos = rotary.cos + token * half, *const sin = rotary.sin + token * half;
  if (out != head) std::copy(head + 2 * half, head + dim, out + 2 * half);
#pragma omp simd
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    out[i] = first * cos[i] - second * sin[i];
    out[half + i] = second * cos[i] + first * sin[i];
  }
}

// Calls put(first, i, head[first + i] / scale as it is stored), where `first` is a multiple of 16.
// Narrowing stands apart from the scattered writes so that it vectorises.
template <class Format, class Put>
KVGROVE_INLINE void narrow_head(const float* head, int dim, float scale, Put put) {
  int first = 0;
  for (; first + kPanelColumns <= dim; first += kPanelColumns) {
    typename Format::Stored narrowed[kPanelColumns];
#pragma omp simd
    for (int i = 0; i < kPanelColumns; ++i) narrowed[i] = Format::narrow(head[first + i] / scale);
    KVGROVE_UNROLL
    for (int i = 0; i < kPanelColumns; ++i) put(first, i, narrowed[i]);
  }
  for (int i = 0; first + i < dim; ++i) put(first, i, Format::narrow(head[first + i] / scale));
}

inline void rotate_queries(const Pool& pool, float* heads, const Rotary& rotary, int64_t token,
                           const HeadNorm& norm, float* out) {
  const int dim = pool.head_dim;
  for (int h = 0; h < pool.heads; ++h) {
    rotate(heads + h * dim, dim, norm.query_weight, norm.eps, rotary, token, out + h * dim);
  }
  if (rotary.query_scales) scale_row(out, rotary.query_scales[token], pool.query_width());
}

// One head's key and value, as the token `offset` of a tile. It may change the key.
template <class Format>
void write_head(Format, const Pool& pool, int layer, int kv_head, float* key, const float* value,
                typename Format::Stored* tile, int offset) {
  using Stored = typename Format::Stored;
  const int dim = pool.head_dim;
  Stored* const values = tile + pool.key_values();
  narrow_head<Format>(key, dim, pool.write_scale<Format>(pool.key_scales, layer, kv_head),
                      [&](int first, int i, Stored narrowed) {
                        (tile + first * kTileTokens)[Format::index(i, offset)] = narrowed;
                      });
  narrow_head<Format>(value, dim, pool.write_scale<Format>(pool.value_scales, layer, kv_head),
                      [&](int first, int i, Stored narrowed) {
                        (values + first * kTileTokens)[Format::index(offset, i)] = narrowed;
                      });
}

// One token's keys and values, beginning with the KV head `first_head`.
template <class Format>
void rotate_and_write(const Pool& pool, int layer, float* kv, const Rotary& rotary, int64_t token,
                      const HeadNorm& norm, int64_t slot, int first_head) {
  using Stored = typename Format::Stored;
  const int dim = pool.head_dim, offset = slot % kTileTokens;
  const int64_t page = slot / kTileTokens / pool.page_tiles;
  const int tile = slot / kTileTokens % pool.page_tiles;
  for (int nth = 0; nth < pool.kv_heads; ++nth) {
    const int h = (first_head + nth) % pool.kv_heads;
    float *const head = kv + h * dim, *const value_head = head + pool.kv_heads * dim;
    rotate(head, dim, norm.key_weight, norm.eps, rotary, token, head);
    if (norm.norms_values) scale_row(value_head, inverse_rms(value_head, norm.eps, dim), dim);
    write_head(Format{}, pool, layer, h, head, value_head, pool.tile<Stored>(layer, h, page, tile),
               offset);
  }
}

}  // namespace kvgrove
