// The counterpart of queries.h for int8 KV. Both products are of integers.
#pragma once

#include "int8_dots.h"
#include "int8_softmax.h"

namespace kvgrove::int8 {

// sum + the two products of signed 16-bit halves in each lane. A CPU that has a `Dot` of one plane
// does that in one instruction too.
template <class Dot>
KVGROVE_INLINE Bits add_halves(Bits sum, Bits left, Bits right) {
#if defined(KVGROVE_VNNI)
  if constexpr (Dot::kPlanes == 1) {
    asm volatile(KVGROVE_VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
#endif
#if defined(__AVX2__)
  return PairDot::add(sum, left, right);
#else
  const auto low = [](Bits halves) { return (Ints)(halves << 16) >> 16; };
  return sum + (Bits)(low(left) * low(right)) + (Bits)(((Ints)left >> 16) * ((Ints)right >> 16));
#endif
}

template <class Dot>
class Queries {
  static constexpr int kPanels = kPanelVectors == 1 ? kStripPanels : 1;
  static constexpr int kVectors = kPanels * kPanelVectors;

  // A line more in each row spreads the rows over the cache's sets.
  using Numbers = float[kSpanTokens + kPanelColumns];
  using Weights = uint32_t[kSpanTokens / 2 + kPanelColumns];  // in pairs

 public:
  // `sums` is [rows][value_dim].
  Queries(const Pool& pool, int rows, Softmax* softmax, float* sums)
      : pool_(pool),
        bands_(rows),
        quads_(pool.key_dim / 4),
        packed_(scratch<uint32_t, Queries>(bands_.count * band_words())),
        scales_(scratch<QueryScale, Queries>(rows)),
        softmax_(softmax),
        sums_(sums) {}

  // A band is [quad][plane][row].
  void pack(int row, const float* query, float scale) const {
    const int band = bands_.band_of(row);
    uint32_t* const to = packed_ + band * band_words() + row - bands_.start(band);
    const Rounded rounded = quantize(query, pool_.head_dim, [&](int block, int first, Bits quads) {
      for (int plane = 0; plane < Dot::kPlanes; ++plane) {
        const Bits words = Dot::activations(quads, plane);
        for (int i = 0; i < kLanes; ++i) {
          to[((block * kBlockQuads + first + i) * Dot::kPlanes + plane) * kMaxRows] = words[i];
        }
      }
    });
    scales_[row] = QueryScale(rounded, scale, Dot::kOffset);
  }

  // Fetches `next` meanwhile.
  void add(const KvSpan& span, const KvSpan& next) const {
    const SpanSoftmax span_softmax(pool_, span);
    const int band_steps = kSpanTiles * (1 + pool_.value_dim / kPanelColumns) / kPanels;
    SpanFetcher fetcher(next, pool_.tile_bytes, bands_.count * band_steps);
    alignas(64) Numbers numbers[kMaxRows];
    alignas(64) Weights weights[kMaxRows];
    for (int band = 0; band < bands_.count; ++band) {
      const int first = bands_.start(band), rows = bands_.size(band);
      const int tiles = span.tiles_seen(softmax_ + first, rows);
      if (tiles <= 0) continue;
      const uint32_t* const queries = packed_ + band * band_words();
      with_rows(rows, [&](auto size) { score<size>(queries, span, tiles, fetcher, numbers); });
      Update updates[kMaxRows];
      weigh(span_softmax, first, rows, tiles, numbers, weights, updates);
      float* const sums = sums_ + first * pool_.value_dim;
      with_rows(rows,
                [&](auto size) { add_values<size>(weights, updates, span, tiles, fetcher, sums); });
    }
  }

 private:
  int band_words() const { return quads_ * Dot::kPlanes * kMaxRows; }

  template <int kRows, class Visit>
  static KVGROVE_INLINE void each(Visit visit) {  // visit(row, vector)
    KVGROVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KVGROVE_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(row, v);
    }
  }

  template <int kRows>
  __attribute__((noinline)) void score(const uint32_t* queries, const KvSpan& span, int tiles,
                                       SpanFetcher& fetcher, Numbers* numbers) const {
    for (int tile = 0; tile < tiles; tile += kPanels) {
      fetcher.step();
      const uint8_t* const keys[] = {span.keys[tile], span.keys[tile + kPanels - 1]};
      Bits products[kRows][kVectors];
      each<kRows>([&](int row, int v) { products[row][v] = Bits{}; });
      const uint32_t* words = queries;
#pragma GCC unroll 1
      for (int64_t at = 0, end = quads_ * kQuadLineBytes; at != end; at += kQuadLineBytes) {
        KVGROVE_UNROLL
        for (int plane = 0; plane < Dot::kPlanes; ++plane, words += kMaxRows) {
          Bits right[kVectors];
          each<1>([&](int, int v) {
            const uint8_t* const from = keys[v / kPanelVectors] + v % kPanelVectors * sizeof(Bits);
            right[v] = Dot::weights(load<Bits>(from + at), plane);
          });
          each<kRows>([&](int row, int v) {
            products[row][v] = Dot::add(products[row][v], right[v], words[row] + Bits{});
          });
          asm volatile("" ::: "memory");  // or the quads stay in registers, and sums are spilled
        }
      }
      each<kRows>([&](int row, int v) {
        store(&numbers[row][tile * kTileTokens + v * kLanes], products[row][v]);
      });
    }
  }

  __attribute__((noinline)) void weigh(const SpanSoftmax& span, int first, int rows, int tiles,
                                       Numbers* numbers, Weights* weights, Update* updates) const {
    const int tokens = SpanSoftmax::whole_tokens(tiles);
    float peaks[kMaxRows];
    for (int row = 0; row < rows; ++row) {
      const int index = first + row;
      peaks[row] = span.find_exponents(softmax_[index], scales_[index], numbers[row], tokens);
    }
    for (int row = 0; row < rows; ++row) {
      const auto round = [&](int token, const Vec(&four)[4]) {
        KVGROVE_UNROLL
        for (int v = 0; v < 4; ++v) {
          const Bits nearest = (Bits)(four[v] + 0x1p23f);  // has the integer in its low bits
          const HalfBits halves = __builtin_convertvector(nearest, HalfBits);
          store(weights[row] + (token + v * kLanes) / 2, halves);
        }
      };
      updates[row] = span.weigh(softmax_[first + row], numbers[row], peaks[row], tokens, round);
    }
  }

  template <int kRows>
  __attribute__((noinline)) void add_values(const Weights* weights, const Update* updates,
                                            const KvSpan& span, int tiles, SpanFetcher& fetcher,
                                            float* sums) const {
    const int dim = pool_.value_dim;
    for (int column = 0; column < dim; column += kPanels * kPanelColumns) {
      Bits products[kRows][kVectors];
      each<kRows>([&](int row, int v) { products[row][v] = Bits{}; });
      const uint32_t* pairs = *weights;
      for (int tile = 0; tile < tiles; ++tile) {
        fetcher.step();
        const uint8_t* line = span.values[tile] + column * kTileTokens;
#pragma GCC unroll 1
        for (int quad = 0; quad < kTileQuads; ++quad, line += kQuadLineBytes) {
          KVGROVE_UNROLL
          for (int plane = 0; plane < 2; ++plane, ++pairs) {
            Bits right[kVectors];
            each<1>([&](int, int v) {
              const uint8_t* const panel = line + v / kPanelVectors * kValuePanelValues;
              const Bits quads = load<Bits>(panel + v % kPanelVectors * sizeof(Bits));
              right[v] = PairDot::activations(quads, plane);
            });
            each<kRows>([&](int row, int v) {
              const Bits left = pairs[row * std::extent_v<Weights>] + Bits{};
              products[row][v] = add_halves<Dot>(products[row][v], right[v], left);
            });
            asm volatile("" ::: "memory");
          }
        }
      }
      each<kRows>([&](int row, int v) {
        updates[row].apply(sums + row * dim + column + v * kLanes, (Ints)products[row][v]);
      });
    }
  }

  const Pool& pool_;
  const Bands bands_;
  const int quads_;
  uint32_t* const packed_;
  QueryScale* const scales_;
  Softmax* const softmax_;
  float* const sums_;
};

}  // namespace kvgrove::int8
