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
    floats,
)
from kvgrove.kernels.cpu.pieces import TILE_TOKENS, cut_into_pieces
from kvgrove.kernels.formats import Fp8KV, Int8KV
from kvgrove.kernels.interface import Attention, Batch, HeadNorm, KVPool, KVShape, Rotary
from kvgrove.kernels.reference import rotate_int8_keys, rotate_stored_keys

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def value_dim(shape: KVShape) -> int:
    return shape.head_dim + -shape.head_dim % STRIP_COLUMNS


def tile_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    scale_bytes = 2 * torch.float32.itemsize if isinstance(shape.format, Int8KV) else 0
    return TILE_TOKENS * ((shape.key_dim + value_dim(shape)) * dtype.itemsize + scale_bytes)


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
    def __init__(
        self, library: Library, shape: KVShape, memory: Tensor, dtype: torch.dtype, format: int
    ) -> None:
        """`format` is the number of `dtype` in abi.h."""
        if shape.page_tokens % TILE_TOKENS:
            raise ValueError(f"a page of {shape.page_tokens} tokens is not whole tiles")
        self.library = library
        self.shape = shape
        self.pages = len(memory)
        self._dtype = dtype
        page_tiles = shape.page_tokens // TILE_TOKENS
        # As 16-bit floats, torch would gather from and scatter to a float32 copy of the whole pool.
        elements = memory.view(_INTEGERS_BY_SIZE[dtype.itemsize])
        by_page = torch.unflatten(elements, 1, (shape.layers * shape.kv_heads, page_tiles, -1))
        self._tiles = by_page.transpose(0, 1)  # [layers * KH, pages, page's tiles, tile's values]
        self._places = self._places_in_tile()
        fields = {
            "data": address(memory),
            "page_stride": memory.stride(0),
            "format": format,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "key_dim": shape.key_dim,
            "value_dim": value_dim(shape),
            "page_tiles": page_tiles,
            "tile_bytes": tile_bytes(shape, dtype),
            "window": shape.window or 0,
        }
        self.layout = ffi().new("PoolLayout *", fields)
        if isinstance(shape.format, Fp8KV):
            self._scales = shape.format.stacked_scales()  # keeps the memory alive
            self.layout.key_scales, self.layout.value_scales = (
                floats(part, shape.layers * shape.kv_heads) for part in self._scales
            )
        if isinstance(shape.format, Int8KV):
            values = shape.layers * shape.kv_heads * shape.head_dim
            self.layout.key_smoothing = floats(shape.format.key_smoothing, values)

    def arrangement(self) -> str:
        return f"{self._dtype}: by layer, head and tile, at {self._places.tolist()}"

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        moved = self._tiles[self._index_of(sources)].contiguous()
        self._rotate_keys(moved, rotation)
        self._tiles[self._index_of(targets)] = moved

    def attention(self, batch: Batch) -> Attention:
        return CpuAttention(self, batch)

    def _index_of(self, slots: NDArray[np.int64]) -> tuple[slice, Tensor, Tensor, Tensor]:
        """Selects [layers * KH, slots, `_places_in_tile`]."""
        pages, offsets = map(torch.from_numpy, np.divmod(slots, self.shape.page_tokens))
        places = self._places[offsets % TILE_TOKENS]
        return slice(None), pages[:, None], offsets[:, None] // TILE_TOKENS, places

    def _rotate_keys(self, moved: Tensor, rotation: Rotary) -> None:
        heads = moved.view(self._dtype).view(self.shape.layers, -1, 2, self.shape.head_dim)
        rotate_stored_keys(heads[:, :, 0], rotation)

    def _places_in_tile(self) -> Tensor:
        """[tile's tokens, 2 D]: where each element of a key, and then of its value, is stored."""

        def in_panel(row: Tensor, column: Tensor) -> Tensor:
            if self._dtype == torch.bfloat16:  # two rows are interleaved
                return row // 2 * 2 * PANEL_COLUMNS + column * 2 + row % 2
            return row * PANEL_COLUMNS + column

        head_dim = self.shape.head_dim
        token, element = torch.arange(TILE_TOKENS)[:, None], torch.arange(head_dim)
        value_panels = TILE_TOKENS * (head_dim + element // PANEL_COLUMNS * PANEL_COLUMNS)
        values = value_panels + in_panel(token, element % PANEL_COLUMNS)
        return torch.cat((in_panel(element, token), values), dim=1)


class CpuInt8Pool(CpuPool):
    """In the tiles of native/int8_kv.h."""

    def _rotate_keys(self, moved: Tensor, rotation: Rotary) -> None:
        shape, sign_bit = self.shape, -128  # flipping it adds or takes away 128
        heads = moved.view(shape.layers, -1, moved.shape[2])
        keys, scale_bytes = heads[:, :, : shape.key_dim], heads[:, :, -8:-4]
        scales = scale_bytes.contiguous().view(torch.float32)[:, :, 0]
        integers, scales = rotate_int8_keys(keys ^ sign_bit, scales, shape.head_dim, rotation)
        keys.copy_(integers ^ sign_bit)
        scale_bytes.copy_(scales[:, :, None].view(torch.int8))

    def _places_in_tile(self) -> Tensor:
        """For each token, the bytes of its key, its value, the key's scale and the value's."""
        shape, token = self.shape, torch.arange(TILE_TOKENS)[:, None]
        line_bytes = 4 * PANEL_COLUMNS
        element = torch.arange(shape.key_dim)
        block, byte, quad = element // 64, element % 64 // 16, element % 16
        keys = (16 * block + quad) * line_bytes + 4 * token + byte

        element = torch.arange(shape.head_dim)
        line = shape.key_dim // 4 + element // PANEL_COLUMNS * 4 + token // 4
        in_quad = token % 2 * 2 + token // 2 % 2
        values = line * line_bytes + element % PANEL_COLUMNS * 4 + in_quad

        scales = TILE_TOKENS * (shape.key_dim + value_dim(shape)) + 4 * token + torch.arange(4)
        return torch.cat((keys, values, scales, scales + line_bytes), dim=1)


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
