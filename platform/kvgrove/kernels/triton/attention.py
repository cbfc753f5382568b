"""Causal attention over pages: one kernel for the tiles of tiles.py, and one to merge parts."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.triton.device import dynamic_range, has_ample_shared_memory
from kvgrove.kernels.triton.layer import LayerKV, padded
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Tiling
from kvgrove.kernels.triton.work_list import WorkList

MAX_HEAD_DIM = 512  # wider tiles do not fit in shared memory
_MIN_DOT = 16  # the shortest side that tl.dot takes
_MAX_GRID_Y = 65535
_PARTS_AT_ONCE = 16
_NO_SCORE = -1e30  # finite, since a window may hide a whole block from a row


def tilings(shape: KVShape, dtype: torch.dtype, processors: int) -> tuple[Tiling, Tiling]:
    """The small and the large one, for a GPU with this many multiprocessors."""
    many, few = (-(-programs * processors // shape.kv_heads) for programs in (3, 2))
    if dtype == torch.float32:  # no tensor cores, so the operands live in registers
        large_rows = 16 if shape.head_dim > 256 else 32
        return Tiling(16, 16, 8, 1, 128, many), Tiling(large_rows, 16, 8, 1, 256, few)
    # A key's address is itself loaded, so Triton shares the stages out: five fetch the page
    # numbers two blocks ahead of the KV, and the KV two ahead of the matmuls.
    if shape.head_dim > 256:
        keys = 32 if has_ample_shared_memory() else 16
        return Tiling(16, keys, 8, 3, 128, many), Tiling(32, keys, 8, 3, 256, few)
    if shape.head_dim > 128:
        return Tiling(16, 32, 4, 3, 128, many), Tiling(64, 32, 8, 3, 256, few)
    large_stages = 5 if has_ample_shared_memory() else 3
    return Tiling(16, 64, 4, 5, 128, many), Tiling(128, 64, 8, large_stages, 256, few)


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
    dims = max(_MIN_DOT, padded(shape.key_dim))
    for (tiling, count), tiles in zip(launches.tiles, work.tiles, strict=True):
        if not count:
            continue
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
            WINDOW=shape.window,
            NO_SCORE=_NO_SCORE,
            LOG2_E=math.log2(math.e),
            KV_HEADS=shape.kv_heads,
            GROUP=shape.heads // shape.kv_heads,
            HEAD_DIM=shape.key_dim,
            PAGE_TOKENS=shape.page_tokens,
            PAGE_STRIDE=kv.keys.stride(0),
            IS_INT8=kv.keys.dtype == torch.int8,
            FIELDS=TILE_FIELDS,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            DIMS=dims,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
    if launches.merged_tokens:
        _merge[launches.merged_tokens, shape.heads](
            parts,
            log_totals,
            output,
            work.merges,
            work.part_starts,
            HEADS=shape.heads,
            HEAD_DIM=shape.key_dim,
            PARTS=_PARTS_AT_ONCE,
            DIMS=dims,
            num_warps=2,
            enable_fp_fusion=True,
        )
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
    WINDOW: tl.constexpr,
    NO_SCORE: tl.constexpr,
    LOG2_E: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    IS_INT8: tl.constexpr,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    for index in dynamic_range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        tile = tiles + 1 + index * FIELDS
        page_table = page_tables + tl.load(tile)
        rows = tl.load(tile + 1) + tl.arange(0, ROWS)
        end_row = tl.load(tile + 2)
        start = tl.load(tile + 3)
        clear = tl.load(tile + 4)
        stop = tl.load(tile + 5)
        part_index = tl.load(tile + 6)
        score_scale, value_scale = scale_log2, 1.0
        if not IS_INT8:
            score_scale *= tl.load(key_scales + kv_head)
            value_scale = tl.load(value_scales + kv_head)

        # Spare rows repeat the last member, and are not stored.
        token = tl.load(members + tl.minimum(rows, end_row - 1) // GROUP)
        position = tl.load(positions + token)
        seen = tl.minimum(position + 1, stop)
        if WINDOW is not None:
            window_start = position + 1 - WINDOW
            last_window_start = tl.max(window_start, 0)
        head = kv_head * GROUP + rows % GROUP
        dims = tl.arange(0, DIMS)[None, :]
        in_head = dims < HEAD_DIM
        row_starts = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * HEAD_DIM
        query = tl.load(queries + row_starts[:, None] + dims, mask=in_head, other=0.0)

        # The softmax starts with one score that has no value. In a token's first part that is its
        # sink. Otherwise it is so low that any key, in this part or another, leaves it no weight.
        takes_sink = rows < tl.where(part_index == 0, end_row * has_sinks, 0)
        sink = tl.load(sinks + head, mask=takes_sink, other=NO_SCORE)
        peak = tl.maximum(sink, NO_SCORE) * LOG2_E
        total = tl.full([ROWS], 1.0, tl.float32)
        weighted = tl.full([ROWS, DIMS], 0.0, tl.float32)
        for block in dynamic_range(start, stop, KEYS):
            key_position = block + tl.arange(0, KEYS)
            # Leftovers are never loaded: a weight of zero would not cancel a NaN.
            present = key_position < stop
            page = tl.load(page_table + key_position // PAGE_TOKENS, mask=present, other=0)
            in_page = key_position % PAGE_TOKENS * KV_HEADS + kv_head
            kv_offsets = (page.to(tl.int64) * PAGE_STRIDE + in_page * HEAD_DIM)[:, None] + dims
            kv_mask = present[:, None] & in_head
            # Every e4m3 and int8 is exact in the queries' type.
            key = tl.load(keys + kv_offsets, mask=kv_mask, other=0.0).to(query.dtype)
            value = tl.load(values + kv_offsets, mask=kv_mask, other=0.0).to(query.dtype)

            # "ieee" keeps float32 from being rounded to TF32, and has no effect on 16-bit operands.
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if IS_INT8:
                scale_offsets = page.to(tl.int64) * (PAGE_STRIDE // 4) + in_page
                scores *= tl.load(key_scales + scale_offsets, mask=present, other=0.0)[None, :]
                token_scales = tl.load(value_scales + scale_offsets, mask=present, other=0.0)
                value = (value * token_scales[:, None]).to(query.dtype)
            if block + KEYS > clear:
                scores = tl.where(key_position[None, :] < seen[:, None], scores, float("-inf"))
            if WINDOW is not None:  # noqa: SIM102 (decided at compile time)
                if block < last_window_start:
                    in_window = key_position[None, :] >= window_start[:, None]
                    scores = tl.where(in_window, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * score_scale)
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores * score_scale - new_peak[:, None])
            total = total * decay + tl.sum(weights, 1)
            weighted = tl.dot(
                weights.to(query.dtype), value, weighted * decay[:, None], input_precision="ieee"
            )
            peak = new_peak

        result = weighted * (value_scale / total)[:, None]
        stored = (rows < end_row)[:, None] & in_head
        if tl.load(tile + 7) != 0:
            part = tl.load(part_starts + token) + part_index
            part_head = part.to(tl.int64) * (KV_HEADS * GROUP) + head
            tl.store(parts + part_head[:, None] * HEAD_DIM + dims, result, mask=stored)
            tl.store(log_totals + part_head, peak + tl.log2(total), mask=rows < end_row)
        else:
            tl.store(output + row_starts[:, None] + dims, result.to(query.dtype), mask=stored)


@triton.jit(do_not_specialize=["merges", "part_starts"])  # type: ignore[untyped-decorator]
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    merges: tl.tensor,
    part_starts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    if tl.program_id(0) < tl.load(merges):
        token = tl.load(merges + 1 + tl.program_id(0))
        head = tl.program_id(1)
        end = tl.load(part_starts + token + 1)
        dims = tl.arange(0, DIMS)
        in_head = dims < HEAD_DIM

        peak = tl.full([], float("-inf"), tl.float32)
        totals = tl.full([PARTS], 0.0, tl.float32)
        weighted = tl.full([PARTS, DIMS], 0.0, tl.float32)
        for first in dynamic_range(tl.load(part_starts + token), end, PARTS):
            part = first + tl.arange(0, PARTS)
            part_head = part.to(tl.int64) * HEADS + head
            log_total = tl.load(log_totals + part_head, mask=part < end, other=float("-inf"))
            results = tl.load(
                parts + part_head[:, None] * HEAD_DIM + dims[None, :],
                mask=(part < end)[:, None] & in_head[None, :],
                other=0.0,
            )
            new_peak = tl.maximum(peak, tl.max(log_total, 0))
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(log_total - new_peak)
            totals = totals * decay + weights
            weighted = weighted * decay + results * weights[:, None]
            peak = new_peak

        result = tl.sum(weighted, 0) / tl.sum(totals, 0)
        target = output + (token.to(tl.int64) * HEADS + head) * HEAD_DIM + dims
        tl.store(target, result.to(output.dtype.element_ty), mask=in_head)
