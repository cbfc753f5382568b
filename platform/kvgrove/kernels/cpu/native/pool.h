// The KV pool's layout, and the write into it, fused with the head norms and the rotation.
//
// The pool is [layer][KV head][tile], and a page is one or more tiles of 16 tokens. A tile is one
// panel of keys, with a column per token, then value_dim / 16 panels of values, with a row per
// token.
#pragma once

#include <type_traits>

#include "formats.h"
#include "norm.h"

namespace kvgrove {

constexpr int kTileTokens = kPanelColumns;
constexpr int kValuePanelValues = kTileTokens * kPanelColumns;

// Mirrored in library.py.
struct Pool {
  void* data;
  int64_t tiles;
  int32_t format, heads, kv_heads, head_dim;
  int32_t value_dim;  // head_dim, rounded up to whole strips
  int32_t page_tiles;
  const float *key_scales, *value_scales;  // [layer][KV head], for Float8

  int key_values() const { return head_dim * kTileTokens; }
  int value_values() const { return value_dim * kTileTokens; }

  template <class Stored>
  Stored* tile(int64_t layer, int kv_head, int64_t tile) const {
    const int64_t index = (layer * kv_heads + kv_head) * tiles + tile;
    return static_cast<Stored*>(data) + index * (key_values() + value_values());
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

template <class Format>
KVGROVE_INLINE int value_index(int token, int element) {
  return element / kPanelColumns * kValuePanelValues +
         Format::index(token, element % kPanelColumns);
}

// `out` may be `head`.
inline void rotate(const float* head, const float* cos, const float* sin, int half, float* out) {
#pragma omp simd
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    out[i] = first * cos[i] - second * sin[i];
    out[half + i] = second * cos[i] + first * sin[i];
  }
}

struct HeadNorm {
  const float *query_weight, *key_weight;  // null when the model has none
  float eps;
};

template <class Format>
void rotate_and_write(const Pool& pool, int layer, float* qkv, const float* cos, const float* sin,
                      HeadNorm norm, const int64_t* slots, int64_t tokens, float* queries) {
  const int dim = pool.head_dim, half = dim / 2;
  const int width = (pool.heads + 2 * pool.kv_heads) * dim;
#pragma omp parallel for if (tokens * width >= kParallelValues)
  for (int64_t token = 0; token < tokens; ++token) {
    const auto prepare = [&](float* head, const float* weight, float* out) {
      if (weight) rms_norm(head, weight, norm.eps, dim, head);
      rotate(head, cos + token * half, sin + token * half, half, out);
    };
    float* head = qkv + token * width;
    for (int h = 0; h < pool.heads; ++h, head += dim) {
      prepare(head, norm.query_weight, queries + (token * pool.heads + h) * dim);
    }
    const int offset = slots[token] % kTileTokens;
    for (int h = 0; h < pool.kv_heads; ++h, head += dim) {
      prepare(head, norm.key_weight, head);
      const float* value = head + pool.kv_heads * dim;
      auto* keys = pool.tile<typename Format::Stored>(layer, h, slots[token] / kTileTokens);
      auto* values = keys + pool.key_values();
      const float key_scale = pool.write_scale<Format>(pool.key_scales, layer, h);
      const float value_scale = pool.write_scale<Format>(pool.value_scales, layer, h);
      for (int i = 0; i < dim; ++i) {
        keys[Format::index(i, offset)] = Format::narrow(head[i] / key_scale);
        values[value_index<Format>(offset, i)] = Format::narrow(value[i] / value_scale);
      }
    }
  }
}

}  // namespace kvgrove
