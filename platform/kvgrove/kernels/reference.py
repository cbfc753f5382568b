"""The back end that defines what each operation means, in plain torch on any device."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels import int8_kv
from kvgrove.kernels.formats import DENSE, FP8, FP8_MAX, Float32, Fp8KV, Int8, Int8KV, WeightFormat
from kvgrove.kernels.functions import apply_glu, rms_norm
from kvgrove.kernels.int8 import ReferenceInt8Matrix
from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    FixedAttention,
    FixedStep,
    HeadNorm,
    KVPool,
    KVShape,
    Linear,
    Rotary,
    Vocabulary,
    Weight,
)
from kvgrove.kernels.ops import GLU, Activation
from kvgrove.kernels.packed import Packed
from kvgrove.kernels.transfers import upload

# Attention holds the scores of this many queries against this many keys at a time.
BLOCK_TOKENS = 512
_NO_SCORE = -1e30  # finite, since a window may hide a whole block from a query


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def linear(self, weight: Weight, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        if isinstance(weight, Tensor) and isinstance(format, Int8):
            return ReferenceInt8Matrix(weight, bias, self.dtype, format).multiply
        dtype = torch.float32 if isinstance(format, Float32) else self.dtype
        own_bias = None if bias is None else bias.to(self.device, dtype, copy=True)
        if isinstance(weight, Packed):
            packed = weight.copy_to(self.device)
            return lambda x: functional.linear(x.to(dtype), packed.dequantize().to(dtype), own_bias)
        dense = weight.to(self.device, dtype, copy=True)
        return lambda x: functional.linear(x.to(dtype), dense, own_bias)

    def gated_linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        format: WeightFormat = DENSE,
        glu: GLU = Activation.SILU,
    ) -> Linear:
        project = self.linear(weight, bias, format)
        return lambda x: apply_glu(glu, *project(x).chunk(2, dim=1))

    def vocabulary(self, weight: Weight, format: WeightFormat = DENSE) -> Vocabulary:
        if isinstance(weight, Packed):
            return OutputVocabulary(self.linear(weight, None))
        if isinstance(format, Int8):
            return ReferenceInt8Matrix(weight, None, self.dtype, format)
        return ReferenceVocabulary(weight.to(self.device, self.dtype, copy=True))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            residual.add_(update)
        return rms_norm(residual, weight, eps)

    def kv_pool(self, shape: KVShape, memory: Tensor) -> KVPool:
        pool_type = Int8Pool if isinstance(shape.format, Int8KV) else ReferencePool
        return pool_type(shape, memory, self.dtype)


class OutputVocabulary(Vocabulary):
    def __init__(self, project: Linear) -> None:
        self._project = project

    def embed(self, token_ids: Tensor) -> Tensor:
        raise TypeError("a packed vocabulary gives only logits")

    def logits(self, x: Tensor) -> Tensor:
        return self._project(x).float()


class ReferenceVocabulary(Vocabulary):
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._weight.index_select(0, token_ids.to(self._weight.device))

    def logits(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight).float()


class ReferencePool(KVPool):
    def __init__(self, shape: KVShape, memory: Tensor, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations, and of the storage if the format is dense."""
        self.shape = shape
        self.dtype = dtype
        self.scales: Tensor | None = None  # [2, layers, KH], float32: of keys, then of values
        if isinstance(shape.format, Fp8KV):
            self.scales = shape.format.stacked_scales().to(memory.device)
        self.storage = self._view(memory)  # [2, layers, pages, page's tokens, KH, stored elements]

    def arrangement(self) -> str:
        return f"{self.storage.dtype}: keys then values, by layer, slot, head and element"

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        storage = indexable(self.storage)
        pages, offsets = self._split(upload(sources, storage.device))
        moved = storage[:, :, pages, offsets].contiguous()
        rotate_stored_keys(moved[0].view(self.storage.dtype).flatten(1, 2), rotation)
        pages, offsets = self._split(upload(targets, storage.device))
        storage[:, :, pages, offsets] = moved

    def attention(self, batch: Batch) -> Attention:
        return ReferenceAttention(self, batch)

    def fixed_attention(self, step: FixedStep) -> FixedAttention | None:
        # Its launches depend on the contexts' lengths, so a GPU could not replay them.
        on_host = self.storage.device.type == "cpu"
        return ReferenceFixedAttention(self, step) if on_host else None

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for part, heads in enumerate((keys, values)):
            if self.scales is not None:
                heads = to_fp8(heads.float() / self.scales[part, layer, :, None])
            indexable(self.storage[part, layer])[self._split(slots)] = indexable(heads)

    def read(self, part: int, layer: int, slots: Tensor) -> Tensor:
        """Keys (part 0) or values (part 1): [slots, KH, D], float32."""
        stored = indexable(self.storage[part, layer])[self._split(slots)]
        heads = stored.view(self.storage.dtype).float()
        return heads if self.scales is None else heads.mul_(self.scales[part, layer, :, None])

    def _view(self, memory: Tensor) -> Tensor:
        return self._by_slot(memory.view(self.dtype if self.scales is None else FP8))

    def _by_slot(self, by_page: Tensor) -> Tensor:
        shape = self.shape
        sizes = (2, shape.layers, shape.page_tokens, shape.kv_heads, -1)
        return torch.unflatten(by_page, 1, sizes).movedim(0, 2)

    def _split(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Their pages, and their offsets in those."""
        return slots // self.shape.page_tokens, slots % self.shape.page_tokens


class Int8Pool(ReferencePool):
    """A page has all its integers, and then all its scales. Values are padded as keys are."""

    def __init__(self, shape: KVShape, memory: Tensor, dtype: torch.dtype) -> None:
        scale_bytes = 2 * shape.layers * shape.page_tokens * shape.kv_heads * torch.float32.itemsize
        super().__init__(shape, memory[:, :-scale_bytes], dtype)
        self.token_scales = self._by_slot(memory[:, -scale_bytes:].view(torch.float32))[..., 0]
        self.smoothing = cast(Int8KV, shape.format).key_smoothing.to(memory.device)

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        pages, offsets = self._split(upload(sources, self.storage.device))
        moved, scales = self.storage[:, :, pages, offsets], self.token_scales[:, :, pages, offsets]
        moved[0], scales[0] = rotate_int8_keys(moved[0], scales[0], self.shape.head_dim, rotation)
        pages, offsets = self._split(upload(targets, self.storage.device))
        self.storage[:, :, pages, offsets] = moved
        self.token_scales[:, :, pages, offsets] = scales

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        rounded = int8_kv.round_keys(keys / self.smoothing[layer]), int8_kv.round_values(values)
        index = self._split(slots)
        for part, (integers, scales) in enumerate(rounded):
            self.storage[part, layer][index] = integers
            self.token_scales[part, layer][index] = scales

    def read(self, part: int, layer: int, slots: Tensor) -> Tensor:
        index, head_dim = self._split(slots), self.shape.head_dim
        integers, scales = self.storage[part, layer][index], self.token_scales[part, layer][index]
        if part == 0:
            return int8_kv.restore_keys(integers, scales, head_dim) * self.smoothing[layer]
        return integers[..., :head_dim] * scales[..., None]

    def _view(self, memory: Tensor) -> Tensor:
        return self._by_slot(memory.view(torch.int8))


class ReferenceAttention(Attention):
    def __init__(self, pool: ReferencePool, batch: Batch) -> None:
        self._pool = pool
        self._batch = batch
        self._slots = upload(batch.slots, pool.storage.device)

    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        shape = self._pool.shape
        heads = torch.unflatten(qkv, 1, (-1, shape.head_dim))
        queries = heads[:, : shape.heads]
        if norm is not None:
            queries = rms_norm(queries, norm.query_weight, norm.eps)
        if layer is not None:
            keys, values = heads[:, shape.heads :].chunk(2, dim=1)
            if norm is not None:
                keys = rms_norm(keys, norm.key_weight, norm.eps)
                values = rms_norm(values, None, norm.eps) if norm.norms_values else values
            self._write(layer, rotate(keys, rotary), values)
        queries = rotate(queries, rotary)
        if rotary.query_scales is not None:
            queries.mul_(rotary.query_scales[:, None, None])
        return queries

    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        output = torch.empty_like(queries)
        starts = self._batch.query_starts.tolist()
        window = self._pool.shape.window
        for start, end, slots in zip(starts[:-1], starts[1:], self._context_slots, strict=True):
            for first in range(start, end, BLOCK_TOKENS):
                last = min(first + BLOCK_TOKENS, end)
                visible = slots[: len(slots) - (end - last)]
                if window is not None:
                    visible = visible[-(last - first + window - 1) :]
                block = queries[first:last]
                output[first:last] = self._attend_block(layer, block, visible, scale, sinks)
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

    def _attend_block(
        self, layer: int, queries: Tensor, slots: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Online softmax in float32, for the queries [rows, H, D] of the last slots."""
        rows, heads, head_dim = queries.shape
        kv_heads, context = self._pool.shape.kv_heads, len(slots)
        first_position = context - rows
        grouped = queries.float().mul(scale).view(rows, kv_heads, -1, head_dim)
        grouped = grouped.transpose(0, 1).flatten(1, 2)  # [KH, rows * group, D]
        # Fewer queries take more keys at a time, in the same memory.
        kv_size = 2 * kv_heads * head_dim
        step = BLOCK_TOKENS * (BLOCK_TOKENS * heads + kv_size) // (rows * heads + kv_size)

        peak = grouped.new_full((*grouped.shape[:2], 1), _NO_SCORE)
        total = torch.zeros_like(peak)
        if sinks is not None:
            peak.view(kv_heads, rows, -1).copy_(sinks.view(kv_heads, 1, -1))
            total.fill_(1)
        window = self._pool.shape.window
        output = torch.zeros_like(grouped)
        for start in range(0, context, step):
            block = slots[start : start + step]
            keys = self._pool.read(0, layer, block)
            scores = torch.bmm(grouped, keys.permute(1, 2, 0))  # [KH, rows * group, keys]
            if window is not None or start + len(block) - 1 > first_position:
                every = torch.ones((rows, len(block)), dtype=torch.bool, device=block.device)
                hidden = every.triu(first_position - start + 1)
                if window is not None:
                    hidden |= every.tril(first_position - start - window)
                scores.view(kv_heads, rows, -1, len(block)).masked_fill_(
                    hidden[:, None], -torch.inf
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

    def __init__(self, pool: ReferencePool, fixed: FixedStep) -> None:
        self._pool = pool
        self._fixed = fixed

    def load(self, batch: Batch) -> None:
        self._fixed.check(batch, self._pool.shape.page_tokens)
        self._step = ReferenceAttention(self._pool, batch)

    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        return self._step.rotate_and_write(layer, qkv, rotary, norm)

    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        return self._step.attend(layer, queries, scale, sinks)


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotate heads [..., T, heads, D] in float32 and round once."""
    cos, sin = rotary.cos[:, None], rotary.sin[:, None]
    pairs = cos.shape[-1]
    low, high, rest = x.float().tensor_split((pairs, 2 * pairs), dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1).to(x.dtype)


def rotate_stored_keys(keys: Tensor, rotary: Rotary) -> None:
    """Rotate keys [layers, any, D] in place, by a row of angles for each layer.

    A head's fp8 scale is the same before and after, so it plays no part.
    """
    rotated = rotate(keys.float(), rotary)
    keys.copy_(to_fp8(rotated) if keys.dtype == FP8 else rotated)


def rotate_int8_keys(
    integers: Tensor, scales: Tensor, head_dim: int, rotary: Rotary
) -> tuple[Tensor, Tensor]:
    """As `rotate_stored_keys`, into new integers and scales. The smoothing plays no part."""
    keys = int8_kv.restore_keys(integers, scales, head_dim)
    return int8_kv.round_keys(rotate(keys.flatten(1, -2), rotary).view(keys.shape))


def to_fp8(x: Tensor) -> Tensor:
    """Saturates, where the cast alone may give NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def indexable(stored: Tensor) -> Tensor:
    """The same memory in a type that all of torch's indexing operations take."""
    return stored.view(torch.uint8) if stored.dtype == FP8 else stored
