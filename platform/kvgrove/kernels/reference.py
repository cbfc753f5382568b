"""The back end that defines what each operation means, in plain torch on any device."""

import copy
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels.formats import DENSE, FP8, FP8_MAX, Fp8KV, Int8, WeightFormat
from kvgrove.kernels.int8 import ReferenceInt8Matrix
from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    FixedAttention,
    HeadNorm,
    KVPool,
    KVShape,
    Linear,
    Rotary,
    Vocabulary,
)
from kvgrove.kernels.transfers import upload

# Attention holds the scores of this many queries against this many keys at a time.
BLOCK_TOKENS = 512


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        if isinstance(format, Int8):
            return ReferenceInt8Matrix(weight, bias, self.dtype).multiply
        bias = None if bias is None else self._own(bias)
        return partial(functional.linear, weight=self._own(weight), bias=bias)

    def gated_linear(
        self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE
    ) -> Linear:
        project = self.linear(weight, bias, format)

        def gated(x: Tensor) -> Tensor:
            gate, up = project(x).chunk(2, dim=1)
            return functional.silu(gate).mul_(up)

        return gated

    def vocabulary(self, weight: Tensor, format: WeightFormat = DENSE) -> Vocabulary:
        if isinstance(format, Int8):
            return ReferenceInt8Matrix(weight, None, self.dtype)
        return ReferenceVocabulary(self._own(weight))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual.add_(update)
        return _rms_norm(residual, weight, eps)

    def kv_pool(self, shape: KVShape, pages: int) -> KVPool:
        return ReferencePool(shape, pages, self.device, self.dtype)

    def _own(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)


class ReferenceVocabulary(Vocabulary):
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._weight.index_select(0, token_ids.to(self._weight.device))

    def logits(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight).float()


