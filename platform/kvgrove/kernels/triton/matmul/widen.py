"""Loads a tile of a packed weight and widens it in registers. matrix.py has the layout.

A GPU streams about 25 weights of 4 bits into each multiprocessor every cycle, which leaves time for
only a few instructions a weight. So 16-bit types are widened two at a time in inline PTX, by bit
operations and fused multiply-adds. Each such instruction treats the two halves of a register alike,
so it does not matter which two elements Triton pairs. Other types, and the interpreter, go through
float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.triton.matmul.gpu import has_paired_arithmetic
from kvgrove.kernels.triton.matmul.matrix import BLOCK_INPUTS, SCALE_BYTE_BASE, Matrix

BLOCK = tl.constexpr(BLOCK_INPUTS)
_SCALE_BYTE_BASE = tl.constexpr(SCALE_BYTE_BASE)
_TILE_CHANNELS = 64


def encoding_constants(matrix: Matrix) -> dict[str, str | int]:
    """The compile-time arguments of a kernel that calls `load_widened`."""
    encoding = matrix.encoding
    return {
        "ELEMENT": encoding.element,
        "RUN": encoding.run,
        "BYTE_SCALES": encoding.has_byte_scales,
        "PAIRED": matrix.dtype != torch.float32 and has_paired_arithmetic(),
    }


def dequantize(matrix: Matrix, chosen: Tensor | None = None) -> Tensor:
    """The weight's rows, or those that int64 `chosen` lists, in the type of the matrix's input."""
    rows = matrix.channels if chosen is None else len(chosen)
    weight, scales, row_scales, _ = matrix.tensors
    dense = weight.new_empty((rows, matrix.inputs), dtype=matrix.dtype)
    _dequantize[-(-rows // _TILE_CHANNELS), len(weight)](
        weight,
        scales,
        row_scales,
        None if chosen is None else chosen.contiguous(),
        dense,
        rows,
        matrix.channels,
        matrix.inputs,
        **encoding_constants(matrix),
        TILE_CHANNELS=_TILE_CHANNELS,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return dense


@triton.jit(do_not_specialize=["chosen", "rows"])  # type: ignore[untyped-decorator]
def _dequantize(
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    chosen: tl.tensor,
    dense: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    inputs: tl.tensor,
    ELEMENT: tl.constexpr,
    RUN: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    PAIRED: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = dense.dtype.element_ty
    block = tl.program_id(1)
    place = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[:, None]
    channel = tl.minimum(place, rows - 1)
    if chosen is not None:
        channel = tl.load(chosen + channel).to(tl.int32)
    tile = load_widened(
        weight, scales, channel, channels, block, None, ELEMENT, RUN, BYTE_SCALES, PAIRED, 1, DTYPE
    )
    values = tile.to(tl.float32) * tl.load(row_scales + channel)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (place < rows) & (column < inputs)
    tl.store(dense + place.to(tl.int64) * inputs + column, values.to(DTYPE), mask=mask)


@triton.jit  # type: ignore[untyped-decorator]
def load_widened(
    weight: tl.tensor,
    scales: tl.tensor,
    channel: tl.tensor,  # [N, 1]
    channels: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,  # from which on nothing is read. None if the tile ends before it
    ELEMENT: tl.constexpr,
    RUN: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[N, BLOCKS * BLOCK]: the weights, less their rows' scales.

    Only loads and constants may enter the result. Triton then reads the codes from shared memory
    in the tensor core's layout, and otherwise it moves the widened tile through shared memory.
    """
    N: tl.constexpr = channel.shape[0]
    INPUTS: tl.constexpr = BLOCKS * BLOCK
    PLACES: tl.constexpr = 4 if ELEMENT == "uint4" or ELEMENT == "fp4" else 2  # in a lane
    IS_INTEGER: tl.constexpr = ELEMENT == "uint4" or ELEMENT == "uint8"
    WORKING: tl.constexpr = DTYPE if PAIRED else tl.float32
    lanes = _load_blocks(weight, channel, channels, first_block, end_block, BLOCKS, BLOCK // PLACES)
    if PLACES == 4:
        even = tl.join(_extract(lanes, 0, ELEMENT, WORKING), _extract(lanes, 2, ELEMENT, WORKING))
        odd = tl.join(_extract(lanes, 1, ELEMENT, WORKING), _extract(lanes, 3, ELEMENT, WORKING))
    else:
        even, odd = _extract(lanes, 0, ELEMENT, WORKING), _extract(lanes, 1, ELEMENT, WORKING)
    in_memory = tl.reshape(tl.join(even, odd), [N, INPUTS // (32 * PLACES), 4, 4, 2, PLACES])
    tile = tl.reshape(tl.permute(in_memory, [0, 1, 3, 5, 2, 4]), [N, INPUTS])

    OFFSET: tl.constexpr = _integer_offset(ELEMENT, WORKING)
    EXPONENT: tl.constexpr = _missing_exponent(ELEMENT, WORKING)
    if scales is not None:
        WORDS: tl.constexpr = BLOCK // RUN // (4 if BYTE_SCALES else 1)
        words = _load_blocks(scales, channel, channels, first_block, end_block, BLOCKS, WORDS)
        if IS_INTEGER:
            # The last bit of the float32 2 ** 23 is worth 1.
            zero = ((words & 255) | 0x4B000000).to(tl.float32, bitcast=True)
            tile = _add(tile, _repeat(((2.0**23 - OFFSET) - zero).to(WORKING), RUN))
            scale = (words & ~255).to(tl.float32, bitcast=True).to(WORKING)
        elif BYTE_SCALES:
            scale = _decode_byte_scales(words, EXPONENT, WORKING)
        else:
            scale = (words.to(tl.float32, bitcast=True) * 2.0**EXPONENT).to(WORKING)
        tile = _multiply(tile, _repeat(scale, RUN))
    elif IS_INTEGER:
        ZERO: tl.constexpr = 8 if ELEMENT == "uint4" else 128
        tile = _add(tile, tl.full([N, INPUTS], -OFFSET - ZERO, WORKING))
    else:
        tile = _multiply(tile, tl.full([N, INPUTS], 2.0**EXPONENT, WORKING))
    return tile.to(DTYPE)


@triton.jit  # type: ignore[untyped-decorator]
def _load_blocks(
    first: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[N, BLOCKS * WIDTH] of a tensor [blocks, channels, WIDTH]."""
    entry = tl.arange(0, BLOCKS * WIDTH)[None, :]
    offsets = (entry // WIDTH * channels + channel) * WIDTH + entry % WIDTH
    pointers = first + tl.cast(first_block, tl.int64) * channels * WIDTH + offsets
    if end_block is None:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=entry // WIDTH < end_block - first_block, other=0)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _extract(
    lanes: tl.tensor, PLACE: tl.constexpr, ELEMENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The codes at one place of each lane, put into the bits of floats.

    An integer comes out too large by `_integer_offset`. A small float comes out too small by
    `_missing_exponent`, and its subnormals are those of `DTYPE`, which a GPU does not flush.
    """
    BITS: tl.constexpr = 4 if ELEMENT == "uint4" or ELEMENT == "fp4" else 8
    if tl.float32 != DTYPE:
        PTX: tl.constexpr = _extraction_ptx(PLACE, ELEMENT, DTYPE)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [lanes], tl.int16, True, 2)
        values = bits.to(DTYPE, bitcast=True)
    else:
        code = (lanes.to(tl.int32) >> (PLACE * BITS)) & (2**BITS - 1)
        if ELEMENT == "uint4" or ELEMENT == "uint8":
            values = code.to(tl.float32)
        else:
            MANTISSA: tl.constexpr = 1 if ELEMENT == "fp4" else 3
            sign = (code >> (BITS - 1)) << 31
            magnitude = (code & (2 ** (BITS - 1) - 1)) << (23 - MANTISSA)
            values = (sign | magnitude).to(tl.float32, bitcast=True)
    return values


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _integer_offset(element: str, dtype: tl.dtype) -> int:
    if dtype == tl.float32:
        return 0
    if dtype == tl.float16:
        return 1024
    return 128 if element == "uint4" else -128


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _missing_exponent(element: str, dtype: tl.dtype) -> int:
    """The difference between the two types' exponent biases."""
    return (15 if dtype == tl.float16 else 127) - (1 if element == "fp4" else 7)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _extraction_ptx(place: int, element: str, dtype: tl.dtype) -> str:
    """From two lanes in $1 to two floats in $0. lop3 0xea is (a & b) | c, and 0x6a (a & b) ^ c."""
    is_half = dtype == tl.float16
    bits = 4 if element in ("uint4", "fp4") else 8
    lower = f"shr.b32 a, $1, {place * bits};"
    if element == "uint8" and not is_half:
        # bfloat16 has room for 7 bits. The eighth decides between subtracting 256 and 128.
        code = f"""{lower}
            lop3.b32 b, a, 0x00800080, 0xc380c380, 0x6a;
            lop3.b32 a, a, 0x007f007f, 0x43004300, 0xea;
            mov.b32 c, 0x3f803f80;
            fma.rn.bf16x2 $0, a, c, b;"""
    elif element in ("uint4", "uint8"):
        # The code becomes the mantissa of a float whose last bit is worth 1.
        mask, power = (2**bits - 1) * 0x10001, (0x6400 if is_half else 0x4300) * 0x10001
        code = f"{lower} lop3.b32 $0, a, {mask}, {power}, 0xea;"
    elif element == "fp4" and not is_half:
        # One product puts a copy of the code at the sign, and another at the exponent's end.
        nibble = 4 * (place % 2)
        code = f"""shr.b32 a, $1, {8 * (place // 2)};
            and.b32 a, a, {0x000F000F << nibble};
            mul.lo.u32 a, a, {0x1040 >> nibble};
            and.b32 $0, a, 0x81c081c0;"""
    else:
        gap = (5 if is_half else 8) - (2 if element == "fp4" else 4)  # in the exponents' widths
        magnitude = (2 ** (bits - 1) - 1) << (16 - bits - gap)
        code = f"""shl.b32 a, $1, {16 - bits - place * bits};
            shr.b32 b, a, {gap};
            and.b32 b, b, {magnitude * 0x10001};
            lop3.b32 $0, a, 0x80008000, b, 0xea;"""
    return f"{{ .reg .b32 a, b, c; {code} }}"


@triton.jit  # type: ignore[untyped-decorator]
def _decode_byte_scales(words: tl.tensor, EXPONENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[N, words] -> [N, 4 * words], times 2 ** EXPONENT."""
    even, odd = tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)
    scales = tl.reshape(tl.join(even, odd), [words.shape[0], 4 * words.shape[1]]) & 255
    BASE: tl.constexpr = _SCALE_BYTE_BASE + (EXPONENT << 23)
    if tl.bfloat16 == DTYPE:
        values = (scales * 16 + (BASE >> 16)).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        values = ((scales << 20) + BASE).to(tl.float32, bitcast=True).to(DTYPE)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _repeat(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    N: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], [N, RUNS, RUN]), [N, RUNS * RUN])


@triton.jit  # type: ignore[untyped-decorator]
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """sm_80 has no bfloat16 arithmetic but the fused multiply-add."""
    if a.dtype == tl.bfloat16:
        PTX: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x3f803f80; fma.rn.bf16x2 $0, $1, c, $2; }"
        total = tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, True, 2)
    elif a.dtype == tl.float16:
        total = tl.inline_asm_elementwise(
            "add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, True, 2
        )
    else:
        total = a + b
    return total


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.bfloat16:
        PTX: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c; }"
        product = tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, True, 2)
    elif a.dtype == tl.float16:
        product = tl.inline_asm_elementwise(
            "mul.f16x2 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, True, 2
        )
    else:
        product = a * b
    return product
