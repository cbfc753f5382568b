"""Causal attention over pages: the kernel for the tiles of tiles.py, and its launches."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.formats import Int8KV
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.device import dynamic_range, has_ample_shared_memory
from kvgrove.kernels.triton.layer import LayerKV, padded
from kvgrove.kernels.triton.merge import merge
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Tiling
from kvgrove.kernels.triton.widening import narrow_queries, widen, widen_pairs
from kvgrove.kernels.triton.work_list import WorkList

MAX_HEAD_DIM = 512  # wider tiles do not fit in shared memory
_MIN_DOT = 16  # the shortest side that tl.dot takes
_WARP_GROUP_ROWS = 64  # from which the tensor cores may read keys and values in shared memory
_MAX_GRID_Y = 65535
_NO_SCORE = -1e30  # finite, since a window may hide a whole block from a row


def tilings(shape: KVShape, dtype: torch.dtype, processors: int) -> tuple[Tiling, Tiling]:
    """The small and the large one, for a GPU with this many multiprocessors."""
    dims, is_ample = padded(shape.key_dim), has_ample_shared_memory()
    # Rows, keys, warps and stages, with which no kernel spills registers.
    if dtype == torch.float32:  # no tensor cores, so the operands live in registers
        small, large = (16, 16, 8, 1), (16 if dims > 256 else 32, 16, 8, 1)
    elif dims > 256:
        keys, stages = (32, 3) if is_ample else (16, 2)
        small, large = (16, keys, 8, stages), (32, keys, 8, stages)
    elif dims > 128:
        small, large = (16, 32, 4, 3), (64, 32, 8, 3 if is_ample else 2)
    elif dims == 128 and isinstance(shape.format, Int8KV):  # each key has two scales
        small, large = (16, 64, 4, 3), ((128, 32, 8, 3) if is_ample else (64, 16, 4, 2))
    else:
        small, large = (16, 64, 4, 3), (128, 64 if is_ample else 32, 8, 3)
    # A multiprocessor runs three small tiles at once, and two large ones after one another.
    small_tiles, large_tiles = (max(each * processors // shape.kv_heads, 1) for each in (3, 2))
    return Tiling(*small, 128, small_tiles), Tiling(*large, 256, large_tiles)


def _registers(tiling: Tiling, shape: KVShape) -> int:
    """A thread's limit. Without one, ptxas may spill a few registers to fit one more program."""
    three_fit = tiling.warps == 4 and shape.key_dim <= 128 and has_ample_shared_memory()
    return 168 if three_fit else 255


class Launches(NamedTuple):
    """All that the host must know of a step to launch its attention."""

    tiles: list[tuple[Tiling, int]]  # programs take several tiles each if there are more
    merged_tokens: int  # at most
    parts: int  # at most