class ReferencePool(KVPool):
    def __init__(
        self, shape: KVShape, pages: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`dtype` is that of the activations, and of the storage unless the shape asks for fp8."""
        self.shape = shape
        self.dtype = dtype
        self.scales: Tensor | None = None  # [2, layers, KH], float32: of keys, then of values
        if isinstance(shape.format, Fp8KV):
            self.scales = shape.format.stacked_scales().to(device)
        self.storage = torch.empty(
            (2, shape.layers, pages * shape.page_tokens, shape.kv_heads, shape.head_dim),
            device=device,
            dtype=dtype if self.scales is None else FP8,
        )
        self.keys = self.storage[0].unbind()  # by layer: [slots, KH, D]
        self.values = self.storage[1].unbind()

    def _paged(self) -> Tensor:
        pages = self.storage.shape[2] // self.shape.page_tokens
        return self.storage.view(torch.uint8).view(2 * self.shape.layers, pages, -1)

    def _arrangement(self) -> str:
        return f"{self.storage.dtype}: keys then values, by layer, slot, head and element"

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        if source != target:
            pages = torch.unflatten(indexable(self.storage), 2, (-1, self.shape.page_tokens))
            pages[:, :, target, :tokens] = pages[:, :, source, :tokens]

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        storage = indexable(self.storage)
        moved = storage.index_select(2, upload(sources, storage.device))
        rotate_stored_keys(moved[0].view(self.storage.dtype).flatten(1, 2), rotation)
        storage.index_copy_(2, upload(targets, storage.device), moved)

    def attention(self, batch: Batch) -> Attention:
        return ReferenceAttention(self, batch)

    def fixed_attention(self, rows: int, table_pages: int) -> FixedAttention | None:
        # Its launches depend on the contexts' lengths, so a GPU could not replay them.
        on_host = self.storage.device.type == "cpu"
        return ReferenceFixedAttention(self, rows, table_pages) if on_host else None

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for part, heads in enumerate((keys, values)):
            if self.scales is not None:
                heads = to_fp8(heads.float() / self.scales[part, layer, :, None])
            indexable(self.storage[part, layer]).index_copy_(0, slots, indexable(heads))

    def read(self, part: int, layer: int, slots: Tensor) -> Tensor:
        """Keys (part 0) or values (part 1): [slots, KH, D], float32."""
        stored = indexable(self.storage[part, layer]).index_select(0, slots)
        heads = stored.view(self.storage.dtype).float()
        return heads if self.scales is None else heads.mul_(self.scales[part, layer, :, None])


class ReferenceAttention(Attention):
    def __init__(self, pool: ReferencePool, batch: Batch) -> None:
        self._pool = pool
        self._batch = batch
        self._slots = upload(batch.slots, pool.storage.device)

    def rotate_and_write(
        self, layer: int, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        shape = self._pool.shape
        heads = torch.unflatten(qkv, 1, (-1, shape.head_dim))
        queries, keys, values = torch.split(heads, [shape.heads, shape.kv_heads, shape.kv_heads], 1)
        if norm is not None:
            queries = _rms_norm(queries, norm.query_weight, norm.eps)
            keys = _rms_norm(keys, norm.key_weight, norm.eps)
        self._write(layer, rotate(keys, rotary), values)
        return rotate(queries, rotary)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        output = torch.empty_like(queries)
        starts = self._batch.query_starts.tolist()
        for start, end, slots in zip(starts[:-1], starts[1:], self._context_slots, strict=True):
            for first in range(start, end, BLOCK_TOKENS):
                last = min(first + BLOCK_TOKENS, end)
                visible = slots[: len(slots) - (end - last)]
                output[first:last] = self._attend_block(layer, queries[first:last], visible, scale)
        return output.flatten(1)

    def _write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.write(layer, self._slots, keys, values)

    @cached_property
    def _context_slots(self) -> list[Tensor]:
        """Each sequence's slots by position. Reading only these keeps leftovers out."""
        page_tokens = self._pool.shape.page_tokens
        offsets = np.arange(page_tokens, dtype=np.int64)
        result = []
        for table, tokens in zip(self._batch.page_tables, self._batch.context_tokens, strict=True):
            pages = table[: -(-tokens // page_tokens), None].astype(np.int64)
            slots = (pages * page_tokens + offsets).ravel()[:tokens]
            result.append(upload(slots, self._slots.device))
        return result

    def _attend_block(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        """Online softmax in float32, for the queries [rows, H, D] of the last slots."""
        rows, heads, head_dim = queries.shape
        kv_heads, context = self._pool.shape.kv_heads, len(slots)
        first_position = context - rows
        grouped = queries.float().mul(scale).view(rows, kv_heads, -1, head_dim)
        grouped = grouped.transpose(0, 1).flatten(1, 2)  # [KH, rows * group, D]
        # Fewer queries take more keys at a time, in the same memory.
        kv_size = 2 * kv_heads * head_dim
        step = BLOCK_TOKENS * (BLOCK_TOKENS * heads + kv_size) // (rows * heads + kv_size)

        peak = grouped.new_full((*grouped.shape[:2], 1), -torch.inf)
        total = torch.zeros_like(peak)
        output = torch.zeros_like(grouped)
        for start in range(0, context, step):
            block = slots[start : start + step]
            keys = self._pool.read(0, layer, block)
            scores = torch.bmm(grouped, keys.permute(1, 2, 0))  # [KH, rows * group, keys]
            if start + len(block) - 1 > first_position:
                future = torch.ones((rows, len(block)), dtype=torch.bool, device=block.device)
                future.triu_(first_position - start + 1)
                scores.view(kv_heads, rows, -1, len(block)).masked_fill_(
                    future[:, None], -torch.inf
                )
            new_peak = torch.maximum(peak, scores.amax(2, keepdim=True))
            decay = peak.sub_(new_peak).exp_()
            scores.sub_(new_peak).exp_()
            total.mul_(decay).add_(scores.sum(2, keepdim=True))
            values = self._pool.read(1, layer, block)
            output.mul_(decay).baddbmm_(scores, values.transpose(0, 1))
            peak = new_peak
            del keys, scores, values  # or two blocks would be alive at once
        return output.div_(total).view(kv_heads, rows, -1, head_dim).transpose(0, 1).flatten(1, 2)


class ReferenceFixedAttention(FixedAttention):
    """Holds its callers to the contract, so that the logic around graphs can run on a CPU."""

    _step: Attention

    def __init__(self, pool: ReferencePool, rows: int, table_pages: int) -> None:
        self._pool = pool
        self._rows = rows
        self._table_pages = table_pages

    def load(self, batch: Batch) -> None:
        batch.check_decodes(self._rows, self._table_pages)
        self._step = ReferenceAttention(self._pool, copy.deepcopy(batch))

    def rotate_and_write(
        self, layer: int, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        return self._step.rotate_and_write(layer, qkv, rotary, norm)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        return self._step.attend(layer, queries, scale)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # For 16-bit inputs torch takes the mean of squares in float32.
    return functional.rms_norm(x, weight.shape, weight, eps)


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotate heads [..., T, heads, D] in float32 and round once."""
    cos, sin = rotary.cos[:, None], rotary.sin[:, None]
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)


def rotate_stored_keys(keys: Tensor, rotary: Rotary) -> None:
    """Rotate keys [layers, any, D] in place, by a row of angles for each layer.

    A head's fp8 scale is the same before and after, so it plays no part.
    """
    rotated = rotate(keys.float(), rotary)
    keys.copy_(to_fp8(rotated) if keys.dtype == FP8 else rotated)


def to_fp8(x: Tensor) -> Tensor:
    """Saturates, where the cast alone may give NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def indexable(stored: Tensor) -> Tensor:
    """The same memory in a type that all of torch's indexing operations take."""
    return stored.view(torch.uint8) if stored.dtype == FP8 else stored
