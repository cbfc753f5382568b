// The counterpart of int8_queries.h on the matrix unit, which multiplies only bytes. So a weight's
// high byte and its low one each have a product with the values.
#pragma once

#include "amx.h"
#include "int8_softmax.h"

namespace kvgrove::amx {

// Rows go in bands of 16, whose scores stay in the innermost cache.
class Int8Queries {
  static constexpr int kStepTiles = 4;  // the tiles whose values one matmul takes
  static constexpr int kSpanSteps = kSpanTiles / kStepTiles;
  static_assert(kStepTiles * kTileTokens == int8::kWeighedTokens);

  struct Band {
    int first_row, rows, steps;
    int8::Update updates[kLines];
    // A line more in each row spreads a register's rows over the cache's sets.
    alignas(64) float numbers[kLines][kSpanTokens + kLanes];
    Line weights[kSpanSteps][2][kLines];  // the low bytes, and then the high ones
  };

 public:
  // `sums` is [rows][value_dim].
  Int8Queries(const Pool& pool, int rows, Softmax* softmax, float* sums)
      : pool_(pool),
        rows_(rows),
        bands_((rows + kLines - 1) / kLines),
        blocks_(pool.key_dim / int8::kBlockInputs),
        panels_(pool.value_dim / kPanelColumns),
        packed_(scratch<Line, Int8Queries>(bands_ * blocks_ * kLines)),
        values_(scratch<Line, Band>(panels_ * kSpanSteps * kLines)),
        scales_(scratch<int8::QueryScale, Int8Queries>(rows)),
        softmax_(softmax),
        sums_(sums) {}

  void pack(int row, const float* query, float scale) const {
    Line* const to = packed_ + row / kLines * blocks_ * kLines + row % kLines;
    const auto emit = [&](int block, int, Bits quads) { store(to + block * kLines, quads); };
    const int8::Rounded rounded = int8::quantize(query, pool_.head_dim, emit);
    scales_[row] = int8::QueryScale(rounded, scale, int8::kKeyOffset);
  }

  // Fetches `next` meanwhile.
  void add(const int8::KvSpan& span, const int8::KvSpan& next) const {
    const int8::SpanSoftmax span_softmax(pool_, span);
    // The fetcher steps with each tile gathered, each matmul, and twice with each row.
    const int matmuls = kSpanTiles / 2 + panels_ / 2 * kSpanSteps;
    SpanFetcher fetcher(next, pool_.tile_bytes, kSpanTiles + bands_ * matmuls + 2 * rows_);
    gather_values(span, fetcher);
    Band band;
    for (band.first_row = 0; band.first_row < rows_; band.first_row += kLines) {
      band.rows = std::min(kLines, rows_ - band.first_row);
      const int tiles = span.tiles_seen(softmax_ + band.first_row, band.rows);
      if (tiles <= 0) continue;
      band.steps = (tiles + kStepTiles - 1) / kStepTiles;
      score(band, span, tiles, fetcher);
      weigh(band, span_softmax, fetcher);
      add_values(band, fetcher);
    }
  }

 private:
  // `weigh` leaves a step's tokens by quad and then by tile, so the values' lines go that way too.
  void gather_values(const int8::KvSpan& span, SpanFetcher& fetcher) const {
    for (int tile = 0; tile < span.tiles; ++tile) {
      fetcher.step();
      const uint8_t* from = span.values[tile];
      Line* to = values_ + tile / kStepTiles * kLines + tile % kStepTiles;
      for (int panel = 0; panel < panels_; ++panel, to += kSpanSteps * kLines) {
        KVGROVE_UNROLL
        for (int quad = 0; quad < int8::kTileQuads; ++quad, from += kLineBytes) {
          store(to + quad * kStepTiles, load(from));
        }
      }
    }
  }

