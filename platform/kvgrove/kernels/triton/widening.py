"""Turns fp8 and int8 KV into a matmul's operands, in which every such value is exact.

Decoding is bound by these conversions unless they take about one instruction an element. The GPU
has those only for float16, and Triton's casts do not use them all, so some are written in PTX.
"""

import triton
import triton.language as tl

_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
# Each takes four bytes in $2 and gives two pairs of float16. An int8 plus 128, as the low byte of
# 0x6400, is the float16 of 1152 plus that integer.
_INT8 = """{{
.reg .b32 biased, bias;
xor.b32 biased, $2, 0x80808080;
mov.b32 bias, 0x64806480;
prmt.b32 $0, biased, 0x64646464, {};
prmt.b32 $1, biased, 0x64646464, {};
sub.f16x2 $0, $0, bias;
sub.f16x2 $1, $1, bias;
}}"""
_INT8_IN_ORDER = tl.constexpr(_INT8.format("0x4140", "0x4342"))
_INT8_EVEN_AND_ODD = tl.constexpr(_INT8.format("0x4240", "0x4341"))
_FP8_EVEN_AND_ODD = tl.constexpr("""{
.reg .b32 sorted;
.reg .b16 even, odd;
prmt.b32 sorted, $2, 0, 0x3120;
mov.b32 {even, odd}, sorted;
cvt.rn.f16x2.e4m3x2 $0, even;
cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@triton.jit  # type: ignore[untyped-decorator]
def widen(stored: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if _HAS_PTX and stored.dtype == tl.int8 and tl.float16 == OPERAND:
        return tl.inline_asm_elementwise(_INT8_IN_ORDER, "=r,=r,r", [stored], tl.float16, True, 4)
    return stored.to(OPERAND)


@triton.jit  # type: ignore[untyped-decorator]
def widen_pairs(pairs: tl.tensor, STORED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements, as float16, of bytes that were loaded as int16."""
    if _HAS_PTX:
        PTX: tl.constexpr = _INT8_EVEN_AND_ODD if tl.int8 == STORED else _FP8_EVEN_AND_ODD
        even, odd = tl.inline_asm_elementwise(
            PTX, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
        )
    else:
        even = pairs.to(tl.int8).to(STORED, bitcast=True).to(tl.float16)
        odd = (pairs >> 8).to(tl.int8).to(STORED, bitcast=True).to(tl.float16)
    return even, odd


@triton.jit  # type: ignore[untyped-decorator]
def narrow_queries(queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """bfloat16 [rows, D] as float16, and each row's unit: a power of two that keeps it in range."""
    floats = queries.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(floats), 1), 2.0**-60)
    unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (floats * (1 / unit)[:, None]).to(tl.float16), unit
