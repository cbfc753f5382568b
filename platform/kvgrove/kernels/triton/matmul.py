"""The matmul by packed weights, and by a layer's experts whether packed or dense.

A program multiplies a tile of the weight's rows by a tile of the input's rows. The weight is the
left operand: it is dequantised in registers, and sm_90 takes only that operand from registers.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.formats import FP8
from kvgrove.kernels.interface import Weight
from kvgrove.kernels.ops import GLU
from kvgrove.kernels.packed import Element, Packed
from kvgrove.kernels.triton.activations import apply_glu, glu_constants, sum_parts
from kvgrove.kernels.triton.device import count_processors
from kvgrove.kernels.triton.layer import padded

_BAND_TILES = 8  # row tiles that run side by side, and so share a weight tile in the L2 cache
_MIN_SPLIT_INPUTS = 512
_SCALE_ENCODINGS = {torch.uint8: "e8m0", FP8: "e4m3"}


class MatmulTiling(NamedTuple):
    """One compiled form of the kernel."""

    rows: int  # of the input
    outputs: int
    inputs: int
    warps: int
    stages: int


_TILINGS = (
    MatmulTiling(16, 64, 128, 4, 4),
    MatmulTiling(64, 64, 64, 4, 4),
    MatmulTiling(128, 128, 64, 8, 3),
)
# No tensor cores, so the operands live in registers.
_FLOAT32_TILINGS = (MatmulTiling(16, 64, 32, 8, 2), MatmulTiling(64, 64, 32, 8, 2))


class Tensors(NamedTuple):
    """A matrix's memory. That of a stack of experts has one more dimension in front."""

    weight: Tensor  # [out, in], or the codes of a packed one
    scales: Tensor | None = None  # [groups, out], so that a tile's scales are contiguous
    zeros: Tensor | None = None  # [groups, out]
    row_scales: Tensor | None = None
    bias: Tensor | None = None


class SortedRoutes(NamedTuple):
    """A step's routes by expert. Route r is choice r % top_k of token r // top_k."""

    order: Tensor  # int32 [T top_k]: the first expert's routes, then the second's, and so on
    counts: Tensor  # int32 [experts]
    tiling: MatmulTiling


