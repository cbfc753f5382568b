// How an int8 matrix is stored: as strips of 32 columns, of which the first may be in 4 bits.
#pragma once

#include "int4_grids.h"

namespace kvgrove::int8 {

struct Header {
  float scales[kColumns], bias[kColumns];
};

struct Strip {
  Header header;
  uint32_t quads[][kColumns];  // [blocks * kBlockQuads]
};

struct Int4Strip {
  Header header;
  Int4Block blocks[];
};

inline int64_t strip_bytes(int inputs, bool is_int4) {
  const int64_t block_bytes = is_int4 ? sizeof(Int4Block) : kBlockInputs * kColumns;
  return sizeof(Header) + blocks_of(inputs) * block_bytes;
}

inline int64_t strip_bytes(const Matrix& matrix, int index) {
  return strip_bytes(matrix.inputs, index < matrix.int4_strips);
}

inline int64_t bytes_before(const Matrix& matrix, int index) {
  const int int4_strips = std::min<int>(index, matrix.int4_strips);
  return int4_strips * strip_bytes(matrix.inputs, true) +
         (index - int4_strips) * strip_bytes(matrix.inputs, false);
}

inline int64_t matrix_bytes(const Matrix& matrix) {
  const int width = matrix.gated ? kColumns / 2 : kColumns;
  return bytes_before(matrix, (matrix.outputs + width - 1) / width);
}

inline void* strip_bytes_at(const Matrix& matrix, int index) {
  return static_cast<char*>(const_cast<void*>(matrix.panels)) + bytes_before(matrix, index);
}

inline Strip& scratch_strip(const Matrix& matrix) {
  return *reinterpret_cast<Strip*>(scratch<char, Strip>(strip_bytes(matrix.inputs, false)));
}

// The strip in 8 bits. If it is stored in 4, that is a copy in the calling thread's scratch memory.
__attribute__((noinline)) inline const Strip& widened_strip(const Matrix& matrix, int index) {
  const void* const bytes = strip_bytes_at(matrix, index);
  if (index >= matrix.int4_strips) return *static_cast<const Strip*>(bytes);
  const Int4Strip& stored = *static_cast<const Int4Strip*>(bytes);
  Strip& strip = scratch_strip(matrix);
  strip.header = stored.header;
  for (int b = 0, blocks = blocks_of(matrix.inputs); b < blocks; ++b) {
    widen(stored.blocks[b], strip.quads + b * kBlockQuads);
  }
  return strip;
}

// Stores the columns first..first + count - 1, which are whole strips. `rows` has the weights of
// each of these, and `bias` an entry for each of all the columns.
inline void fill(const Matrix& matrix, const float* rows, const float* bias, int first, int count) {
#pragma omp parallel for if (int64_t(count) * matrix.inputs >= kParallelValues)
  for (int index = first / kColumns; index < (first + count) / kColumns; ++index) {
    void* const bytes = strip_bytes_at(matrix, index);
    const bool is_int4 = index < matrix.int4_strips;
    Strip& strip = is_int4 ? scratch_strip(matrix) : *static_cast<Strip*>(bytes);
    for (int column = 0; column < kColumns; ++column) {
      const auto emit = [&](int block, int quad, Bits quads) {
        quads ^= kOffset * kEachByte;
        auto* to = strip.quads + block * kBlockQuads + quad;
        for (int i = 0; i < kLanes; ++i) to[i][column] = quads[i];
      };
      const int64_t row = index * kColumns + column;
      const Rounded rounded = quantize(rows + (row - first) * matrix.inputs, matrix.inputs, emit);
      strip.header.scales[column] = rounded.scale / kBlockInputs;
      strip.header.bias[column] = bias ? bias[row] : 0.0f;
    }
    if (!is_int4) continue;
    Int4Strip& stored = *static_cast<Int4Strip*>(bytes);
    stored.header = strip.header;
    for (int b = 0; b < blocks_of(matrix.inputs); ++b) {
      narrow(strip.quads + b * kBlockQuads, stored.blocks[b]);
    }
  }
}

// Gives back a row of a matrix that is not gated. The rotation is its own inverse.
inline void read_row(const Matrix& matrix, int row, float* out) {
  const Strip& strip = widened_strip(matrix, row / kColumns);
  const int column = row % kColumns;
  for (int first = 0; first < matrix.inputs; first += kBlockInputs) {
    Vec block[kBlockVectors];
    for (int i = 0; i < kBlockInputs; ++i) {
      const uint32_t quad = strip.quads[first / 4 + i % kBlockQuads][column];
      block[i / kLanes][i % kLanes] = float(quad >> i / kBlockQuads * 8 & 0xff) - kOffset;
    }
    rotate(block);
    for (Vec& values : block) values *= strip.header.scales[column];
    std::memcpy(out + first, block, std::min(kBlockInputs, matrix.inputs - first) * sizeof(float));
  }
}

}  // namespace kvgrove::int8
