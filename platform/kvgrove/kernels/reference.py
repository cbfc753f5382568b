"""The back end that defines what each operation means, in plain torch on any device."""

from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    HeadNorm,
    KVPool,
    KVShape,
    Linear,
    Rotary,
    Vocabulary,
)

# Attention holds the scores of this many queries against this many keys at a time.
BLOCK_TOKENS = 512


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        bias = None if bias is None else self._own(bias)
        return partial(functional.linear, weight=self._own(weight), bias=bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        project = self.linear(weight, bias)

        def gated(x: Tensor) -> Tensor:
            gate, up = project(x).chunk(2, dim=1)
            return functional.silu(gate).mul_(up)

        return gated

    def vocabulary(self, weight: Tensor) -> Vocabulary:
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
        self.shape = shape
        slots = pages * shape.page_tokens
        self.storage = torch.empty(
            (2, shape.layers, slots, shape.kv_heads, shape.head_dim), device=device, dtype=dtype
        )
        self.keys = self.storage[0].unbind()  # by layer: [slots, KH, D]
        self.values = self.storage[1].unbind()

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        if source != target:
            pages = torch.unflatten(self.storage, 2, (-1, self.shape.page_tokens))
            pages[:, :, target, :tokens] = pages[:, :, source, :tokens]

    def move(self, sources: NDArray[np.int64], targets: NDArray[np.int64], turn: Rotary) -> None:
        device = self.storage.device
        moved = self.storage.index_select(2, torch.from_numpy(sources).to(device))
        moved[0] = rotate(moved[0], turn)
        self.storage.index_copy_(2, torch.from_numpy(targets).to(device), moved)

    def attention(self, batch: Batch) -> Attention:
        return ReferenceAttention(self, batch)


class ReferenceAttention(Attention):
    def __init__(self, pool: ReferencePool, batch: Batch) -> None:
        self._pool = pool
        self._batch = batch
        self._slots = torch.from_numpy(batch.slots).to(pool.storage.device)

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

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        starts = self._batch.query_starts.tolist()
        for start, end, slots in zip(starts[:-1], starts[1:], self._context_slots, strict=True):
            for first in range(start, end, BLOCK_TOKENS):
                last = min(first + BLOCK_TOKENS, end)
                visible = slots[: len(slots) - (end - last)]
                output[first:last] = self._attend_block(layer, queries[first:last], visible)
        return output.flatten(1)

    def _write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.keys[layer].index_copy_(0, self._slots, keys)
        self._pool.values[layer].index_copy_(0, self._slots, values)

    @cached_property
    def _context_slots(self) -> list[Tensor]:
        """Each sequence's slots by position. Reading only these keeps leftovers out."""
        page_tokens = self._pool.shape.page_tokens
        offsets = np.arange(page_tokens, dtype=np.int64)
        result = []
        for table, tokens in zip(self._batch.page_tables, self._batch.context_tokens, strict=True):
            pages = table[: -(-tokens // page_tokens), None].astype(np.int64)
            slots = (pages * page_tokens + offsets).ravel()[:tokens]
            result.append(torch.from_numpy(slots).to(self._slots.device))
        return result

    def _attend_block(self, layer: int, queries: Tensor, slots: Tensor) -> Tensor:
        """Online softmax in float32, for the queries [rows, H, D] of the last slots."""
        rows, heads, head_dim = queries.shape
        kv_heads, context = self._pool.shape.kv_heads, len(slots)
        first_position = context - rows
        grouped = queries.float().mul(head_dim**-0.5).view(rows, kv_heads, -1, head_dim)
        grouped = grouped.transpose(0, 1).flatten(1, 2)  # [KH, rows * group, D]
        # Fewer queries take more keys at a time, in the same memory.
        kv_size = 2 * kv_heads * head_dim
        step = BLOCK_TOKENS * (BLOCK_TOKENS * heads + kv_size) // (rows * heads + kv_size)

        peak = grouped.new_full((*grouped.shape[:2], 1), -torch.inf)
        total = torch.zeros_like(peak)
        output = torch.zeros_like(grouped)
        for start in range(0, context, step):
            block = slots[start : start + step]
            keys = self._pool.keys[layer].index_select(0, block).float()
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
            values = self._pool.values[layer].index_select(0, block).float()
            output.mul_(decay).baddbmm_(scores, values.transpose(0, 1))
            peak = new_peak
            del keys, scores, values  # or two blocks would be alive at once
        return output.div_(total).view(kv_heads, rows, -1, head_dim).transpose(0, 1).flatten(1, 2)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # For 16-bit inputs torch takes the mean of squares in float32.
    return functional.rms_norm(x, weight.shape, weight, eps)


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Turn heads [..., T, heads, D] in float32 and round once."""
    cos, sin = rotary.cos[:, None], rotary.sin[:, None]
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)