@dataclass(frozen=True)
class Matrix:
    """A weight on the device, with its bias and GLU, in the layout that the kernel reads."""

    tensors: Tensors
    dtype: torch.dtype  # of the input and the result
    glu: GLU | None
    element: Element | None = None  # None if it is dense
    group_size: int = 0  # 0 if a row is one group
    scale_encoding: str = "float"

    @classmethod
    def upload(
        cls,
        weight: Weight,
        bias: Tensor | None,
        glu: GLU | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "Matrix":
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        bias = None if bias is None else copy(bias.to(dtype))
        if not isinstance(weight, Packed):
            return cls(Tensors(copy(weight).to(dtype), bias=bias), dtype, glu)
        encoding = _SCALE_ENCODINGS.get(weight.scales.dtype, "float")
        scales = weight.scales if encoding == "float" else weight.scales.view(torch.uint8)
        tensors = Tensors(
            copy(weight.codes),
            copy(scales.T),
            None if weight.zeros is None else copy(weight.zeros.T),
            None if weight.row_scales is None else copy(weight.row_scales),
            bias,
        )
        group_size = weight.group_size if scales.shape[1] > 1 else 0
        return cls(tensors, dtype, glu, weight.element, group_size, encoding)

    @classmethod
    def stack(cls, matrices: Sequence["Matrix"]) -> "Matrix":
        """A copy of matrices of one kind, as one stack of experts."""
        by_field = zip(*(matrix.tensors for matrix in matrices), strict=True)
        stacks = [None if parts[0] is None else torch.stack(parts) for parts in by_field]
        return replace(matrices[0], tensors=Tensors._make(stacks))

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be stacked, and run the same compiled kernels."""
        layouts = tuple(None if each is None else (each.shape, each.dtype) for each in self.tensors)
        return layouts, self.dtype, self.glu, self.element, self.group_size, self.scale_encoding

    @property
    def per_byte(self) -> int:
        """The columns that an entry of `tensors.weight` holds."""
        return self.element.per_byte if self.element else 1

    @property
    def inputs(self) -> int:
        return self.tensors.weight.shape[-1] * self.per_byte

    @property
    def outputs(self) -> int:
        """The result's width, which a GLU halves."""
        return self.tensors.weight.shape[-2] // (2 if self.glu else 1)

    @property
    def tilings(self) -> Sequence[MatmulTiling]:
        """From that for the fewest rows to that for the most."""
        return _FLOAT32_TILINGS if self.dtype == torch.float32 else _TILINGS

    def tiling_for(self, rows: int) -> MatmulTiling:
        return next((each for each in self.tilings if rows <= each.rows), self.tilings[-1])


def multiply(matrix: Matrix, x: Tensor) -> Tensor:
    """[T, in] -> [T, out]."""
    rows = len(x)
    if not rows:
        return x.new_empty((0, matrix.outputs))
    tiling = matrix.tiling_for(rows)
    splits = _count_splits(matrix, tiling)
    dtype = matrix.dtype if splits == 1 else torch.float32
    parts = x.new_empty((rows, splits, matrix.outputs), dtype=dtype)
    _launch(matrix, x, parts, tiling, -(-rows // tiling.rows))
    return parts[:, 0] if splits == 1 else sum_parts(parts, matrix.dtype)


def multiply_routed(experts: Matrix, x: Tensor, routes: SortedRoutes, top_k: int) -> Tensor:
    """Row r of the result is x[r // top_k] times the expert of route r.

    The row of a route that is not among the sorted ones is left uninitialised.
    """
    count, tiling = len(routes.order), routes.tiling
    output = x.new_empty((count, 1, experts.outputs))
    # At worst, each chosen expert's last tile has one row.
    most_padding = min(len(routes.counts), count) * (tiling.rows - 1)
    _launch(experts, x, output, tiling, (count + most_padding) // tiling.rows, routes, top_k)
    return output[:, 0]


def _count_splits(matrix: Matrix, tiling: MatmulTiling) -> int:
    """Split-K: with few rows, a matrix of few outputs would leave multiprocessors idle."""
    if matrix.glu or tiling == matrix.tilings[-1]:
        return 1
    output_tiles = -(-matrix.outputs // tiling.outputs)
    wanted = 2 * count_processors(matrix.tensors.weight.device) // output_tiles
    return max(min(wanted, matrix.inputs // _MIN_SPLIT_INPUTS), 1)


def _launch(
    matrix: Matrix,
    x: Tensor,
    output: Tensor,
    tiling: MatmulTiling,
    row_tiles: int,
    routes: SortedRoutes | None = None,
    top_k: int = 1,
) -> None:
    """`output` is [rows, splits, out]."""
    rows, splits, outputs = output.shape
    element = matrix.element
    output_tiles = -(-matrix.tensors.weight.shape[-2] // tiling.outputs)
    bands = -(-row_tiles // _BAND_TILES)
    experts = len(routes.counts) if routes else 0
    _matmul[-(-row_tiles // bands), output_tiles * splits, bands](
        x.contiguous(),
        output,
        *matrix.tensors,
        routes.order if routes else None,
        routes.counts if routes else None,
        rows,
        top_k,
        INPUTS=matrix.inputs,
        OUTPUTS=outputs,
        ELEMENT=element.value if element else "dense",
        PER_BYTE=matrix.per_byte,
        ZERO=element.default_zero if element else 0,
        GROUP_SIZE=matrix.group_size or matrix.inputs,
        RUN=gcd(matrix.group_size, tiling.inputs),
        SCALE_ENCODING=matrix.scale_encoding,
        **glu_constants(matrix.glu),
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        SPLITS=splits,
        SPLIT_INPUTS=-(-matrix.inputs // (splits * tiling.inputs)) * tiling.inputs,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["rows", "top_k"])  # type: ignore[untyped-decorator]
def _matmul(
    x: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,  # columns of a tile that are sure to be in one group
    SCALE_ENCODING: tl.constexpr,
    GLU_KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if GLU_KIND == "none" else 2
    CHANNELS: tl.constexpr = HALVES * OUTPUTS  # the weight's rows
    TILE_RESULTS: tl.constexpr = TILE_OUTPUTS // HALVES
    GROUPS: tl.constexpr = (INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    RUNS: tl.constexpr = TILE_INPUTS // RUN

    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if EXPERTS > 0:
        expert, first, end = _find_tile(counts, row_tile, EXPERTS, PADDED_EXPERTS, TILE_ROWS)
    else:
        expert, first, end = tl.full([], 0, tl.int64), row_tile * TILE_ROWS, rows
    if first >= end:
        return
    row = first + tl.arange(0, TILE_ROWS)
    has_row = row < end
    if EXPERTS > 0:
        row = tl.load(order + row, mask=has_row, other=0)
    x_rows = x + (row // top_k).to(tl.int64)[:, None] * INPUTS

    # Under a GLU, a tile has some of the gate's channels and then the same of the up's.
    first_result = tl.program_id(1) // SPLITS * TILE_RESULTS
    places = tl.arange(0, TILE_OUTPUTS)
    result = first_result + places % TILE_RESULTS
    has_channel = (result < OUTPUTS)[:, None]
    channel = (result + places // TILE_RESULTS * OUTPUTS)[:, None]
    stacked_channel = expert * CHANNELS + channel
    first_scale = expert * (GROUPS * CHANNELS) + channel
    row_scale = 1.0
    if row_scales is not None:
        row_scale = tl.load(row_scales + stacked_channel, mask=has_channel, other=0.0)

    split = tl.program_id(1) % SPLITS
    first_input = split * SPLIT_INPUTS
    run_starts = first_input + tl.arange(0, RUNS)[None, :] * RUN
    # Scales and zeros are too narrow for Triton to copy ahead, so the loop loads the next tile's.
    if ELEMENT != "dense":
        next_scale = _load_groups(
            scales + first_scale, run_starts, has_channel, INPUTS, GROUP_SIZE, CHANNELS
        )
    if zeros is not None:
        next_zero = _load_groups(
            zeros + first_scale, run_starts, has_channel, INPUTS, GROUP_SIZE, CHANNELS
        )
    total = tl.full([TILE_OUTPUTS, TILE_ROWS], 0.0, tl.float32)
    for offset in range(0, SPLIT_INPUTS, TILE_INPUTS):
        start = first_input + offset
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        entry = start // PER_BYTE + tl.arange(0, TILE_INPUTS // PER_BYTE)[None, :]
        x_mask, weight_mask = has_row[:, None], has_channel
        if SPLITS * SPLIT_INPUTS != INPUTS:
            x_mask &= column < INPUTS
            weight_mask &= entry < INPUTS // PER_BYTE
        given = tl.load(x_rows + column, mask=x_mask, other=0.0)
        entries = weight + stacked_channel * (INPUTS // PER_BYTE) + entry
        tile = tl.load(entries, mask=weight_mask, other=0)

        if ELEMENT != "dense":
            values = tl.reshape(_decode(tile, ELEMENT, ZERO), [TILE_OUTPUTS, RUNS, RUN])
            next_starts = run_starts + offset + TILE_INPUTS
            if zeros is not None:
                zero = next_zero.to(tl.float32) - ZERO
                next_zero = _load_groups(
                    zeros + first_scale, next_starts, has_channel, INPUTS, GROUP_SIZE, CHANNELS
                )
                values -= zero[:, :, None]
            if GROUPS > 1:
                scale = _decode_scales(next_scale, SCALE_ENCODING) * row_scale
                next_scale = _load_groups(
                    scales + first_scale, next_starts, has_channel, INPUTS, GROUP_SIZE, CHANNELS
                )
                values *= scale[:, :, None]
            tile = tl.reshape(values, [TILE_OUTPUTS, TILE_INPUTS]).to(given.dtype)
        # "ieee" keeps float32 from being rounded to TF32, and has no effect on 16-bit operands.
        total = tl.dot(tile, tl.trans(given), total, input_precision="ieee")

    if ELEMENT != "dense" and GROUPS == 1:
        total *= _decode_scales(next_scale, SCALE_ENCODING) * row_scale
    if bias is not None:
        adds_bias = result[:, None] < tl.where(split == 0, OUTPUTS, 0)
        total += tl.load(bias + stacked_channel, mask=adds_bias, other=0.0).to(tl.float32)
    if HALVES == 2:
        halves = tl.reshape(total, [2, TILE_RESULTS, TILE_ROWS])
        gate, up = tl.split(tl.permute(halves, [1, 2, 0]))
        total = apply_glu(gate, up, GLU_KIND, ALPHA, LIMIT)
    stored = first_result + tl.arange(0, TILE_RESULTS)[:, None]
    targets = output + (row.to(tl.int64) * SPLITS + split)[None, :] * OUTPUTS + stored
    mask = has_row[None, :] & (stored < OUTPUTS)
    tl.store(targets, total.to(output.dtype.element_ty), mask=mask)


@triton.jit  # type: ignore[untyped-decorator]
def _find_tile(
    counts: tl.tensor,
    row_tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place in the sorted routes, and the end of the expert's.

    Past the last tile, the first place is not below the end.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    count = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    earlier_padding = tl.sum(tl.where(is_earlier, tiles * TILE_ROWS - count, 0), 0)
    end = tl.sum(tl.where(experts <= expert, count, 0), 0)
    return expert.to(tl.int64), row_tile * TILE_ROWS - earlier_padding, end


@triton.jit  # type: ignore[untyped-decorator]
def _decode(codes: tl.tensor, ELEMENT: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """Bytes -> float32 values, less the element's default zero.

    It takes bit operations only: conversions from integers are slow, and sm_80 has none from e4m3.
    """
    bits = codes.to(tl.int32)
    if ELEMENT == "uint4" or ELEMENT == "fp4":
        bits = tl.join(bits & 15, bits >> 4)
    if ELEMENT == "fp4":
        values = _widen(bits, 2, 1)
    elif ELEMENT == "fp8":
        values = _widen(bits, 4, 3)
    else:
        # The last bit of the float32 2 ** 23 is worth 1.
        values = (bits | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _widen(bits: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """A small float's value. Its subnormals pass through float32's, which a GPU does not flush."""
    MAGNITUDE: tl.constexpr = EXPONENT + MANTISSA
    SIGN_AND_MAGNITUDE: tl.constexpr = -(2**31) + ((2**MAGNITUDE - 1) << (23 - MANTISSA))
    # The sign goes to the top. The arithmetic shift leaves it there, and moves the rest in place.
    placed = ((bits << (31 - MAGNITUDE)) >> (8 - EXPONENT)) & SIGN_AND_MAGNITUDE
    return placed.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit  # type: ignore[untyped-decorator]
def _load_groups(
    first: tl.tensor,
    columns: tl.tensor,
    has_channel: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The scales or zeros at these columns. `first` points to each channel's first."""
    pointers = first + columns // GROUP_SIZE * CHANNELS
    return tl.load(pointers, mask=has_channel & (columns < INPUTS), other=0)


@triton.jit  # type: ignore[untyped-decorator]
def _decode_scales(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif ENCODING == "e4m3":
        scales = _widen(stored.to(tl.int32), 4, 3)
    else:
        scales = stored.to(tl.float32)
    return scales
