// Intel's matrix unit. Each of its eight registers holds 16 lines of 64 bytes.
//
// Sixteen blocks of a bfloat16 panel are one right operand as they stand, and so are 16 quads of
// half an int8 strip. Weights and KV are therefore stored as in every other build.
#pragma once

#include "matmul.h"

namespace kvgrove::amx {

constexpr int kLines = 16, kBandRows = 2 * kLines;
constexpr int kStepValues = 32;  // the bfloat16 terms that one matmul adds to each sum

constexpr int bands_of(int rows) { return (rows + kBandRows - 1) / kBandRows; }

// Activations are stored as [band][step][row] lines. This is where a row's first line is.
constexpr int64_t first_line(int row, int steps) {
  return int64_t(row / kBandRows) * steps * kBandRows + row % kBandRows;
}

#if defined(KVGROVE_AMX)
struct alignas(64) Line {
  char bytes[kLineBytes];
};

// GCC's intrinsics do not tell the compiler what memory they read.
KVGROVE_INLINE void fence(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// How much of each register is used. A step adds the terms of `step_lines` lines of a panel.
struct alignas(64) Shapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t line_bytes[16] = {};
  uint8_t lines[16] = {};

  explicit Shapes(int rows = kBandRows, int step_lines = kLines) {
    lines[0] = lines[1] = lines[4] = std::min(rows, kLines);
    lines[2] = lines[3] = lines[5] = std::max(rows - kLines, 1);
    lines[6] = lines[7] = step_lines;
    std::fill_n(line_bytes, 8, kLineBytes);
    line_bytes[4] = line_bytes[5] = step_lines * sizeof(uint32_t);
  }

  // Clears the registers.
  KVGROVE_INLINE void apply() const {
    fence(this);
    _tile_loadconfig(this);
  }
};

// Every thread needs one while it multiplies. torch may use the unit in other shapes between calls.
struct Session {
  Session() { Shapes().apply(); }
  ~Session() { _tile_release(); }
};

// Macros, because GCC wants the registers' numbers as literals.
#define KVGROVE_MULTIPLY(sums, rows, panel) \
  if constexpr (kIsInt8) {                  \
    _tile_dpbsud(sums, rows, panel);        \
  } else {                                  \
    _tile_dpbf16ps(sums, rows, panel);      \
  }

#define KVGROVE_LOAD_ROWS(tile, rows)           \
  if constexpr (kStreamsRows) {                 \
    _tile_stream_loadd(tile, rows, row_stride); \
  } else {                                      \
    _tile_loadd(tile, rows, row_stride);        \
  }

// A band of rows times two panels. Registers 0 to 3 are the sums, 4 and 5 the rows, and 6 and 7 the
// panels. Without kIsTall, only the first 16 rows are multiplied.
//
// A row's sums depend on no other row, so the lines past the last row may hold anything.
template <bool kIsTall, bool kIsInt8 = false>
struct Matmul {
  static KVGROVE_INLINE void clear() {
    _tile_zero(0);
    _tile_zero(1);
    if constexpr (kIsTall) {
      _tile_zero(2);
      _tile_zero(3);
    }
  }

  // Keep the brackets: GCC 11.2's macros would cast `sums` to void* first, and add bytes.
  template <class Sum>
  static KVGROVE_INLINE void load_sums(const Sum* sums, int64_t width) {
    fence(sums);
    _tile_loadd(0, sums, width * 4);
    _tile_loadd(1, (sums + kPanelColumns), width * 4);
    if constexpr (kIsTall) {
      _tile_loadd(2, (sums + kLines * width), width * 4);
      _tile_loadd(3, (sums + kLines * width + kPanelColumns), width * 4);
    }
  }

  template <class Sum>
  static KVGROVE_INLINE void store_sums(Sum* sums, int64_t width) {
    _tile_stored(0, sums, width * 4);
    _tile_stored(1, (sums + kPanelColumns), width * 4);
    if constexpr (kIsTall) {
      _tile_stored(2, (sums + kLines * width), width * 4);
      _tile_stored(3, (sums + kLines * width + kPanelColumns), width * 4);
    }
    fence(sums);
  }

  // One step. A stride is the bytes from one line to the next. Rows that are streamed do not
  // push the panels out of the innermost cache.
  template <bool kStreamsRows = false>
  static KVGROVE_INLINE void add(const void* rows, int64_t row_stride, const void* first,
                                 const void* second, int64_t panel_stride = kLineBytes) {
    fence(rows), fence(first), fence(second);
    KVGROVE_LOAD_ROWS(4, rows);
    _tile_loadd(6, first, panel_stride);
    KVGROVE_MULTIPLY(0, 4, 6);
    _tile_loadd(7, second, panel_stride);
    KVGROVE_MULTIPLY(1, 4, 7);
    if constexpr (kIsTall) {
      KVGROVE_LOAD_ROWS(5, (static_cast<const char*>(rows) + kLines * row_stride));
      KVGROVE_MULTIPLY(2, 5, 6);
      KVGROVE_MULTIPLY(3, 5, 7);
    }
  }
};

template <bool kIsInt8 = false, class Visit>
KVGROVE_INLINE void with_matmul(int rows, Visit visit) {
  rows > kLines ? visit(Matmul<true, kIsInt8>{}) : visit(Matmul<false, kIsInt8>{});
}

// `width` is whole steps.
inline void pack_row(const float* row, int width, float scale, Line* packed, int index) {
  Line* to = packed + first_line(index, width / kStepValues);
  for (int i = 0; i < width; i += kStepValues, to += kBandRows) {
    BFloat16::store_pairs(reinterpret_cast<BFloat16::Pair*>(to), load(row + i) * scale,
                          load(row + i + kLanes) * scale);
  }
}

KVGROVE_INLINE void fetch(const void* from, int lines) {
  for (int i = 0; i < lines; ++i) __builtin_prefetch(static_cast<const Line*>(from) + i, 0, 2);
}
#else
struct Session {
  Session() {}
};
#endif

}  // namespace kvgrove::amx
