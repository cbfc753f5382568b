"""The matmul kernel, for one matrix or a stack of experts, in any encoding.

A program multiplies a tile of the weight's rows (channels) by a tile of the input's rows. The
weight is the left operand: it is widened in registers, and sm_90 takes only that operand from
registers. Sizes are run-time arguments, so a model's matrices share a few compiled kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.activations import apply_glu, glu_constants
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.layer import padded
from kvgrove.kernels.triton.matmul.fp8 import round_inputs
from kvgrove.kernels.triton.matmul.matrix import Matrix
from kvgrove.kernels.triton.matmul.routes import Routes, find_sorted_tile, find_unsorted_tile
from kvgrove.kernels.triton.matmul.tilings import Tiling
from kvgrove.kernels.triton.matmul.widen import BLOCK, encoding_constants, load_widened

_BAND_TILES = 8  # row tiles that run side by side, and so share a weight tile in the L2 cache


def multiply(matrix: Matrix, x: Tensor, tiling: Tiling, splits: int, arrivals: Tensor) -> Tensor:
    """[T, in] -> [T, out], with the inputs divided among `splits` programs (split-K).

    `arrivals` has an int32 zero for each tile that is split, and is left so.
    """
    rows = len(x)
    output = x.new_empty((rows, matrix.outputs), dtype=matrix.result_dtype)
    row_tiles = -(-rows // tiling.rows)
    if not tiling.can_split:
        _launch(matrix, x, output, tiling, row_tiles)
        return output
    tiles = row_tiles * -(-matrix.channels // tiling.channels) if splits > 1 else 1
    partials = x.new_empty(tiles * splits * tiling.channels * tiling.rows, dtype=torch.float32)
    _launch(matrix, x, output, tiling, row_tiles, splits, partials, arrivals)
    return output


def multiply_routed(experts: Matrix, x: Tensor, tiling: Tiling, routes: Routes) -> Tensor:
    """Row r of the result is route r's expert times its row of x, which has one for each token or
    one for each route. The row of a route to an expert that is not held is left uninitialised.
    """
    count = routes.tokens * routes.top_k
    output = x.new_empty((count, experts.outputs), dtype=experts.result_dtype)
    _launch(experts, x, output, tiling, routes.most_tiles(tiling.rows), routes=routes)
    return output


def _launch(
    matrix: Matrix,
    x: Tensor,
    output: Tensor,
    tiling: Tiling,
    row_tiles: int,
    splits: int = 1,
    partials: Tensor | None = None,
    arrivals: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    channel_tiles = -(-matrix.channels // tiling.channels)
    bands = -(-row_tiles // _BAND_TILES)
    is_fp8 = matrix.encoding.element == "w8a8"
    values, x_scales = round_inputs(x) if is_fp8 else (x.contiguous(), None)
    _matmul[-(-row_tiles // bands), channel_tiles * splits, bands](
        values,
        x_scales,
        output,
        *matrix.tensors,
        partials,
        arrivals,
        routes.routes if routes else None,
        routes.order if routes else None,
        routes.counts if routes else None,
        matrix.inputs,
        matrix.outputs,
        len(x),
        row_tiles,
        splits,
        routes.tokens if routes else 0,
        routes.top_k if routes else 0,
        routes.held.start if routes else 0,
        len(routes.held) if routes else 0,
        **encoding_constants(matrix),
        **glu_constants(matrix.glu),
        PADDED_EXPERTS=padded(len(routes.held)) if routes and routes.order is not None else 0,
        WHOLE_TILES=matrix.inputs % tiling.inputs == 0,
        TILE_ROWS=tiling.rows,
        TILE_CHANNELS=tiling.channels,
        TILE_INPUTS=tiling.inputs,
        STAGES=tiling.stages,
        **launch_order.options(),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=True,
    )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=[
        *("routes", "rows", "row_tiles", "splits"),
        *("tokens", "top_k", "first_expert", "experts"),
    ]
)
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    routes: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,  # of x
    row_tiles: tl.tensor,
    splits: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    ELEMENT: tl.constexpr,
    RUN: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    PAIRED: tl.constexpr,
    GLU_KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if GLU_KIND == "none" else 2
    TILE_OUTPUTS: tl.constexpr = TILE_CHANNELS // HALVES
    IS_WIDENED: tl.constexpr = ELEMENT != "dense" and ELEMENT != "w8a8"
    LANES: tl.constexpr = BLOCK // (4 if ELEMENT == "uint4" or ELEMENT == "fp4" else 2)
    channels = HALVES * outputs
    blocks = (inputs + BLOCK - 1) // BLOCK
    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    channel_tile, split = tl.program_id(1), 0
    first_step, end_step = 0, (inputs + TILE_INPUTS - 1) // TILE_INPUTS
    if partials is not None:
        channel_tile, split = channel_tile // splits, channel_tile % splits
        first_step, end_step = end_step * split // splits, end_step * (split + 1) // splits

    # Under a GLU, 8 of the gate's channels alternate with the same 8 of the up's. A thread then
    # has both values of each of its results. Channels past the end repeat the last.
    place = tl.arange(0, TILE_CHANNELS)[:, None]
    result = channel_tile * TILE_OUTPUTS + place // (8 * HALVES) * 8 + place % 8
    channel = tl.minimum(result, outputs - 1) + place // 8 % HALVES * outputs

    launch_order.follow(EARLY)
    if row_tile >= row_tiles:
        return

    if routes is None:
        expert = tl.full([], 0, tl.int64)
        row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        has_row, x_row = row < rows, row
    else:
        if order is None:
            expert, row, has_rows = find_unsorted_tile(
                routes, row_tile, tokens, top_k, first_expert, experts, TILE_ROWS
            )
        else:
            expert, row, has_rows = find_sorted_tile(
                order, counts, row_tile, tokens, experts, PADDED_EXPERTS, TILE_ROWS
            )
        if not has_rows:
            return
        expert = expert.to(tl.int64)
        has_row, x_row = row >= 0, row // (tokens * top_k // rows)
    weight += expert * channels * (blocks * LANES if IS_WIDENED else inputs)
    if scales is not None:
        scales += expert * channels * blocks * (BLOCK // RUN // (4 if BYTE_SCALES else 1))

    columns = tl.arange(0, TILE_INPUTS)[None, :]
    x_tile = x + x_row.to(tl.int64)[:, None] * inputs + columns
    weight_tile = weight + channel.to(tl.int64) * inputs + columns
    total = tl.full([TILE_CHANNELS, TILE_ROWS], 0.0, tl.float32)
    for step in dynamic_range(first_step, end_step, 1, num_stages=STAGES):
        start = step * TILE_INPUTS
        x_mask = has_row[:, None]
        if not WHOLE_TILES:
            x_mask &= columns < inputs - start
        given = tl.trans(tl.load(x_tile + start, mask=x_mask, other=0.0))
        if IS_WIDENED:
            tile = load_widened(
                weight,
                scales,
                channel,
                channels,
                step * (TILE_INPUTS // BLOCK),
                None if WHOLE_TILES or TILE_INPUTS == BLOCK else blocks,
                ELEMENT,
                RUN,
                BYTE_SCALES,
                PAIRED,
                TILE_INPUTS // BLOCK,
                given.dtype,
            )
        elif WHOLE_TILES:
            tile = tl.load(weight_tile + start)
        else:
            tile = tl.load(weight_tile + start, mask=columns < inputs - start, other=0.0)

        if ELEMENT != "w8a8":
            # "ieee" keeps float32 from being rounded to TF32, and has no effect on 16-bit operands.
            total = tl.dot(tile, given, total, input_precision="ieee")
        elif scales is None:
            # sm_90 adds FP8 products with few bits, so each tile's sum moves into float32.
            total = tl.dot(tile, given, total, max_num_imprecise_acc=TILE_INPUTS)
        else:
            tl.static_assert(TILE_INPUTS == BLOCK)
            total += tl.dot(tile, given) * tl.load(scales + step * channels + channel)

    if partials is not None:  # noqa: SIM102 (the first is decided by the compiler)
        if splits > 1:
            index = row_tile * (tl.num_programs(1) // splits) + channel_tile
            SIZE: tl.constexpr = TILE_CHANNELS * TILE_ROWS
            first = partials + index * splits * SIZE + place * TILE_ROWS
            first += tl.arange(0, TILE_ROWS)[None, :]
            tl.store(first + split * SIZE, total)
            # The last program to arrive adds all the parts in order, so the sum is repeatable.
            tl.debug_barrier()
            if tl.atomic_add(arrivals + index, 1, sem="acq_rel") < splits - 1:
                return
            tl.store(arrivals + index, 0)
            total = tl.full([TILE_CHANNELS, TILE_ROWS], 0.0, tl.float32)
            for part in dynamic_range(0, splits, 2):
                one = tl.load(first + part * SIZE, cache_modifier=".cg")
                has_two = tl.full([1, 1], 1, tl.int32) + part < splits
                two = tl.load(first + (part + 1) * SIZE, has_two, 0.0, cache_modifier=".cg")
                total += one + two

    if row_scales is not None:
        total *= tl.load(row_scales + expert * channels + channel)
    if x_scales is not None:
        total *= tl.load(x_scales + x_row, mask=has_row, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + expert * channels + channel).to(tl.float32)
    if HALVES == 2:
        halves = tl.reshape(total, [TILE_OUTPUTS // 8, 2, 8, TILE_ROWS])
        gate, up = tl.split(tl.permute(halves, [0, 2, 3, 1]))
        total = tl.reshape(apply_glu(gate, up, GLU_KIND, ALPHA, LIMIT), [TILE_OUTPUTS, TILE_ROWS])
    stored = channel_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    targets = output + row.to(tl.int64)[None, :] * outputs + stored
    mask = has_row[None, :] & (stored < outputs)
    tl.store(targets, total.to(output.dtype.element_ty), mask=mask)
