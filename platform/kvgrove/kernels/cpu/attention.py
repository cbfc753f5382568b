"""The KV pool in the layout of native/pool.h, and attention over it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.cpu.library import (
    PANEL_COLUMNS,
    STRIP_COLUMNS,
    Library,
    address,
    ffi,
    float_format,
    floats,
)
from kvgrove.kernels.cpu.memory import HUGE_PAGE_BYTES, Frontier, map_bytes
from kvgrove.kernels.cpu.pieces import TILE_TOKENS, cut_into_pieces
from kvgrove.kernels.formats import Fp8KV
from kvgrove.kernels.interface import Attention, Batch, HeadNorm, KVPool, KVShape, Rotary
from kvgrove.kernels.reference import rotate_stored_keys

_READY_TOKENS = 16_384  # an idle pool is made resident this far beyond what has been used
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def value_dim(shape: KVShape) -> int:
    return shape.head_dim + -shape.head_dim % STRIP_COLUMNS


def page_values(shape: KVShape) -> int:
    return shape.layers * shape.kv_heads * shape.page_tokens * (shape.head_dim + value_dim(shape))


def _places_in_tile(shape: KVShape, dtype: torch.dtype) -> Tensor:
    """[tile's tokens, 2 D]: where each element of a key, and then of its value, is stored."""

    def in_panel(row: Tensor, column: Tensor) -> Tensor:
        if dtype == torch.bfloat16:  # two rows are interleaved
            return row // 2 * 2 * PANEL_COLUMNS + column * 2 + row % 2
        return row * PANEL_COLUMNS + column

    token, element = torch.arange(TILE_TOKENS)[:, None], torch.arange(shape.head_dim)
    value_panels = TILE_TOKENS * (shape.head_dim + element // PANEL_COLUMNS * PANEL_COLUMNS)
    values = value_panels + in_panel(token, element % PANEL_COLUMNS)
    return torch.cat((in_panel(element, token), values), dim=1)


def head_norm_fields(norm: HeadNorm | None) -> dict[str, Any]:
    """The fields of abi.h's HeadNorm."""
    if norm is None:
        return {}
    head_dim = len(norm.key_weight)
    return {
        "query_weight": floats(norm.query_weight, head_dim),
        "key_weight": floats(norm.key_weight, head_dim),
        "eps": norm.eps,
        "norms_values": norm.norms_values,
    }


def rotary_fields(rotary: Rotary, tokens: int) -> dict[str, Any]:
    """The fields of abi.h's Rotary."""
    pairs = rotary.cos.shape[1]
    return {
        "cos": floats(rotary.cos, tokens * pairs),
        "sin": floats(rotary.sin, tokens * pairs),
        "query_scales": floats(rotary.query_scales, tokens),
        "pairs": pairs,
    }


class CpuPool(KVPool):
    def __init__(self, library: Library, shape: KVShape, pages: int, dtype: torch.dtype) -> None:
        if shape.page_tokens % TILE_TOKENS:
            raise ValueError(f"a page of {shape.page_tokens} tokens is not whole tiles")
        self.library = library
        self.shape = shape
        self.pages = pages
        memory = map_bytes(pages * page_values(shape) * dtype.itemsize)
        self._data = memory.view(shape.layers * shape.kv_heads, pages, -1)
        self._frontier = Frontier(self._data.flatten(1))
        self._slot_bytes = self._data.shape[2] // shape.page_tokens  # in one row of the frontier
        self._used_slots = 0
        self._dtype = dtype
        # As 16-bit floats, torch would gather from and scatter to a float32 copy of the whole pool.
        self._elements = memory.view(_INTEGERS_BY_SIZE[dtype.itemsize]).view(len(self._data), -1)
        self._places = _places_in_tile(shape, dtype)
        page_tiles = shape.page_tokens // TILE_TOKENS
        fields = {
            "data": address(memory),
            "tiles": pages * page_tiles,
            "format": float_format(library, dtype),
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "value_dim": value_dim(shape),
            "page_tiles": page_tiles,
            "window": shape.window or 0,
        }
        self.layout = ffi().new("PoolLayout *", fields)
        if isinstance(shape.format, Fp8KV):
            self._scales = shape.format.stacked_scales()  # keeps the memory alive
            self.layout.key_scales, self.layout.value_scales = (
                floats(part, shape.layers * shape.kv_heads) for part in self._scales
            )

    def paged(self) -> Tensor:
        return self._data

    def arrangement(self) -> str:
        return f"{self._dtype}: by layer, head and tile, at {self._places.tolist()}"

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        if source != target:
            # Attention ignores the slots past `tokens`.
            self._data[:, target] = self._data[:, source]

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        source_places = self._places_of(sources)
        moved = self._elements.gather(1, source_places)
        heads = moved.view(self._dtype).view(self.shape.layers, -1, 2, self.shape.head_dim)
        rotate_stored_keys(heads[:, :, 0], rotation)
        self._elements.scatter_(1, self._places_of(targets), moved)

    def _places_of(self, slots: NDArray[np.int64]) -> Tensor:
        """[layers * KH, slots * 2 * D]: the key and then the value of each slot."""
        tiles, offsets = map(torch.from_numpy, np.divmod(slots, TILE_TOKENS))
        tile_values = TILE_TOKENS * (self.shape.head_dim + value_dim(self.shape))
        places = tiles[:, None] * tile_values + self._places[offsets]
        return places.flatten().expand(len(self._elements), -1)

    def attention(self, batch: Batch) -> Attention:
        self._used_slots = max(self._used_slots, int(batch.slots.max()))
        if len(batch.slots) > len(batch.context_tokens):  # a step of decodes is too short for it
            written_bytes = len(batch.slots) * self._slot_bytes * len(self._data)
            ahead_bytes = self._used_slots * self._slot_bytes + HUGE_PAGE_BYTES
            self._frontier.advance(ahead_bytes, 2 * written_bytes)
        return CpuAttention(self, batch)

    def prepare(self) -> bool:
        ahead_bytes = (self._used_slots + _READY_TOKENS) * self._slot_bytes
        return self._frontier.advance(ahead_bytes, HUGE_PAGE_BYTES)


class CpuAttention(Attention):
    def __init__(self, pool: CpuPool, batch: Batch) -> None:
        if not 0 <= batch.page_tables.min() <= batch.page_tables.max() < pool.pages:
            raise ValueError(f"a page table points outside the pool of {pool.pages} pages")
        # The native side holds only addresses, so these attributes keep the memory alive.
        self.pool = pool
        self._batch = batch
        self._pieces = pieces = cut_into_pieces(batch, pool.shape, torch.get_num_threads())
        array = ffi().from_buffer
        fields = {
            "pieces": array("Piece[]", pieces.pieces),
            "entry_tokens": array("int32_t[]", pieces.entry_tokens),
            "token_entries": array("int32_t[]", pieces.token_entries),
            "token_starts": array("int32_t[]", pieces.token_starts),
            "positions": array("int32_t[]", batch.positions),
            "slots": array("int64_t[]", batch.slots),
            "page_tables": array("int32_t[]", batch.page_tables),
            "piece_count": len(pieces.pieces),
            "tokens": len(batch.positions),
            "table_width": batch.page_tables.shape[1],
        }
        self.layout = ffi().new("Step *", fields)
        self.tokens = len(batch.positions)

    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        shape, tokens = self.pool.shape, self.tokens
        dim = shape.head_dim
        if norm is not None and len(norm.key_weight) != dim:
            raise ValueError(f"expected a norm of {dim} values, got {len(norm.key_weight)}")
        if rotary.cos.shape[1] != shape.rotary_pairs:
            raise ValueError(f"expected {shape.rotary_pairs} angles, got {rotary.cos.shape[1]}")
        heads = shape.heads if layer is None else shape.heads + 2 * shape.kv_heads
        queries = qkv.new_empty(tokens, shape.heads, dim)
        self.pool.library.kvgrove_rotate_and_write(
            self.pool.layout,
            self.layout,
            -1 if layer is None else layer,
            floats(qkv, tokens * heads * dim),
            ffi().new("Rotary *", rotary_fields(rotary, tokens)),
            ffi().new("HeadNorm *", head_norm_fields(norm)),
            address(queries),
        )
        return queries

    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        width = self.pool.shape.heads * self.pool.shape.head_dim
        out = queries.new_empty(self.tokens, width)
        self.pool.library.kvgrove_attend(
            self.pool.layout,
            self.layout,
            layer,
            floats(queries, self.tokens * width),
            scale,
            floats(sinks, self.pool.shape.heads),
            address(out),
        )
        return out
