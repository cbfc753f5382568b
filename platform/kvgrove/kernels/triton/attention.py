"""Causal attention over pages, for prompt chunks and decodes in one batch.

A program takes one KV head and one tile of a sequence's rows. Rows are (token, query head of the
group) pairs, so a decode's heads share one read of the KV and still make a matrix product:

    group of 3:  row  0    1    2    3    4    5    6   ...
                      t0h0 t0h1 t0h2 t1h0 t1h1 t1h2 t2h0
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.interface import Batch, KVShape

MAX_HEAD_DIM = 256  # wider tiles do not fit in shared memory
_MIN_DOT = 16  # the shortest side that tl.dot takes


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


def tilings(shape: KVShape, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """For sequences that fit one small tile, and for the rest. Each is compiled once."""
    wide = shape.head_dim > 128
    if dtype == torch.float32:  # no tensor cores, so the operands live in registers
        return Tiling(16, 16, 8, 2), Tiling(32, 16, 8, 2)
    keys = 32 if wide else 64
    return Tiling(16, keys, 4, 2), Tiling(64, keys, 8 if wide else 4, 2)


class PagedAttention:
    """A step's tiles and page tables, uploaded once for all layers."""

    def __init__(
        self, batch: Batch, shape: KVShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape = shape
        self._page_tables = torch.from_numpy(batch.page_tables).to(device).contiguous()
        self._launches: list[tuple[Tiling, Tensor]] = []
        tokens = np.diff(batch.query_starts)
        rows = tokens * (shape.heads // shape.kv_heads)
        small, large = tilings(shape, dtype)
        for tiling, chosen in ((small, rows <= small.rows), (large, rows > small.rows)):
            counts = np.where(chosen, -(-rows // tiling.rows), 0)
            sequence = np.repeat(np.arange(len(rows)), counts)
            if not len(sequence):
                continue
            ordinal = np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]
            fields = (
                sequence,
                batch.query_starts[sequence],
                tokens[sequence],
                batch.context_tokens[sequence],
                ordinal * tiling.rows,
            )
            tiles = np.stack(fields, axis=1).astype(np.int32)
            self._launches.append((tiling, torch.from_numpy(tiles).to(device)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """queries [T, H, D] over one layer's keys and values [slots, KH, D] -> [T, H, D]."""
        shape = self._shape
        queries = queries.contiguous()
        output = torch.empty_like(queries)
        for tiling, tiles in self._launches:
            _attend[len(tiles), shape.kv_heads](
                queries,
                keys,
                values,
                output,
                tiles,
                self._page_tables,
                self._page_tables.shape[1],
                math.log2(math.e) / math.sqrt(shape.head_dim),
                KV_HEADS=shape.kv_heads,
                GROUP=shape.heads // shape.kv_heads,
                HEAD_DIM=shape.head_dim,
                PAGE_TOKENS=shape.page_tokens,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                DIMS=max(_MIN_DOT, 1 << (shape.head_dim - 1).bit_length()),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                enable_fp_fusion=True,
            )
        return output


def _count(start: int, end: tl.tensor, step: int) -> Iterator[int]:
    while end > start:
        yield start
        start += step


# With NumPy 2.4, the interpreter of Triton 3.6 cannot make a loop bound of a loaded value.
_range = _count if triton.knobs.runtime.interpret else tl.range


# Triton would compile again whenever one of these became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["tiles", "page_tables", "table_width"])  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    page_tables: tl.tensor,
    table_width: tl.tensor,
    scale_log2: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * 5
    kv_head = tl.program_id(1)
    page_table = page_tables + tl.load(tile).to(tl.int64) * table_width
    first_token = tl.load(tile + 1).to(tl.int64)
    tokens = tl.load(tile + 2)
    context = tl.load(tile + 3)
    first_row = tl.load(tile + 4)

    rows = first_row + tl.arange(0, ROWS)
    token = rows // GROUP
    position = context - tokens + token
    dims = tl.arange(0, DIMS)
    in_head = dims[None, :] < HEAD_DIM
    head = ((first_token + token) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    row_offsets = head[:, None] * HEAD_DIM + dims[None, :]
    row_mask = (token < tokens)[:, None] & in_head
    query = tl.load(queries + row_offsets, mask=row_mask, other=0.0)

    # Every row sees key 0, so its peak is finite from the first block on.
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    end = context - tokens + tl.minimum(tokens, (first_row + ROWS - 1) // GROUP + 1)
    for start in _range(0, end, KEYS):
        key_position = start + tl.arange(0, KEYS)
        # Leftovers are never loaded: a weight of zero would not cancel a NaN.
        present = key_position < end
        page = tl.load(page_table + key_position // PAGE_TOKENS, mask=present, other=0)
        slot = page.to(tl.int64) * PAGE_TOKENS + key_position % PAGE_TOKENS
        kv_offsets = (slot * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims[None, :]
        kv_mask = present[:, None] & in_head
        key = tl.load(keys + kv_offsets, mask=kv_mask, other=0.0)
        value = tl.load(values + kv_offsets, mask=kv_mask, other=0.0)

        # "ieee" keeps float32 from being rounded to TF32, and has no effect on 16-bit operands.
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale_log2
        scores = tl.where(key_position[None, :] <= position[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak

    result = weighted / total[:, None]
    tl.store(output + row_offsets, result.to(output.dtype.element_ty), mask=row_mask)