def attend(
    queries: Tensor,
    kv: LayerKV,
    shape: KVShape,
    work: WorkList,
    launches: Launches,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """[T, H, D] -> [T, H, D], where D is that of the stored keys."""
    queries = queries.contiguous()
    output = torch.empty_like(queries)
    heads = max(launches.parts, 1) * shape.heads
    parts = queries.new_empty((heads, shape.key_dim), dtype=torch.float32)
    log_totals = parts.new_empty(heads)
    widens = kv.keys.element_size() == 1 and queries.dtype != torch.float32
    is_first = True
    # The large tiles go first, and the small ones fill the GPU around them.
    for (tiling, count), tiles in reversed(list(zip(launches.tiles, work.tiles, strict=True))):
        if not count:
            continue
        in_pairs = widens and tiling.rows < _WARP_GROUP_ROWS
        _attend[shape.kv_heads, min(count, _MAX_GRID_Y)](
            queries,
            *kv,
            output,
            parts,
            log_totals,
            tiles,
            work.members,
            work.positions,
            work.part_starts,
            work.page_tables,
            math.log2(math.e) * scale,
            # A stand-in and a flag, so that the kernel compiled at start serves either kind.
            *((kv.key_scales, 0) if sinks is None else (sinks, 1)),
            int(is_first),
            WINDOW=shape.window,
            NO_SCORE=_NO_SCORE,
            LOG2_E=math.log2(math.e),
            KV_HEADS=shape.kv_heads,
            GROUP=shape.heads // shape.kv_heads,
            HEAD_DIM=shape.key_dim,
            PAGE_TOKENS=shape.page_tokens,
            PAGE_STRIDE=kv.keys.stride(0),
            IS_INT8=kv.keys.dtype == torch.int8,
            NARROWS=widens and queries.dtype == torch.bfloat16,
            IN_PAIRS=in_pairs,
            FIELDS=TILE_FIELDS,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            DIMS=max(_MIN_DOT * (2 if in_pairs else 1), padded(shape.key_dim)),
            **launch_order.options(),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=_registers(tiling, shape),
            enable_fp_fusion=True,
        )
        is_first = False
    if launches.merged_tokens:
        merge(parts, log_totals, output, work, launches.merged_tokens)
    return output


@triton.jit(  # type: ignore[untyped-decorator]
    # Triton would compile again whenever the alignment of one of these changed.
    do_not_specialize=[
        "key_scales",
        "value_scales",
        "tiles",
        "members",
        "positions",
        "part_starts",
        "page_tables",
        "sinks",
        "has_sinks",
        "is_first",
    ]
)
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    part_starts: tl.tensor,
    page_tables: tl.tensor,
    scale_log2: tl.tensor,
    sinks: tl.tensor,
    has_sinks: tl.tensor,
    is_first: tl.tensor,
    WINDOW: tl.constexpr,
    NO_SCORE: tl.constexpr,
    LOG2_E: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    IS_INT8: tl.constexpr,
    NARROWS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A layer's first launch waits for its queries and KV. The second then runs beside the first.

    With IN_PAIRS, 8-bit values are loaded as int16, since the tensor cores take them transposed
    and the GPU transposes only 16-bit elements. Even and odd elements then have a matmul each.
    """
    kv_head = tl.program_id(0)
    if is_first == 0:
        launch_order.let_next_start(EARLY)
    # What the compiler would hoist out of this loop takes registers from the loop over keys.
    count = tl.load(tiles)
    for index in dynamic_range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        tile = tiles + 1 + index * FIELDS
        page_table = page_tables + tl.load(tile)
        start = tl.load(tile + 3)
        clear = tl.load(tile + 4)
        stop = tl.load(tile + 5)
        part_index = tl.load(tile + 6)
        is_part = tl.load(tile + 7) != 0
        score_scale, value_scale = tl.full([ROWS], scale_log2, tl.float32), 1.0
        if keys.dtype.element_ty == tl.float8e4nv:
            score_scale *= tl.load(key_scales + kv_head)
            value_scale = tl.load(value_scales + kv_head)

        token, head, _ = find_rows(tile, members, tl.arange(0, ROWS), GROUP)
        position = tl.load(positions + token)
        seen = tl.minimum(position + 1, stop)
        if WINDOW is not None:
            window_start = position + 1 - WINDOW
            last_window_start = tl.max(window_start, 0)
        takes_sink = head < tl.where(part_index == 0, KV_HEADS * GROUP * has_sinks, 0)
        sink = tl.load(sinks + head, mask=takes_sink, other=NO_SCORE)
        # Page numbers are loaded a block ahead, so that all of Triton's stages go to the KV.
        next_page = tl.load(page_table + _read_positions(start, stop, KEYS) // PAGE_TOKENS)

        if is_first != 0:
            launch_order.follow(EARLY)
        dims = tl.arange(0, DIMS)[None, :]
        in_head = dims < HEAD_DIM
        row_starts = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * HEAD_DIM
        query = tl.load(queries + row_starts[:, None] + dims, in_head, 0.0, cache_modifier=".cg")
        if NARROWS:
            query, unit = narrow_queries(query)
            score_scale *= unit

        # The softmax starts with one score that has no value. In a token's first part that is its
        # sink. Otherwise it is so low that any key, in this part or another, leaves it no weight.
        # The peak starts below it, which leaves the keys' weights more of float16's range.
        peak = tl.maximum(sink, NO_SCORE) * LOG2_E - 8
        totals = tl.full([ROWS, KEYS if ROWS == 16 else 1], 0.0, tl.float32)
        totals += 2.0**8 / totals.shape[1]
        weighted = tl.full([ROWS, DIMS // 2 if IN_PAIRS else DIMS], 0.0, tl.float32)
        odd_weighted = weighted
        for block in dynamic_range(start, stop, KEYS):
            page = next_page.to(tl.uint32).to(tl.int64)
            next_positions = _read_positions(block + KEYS, stop, KEYS)
            next_page = tl.load(page_table + next_positions // PAGE_TOKENS)
            in_page = _read_positions(block, stop, KEYS) % PAGE_TOKENS * KV_HEADS + kv_head
            kv_starts = page * PAGE_STRIDE + in_page * HEAD_DIM
            key = widen(tl.load(keys + kv_starts[:, None] + dims, in_head, 0.0), query.dtype)
            if IN_PAIRS:
                pair_starts = page * (PAGE_STRIDE // 2) + in_page * (HEAD_DIM // 2)
                pair_dims = tl.arange(0, DIMS // 2)[None, :]
                source = values.to(tl.pointer_type(tl.int16)) + pair_starts[:, None] + pair_dims
                pairs = tl.load(source, pair_dims < HEAD_DIM // 2, 0)
                value, odd_value = widen_pairs(pairs, values.dtype.element_ty)
            else:
                value = tl.load(values + kv_starts[:, None] + dims, in_head, 0.0)
                value = widen(value, query.dtype)

            # "ieee" keeps float32 from being rounded to TF32, and has no effect on 16-bit operands.
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if IS_INT8:
                scale_offsets = page * (PAGE_STRIDE // 4) + in_page
                token_scales = tl.load(value_scales + scale_offsets)[None, :]
                scores *= score_scale[:, None] * tl.load(key_scales + scale_offsets)[None, :]
            key_position = block + tl.arange(0, KEYS)[None, :]
            if block + KEYS > clear:
                scores = tl.where(key_position < seen[:, None], scores, float("-inf"))
            if WINDOW is not None:  # noqa: SIM102 (decided at compile time)
                if block < last_window_start:
                    scores = tl.where(key_position >= window_start[:, None], scores, float("-inf"))
            if IS_INT8:
                # A value's scale goes into its weight, so the peak is that of their product.
                new_peak = tl.maximum(peak, tl.max(scores + _rough_log2(token_scales), 1))
            else:
                new_peak = tl.maximum(peak, tl.max(scores, 1) * score_scale)
                scores *= score_scale[:, None]
            decay = tl.exp2(peak - new_peak)[:, None]
            weights = tl.exp2(scores - new_peak[:, None])
            peak = new_peak
            # A small tile's keys are spread over its warps, which add up their totals at the end.
            totals = totals * decay + (weights if ROWS == 16 else tl.sum(weights, 1)[:, None])
            if IS_INT8:
                weights *= token_scales
            weights = weights.to(query.dtype)
            weighted = tl.dot(weights, value, weighted * decay, input_precision="ieee")
            if IN_PAIRS:
                odd_weighted = tl.dot(weights, odd_value, odd_weighted * decay)

        total = tl.sum(totals, 1)
        if IN_PAIRS:
            weighted = tl.interleave(weighted, odd_weighted)
        result = weighted * (value_scale / total)[:, None]
        # Finding the rows again is cheaper than keeping them in registers through the loop.
        token, head, is_row = find_rows(tile, members, tl.arange(0, ROWS), GROUP)
        stored = is_row[:, None] & in_head
        if is_part:
            part = tl.load(part_starts + token) + part_index
            part_head = part.to(tl.int64) * (KV_HEADS * GROUP) + head
            tl.store(parts + part_head[:, None] * HEAD_DIM + dims, result, mask=stored)
            tl.store(log_totals + part_head, peak + tl.log2(total), mask=is_row)
        else:
            target = output + (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * HEAD_DIM
            tl.store(target[:, None] + dims, result.to(output.dtype.element_ty), mask=stored)
    if tl.program_id(1) == 0:  # so that this launch never ends before the one before it
        launch_order.follow(EARLY)


@triton.jit  # type: ignore[untyped-decorator]
def find_rows(
    tile: tl.tensor, members: tl.tensor, offsets: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's token and query head, and whether the tile has it. Spare rows repeat a token."""
    rows = tl.load(tile + 1) + offsets
    end_row = tl.load(tile + 2)
    token = tl.load(members + tl.minimum(rows, end_row - 1).to(tl.uint32) // GROUP)
    head = tl.program_id(0) * GROUP + (rows.to(tl.uint32) % GROUP).to(tl.int32)
    return token, head, rows < end_row


@triton.jit  # type: ignore[untyped-decorator]
def _read_positions(block: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The last key stands in for any leftovers: a weight of zero would not cancel their NaN."""
    return tl.minimum(block + tl.arange(0, KEYS), stop - 1).to(tl.uint32)


@triton.jit  # type: ignore[untyped-decorator]
def _rough_log2(x: tl.tensor) -> tl.tensor:
    """Within 0.09, for a positive float32."""
    return x.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127