  // Keys and values are streamed, or they would push the scores out of the innermost cache.
  void score(Band& band, const int8::KvSpan& span, int tiles, SpanFetcher& fetcher) const {
    const Line* const queries = packed_ + band.first_row * blocks_;
    const Matmul<false, true> matmul;
    fence(queries);
    for (int tile = 0; tile < tiles; tile += 2) {
      fetcher.step();
      matmul.clear();
      for (int line = 0; line < blocks_ * kLines; line += kLines) {
        if (tile == 0 || blocks_ > 1) _tile_loadd(4, (queries + line), kLineBytes);
        _tile_stream_loadd(6, (span.keys[tile] + line * kLineBytes), kLineBytes);
        _tile_dpbsud(0, 4, 6);
        _tile_stream_loadd(7, (span.keys[tile + 1] + line * kLineBytes), kLineBytes);
        _tile_dpbsud(1, 4, 7);
      }
      matmul.store_sums(band.numbers[0] + tile * kTileTokens, kSpanTokens + kLanes);
    }
  }

  void weigh(Band& band, const int8::SpanSoftmax& span, SpanFetcher& fetcher) const {
    const int tokens = band.steps * int8::kWeighedTokens;
    Softmax* const rows = softmax_ + band.first_row;
    float peaks[kLines];
    for (int row = 0; row < band.rows; ++row) {
      fetcher.step();
      const int8::QueryScale query = scales_[band.first_row + row];
      peaks[row] = span.find_exponents(rows[row], query, band.numbers[row], tokens);
    }
    for (int row = 0; row < band.rows; ++row) {
      fetcher.step();
      const auto round = [&](unsigned token, const Vec(&four)[4]) {
        const __m512i front = split_bytes(four[0], four[1]), back = split_bytes(four[2], four[3]);
        auto& planes = band.weights[token / int8::kWeighedTokens];
        store(&planes[0][row], _mm512_unpacklo_epi64(front, back));
        store(&planes[1][row], _mm512_unpackhi_epi64(front, back));
      };
      band.updates[row] = span.weigh(rows[row], band.numbers[row], peaks[row], tokens, round);
    }
  }

  // Rounds two tiles' weights. For each quad it gives both tiles' low bytes and then their high
  // ones, in the order of `place_in_quad`.
  static KVGROVE_INLINE __m512i split_bytes(Vec first, Vec second) {
    const __m512i order = _mm512_set4_epi32(0x0f0b0d09, 0x07030501, 0x0e0a0c08, 0x06020400);
    const __m512i halves =
        _mm512_packus_epi32(_mm512_cvtps_epi32((__m512)first), _mm512_cvtps_epi32((__m512)second));
    return _mm512_shuffle_epi8(halves, order);
  }

  // As a tall matmul whose upper rows are the low bytes, and whose lower rows the high ones.
  void add_values(const Band& band, SpanFetcher& fetcher) const {
    const Matmul<true, true> matmul;
    const int dim = pool_.value_dim;
    for (int column = 0; column < dim; column += kStripColumns) {
      const Line* values = values_ + column / kPanelColumns * kSpanSteps * kLines;
      fence(values), fence(band.weights);
      matmul.clear();
      for (int step = 0; step < band.steps; ++step, values += kLines) {
        fetcher.step();
        _tile_loadd(4, band.weights[step][0], kLineBytes);
        _tile_stream_loadd(6, values, kLineBytes);
        _tile_dpbusd(0, 4, 6);
        _tile_stream_loadd(7, (values + kSpanSteps * kLines), kLineBytes);
        _tile_dpbusd(1, 4, 7);
        _tile_loadd(5, band.weights[step][1], kLineBytes);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
      }
      alignas(64) int32_t products[2][kLines][kStripColumns];
      matmul.store_sums(products[0][0], kStripColumns);
      for (int row = 0; row < band.rows; ++row) {
        float* const sums = sums_ + (band.first_row + row) * dim + column;
        for (int i = 0; i < kStripColumns; i += kLanes) {
          const auto low = load<int8::Ints>(products[0][row] + i);
          const auto high = load<int8::Ints>(products[1][row] + i);
          band.updates[row].apply(sums + i, low + high * 256);
        }
      }
    }
  }

  const Pool& pool_;
  const int rows_, bands_, blocks_, panels_;
  Line* const packed_;  // [band][block][row]
  Line* const values_;  // [panel][step][quad][tile]
  int8::QueryScale* const scales_;
  Softmax* const softmax_;
  float* const sums_;
};

}  // namespace kvgrove::amx
