"""The pool and a step's view of it. The page layout and `move` are the reference's."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvgrove.kernels.interface import (
    Attention,
    Batch,
    FixedAttention,
    FixedStep,
    HeadNorm,
    KVShape,
    Rotary,
)
from kvgrove.kernels.reference import Int8Pool, ReferencePool
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.kernels.triton import attention, int8_kv, write
from kvgrove.kernels.triton.attention import Launches
from kvgrove.kernels.triton.device import count_processors
from kvgrove.kernels.triton.layer import LayerKV
from kvgrove.kernels.triton.tiles import Cutter
from kvgrove.kernels.triton.work_list import FixedWorkList, WorkList

AttendTo = Callable[[Tensor, LayerKV], Tensor]  # the attention kernel, for queries and a layer


class TritonPool(ReferencePool):
    def __init__(self, shape: KVShape, memory: Tensor, dtype: torch.dtype) -> None:
        super().__init__(shape, memory, dtype)
        device = memory.device
        self.cutter = Cutter(shape, *attention.tilings(shape, dtype, count_processors(device)))
        self.layers = list(map(LayerKV, *self.storage, *self._kernel_scales()))

    def rotate_and_write_layer(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None, slots: Tensor
    ) -> Tensor:
        # With no layer, qkv has no keys or values, so any layer's pages can stand in.
        return write.rotate_and_write(qkv, rotary, norm, slots, self.layers[layer or 0], self.shape)

    def attend_layer(self, layer: int, queries: Tensor, attend: AttendTo) -> Tensor:
        return attend(queries, self.layers[layer])

    def attention(self, batch: Batch) -> Attention:
        work = self.cutter.cut(batch)
        counts = [len(tiles) for tiles in work.tiles]
        buffer = StepBuffer(self.storage.device)
        tables = batch.tables.store or work.page_tables.size
        listed = WorkList(buffer, len(batch.slots), counts, tables)
        listed.fill(batch, work)
        buffer.upload()
        tiles = list(zip(self.cutter.tilings, counts, strict=True))
        launches = Launches(tiles, len(work.merged_tokens), int(work.part_starts[-1]))
        return TritonAttention(self, listed, launches)

    def fixed_attention(self, step: FixedStep) -> FixedAttention:
        return TritonFixedAttention(self, step)

    def warm_up(self) -> None:
        """Compile every kernel that a batch can need, so that no request waits. Uses slot 0."""
        shape, device = self.shape, self.storage.device
        launches = Launches([(tiling, 1) for tiling in self.cutter.tilings], 1, 1)
        idle = TritonAttention(self, WorkList(StepBuffer(device), 1, [0, 0], 1), launches)
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        qkv = torch.zeros((1, width), dtype=self.dtype, device=device)
        angles = torch.zeros((1, shape.rotary_pairs), device=device)
        # Where pages are of an odd size, layers differ in alignment and compile apart.
        for layer in range(shape.layers):
            queries = idle.rotate_and_write(layer, qkv, Rotary(angles, angles), None)
            idle.attend(layer, queries, 1.0)

    def _kernel_scales(self) -> Tensor:
        """Those of `LayerKV`: [2, layers, ...]."""
        if self.scales is not None:
            return self.scales.float().contiguous()
        return torch.ones((2, self.shape.layers, self.shape.kv_heads), device=self.storage.device)


class TritonInt8Pool(TritonPool, Int8Pool):
    """The attention kernel widens its keys and values, and multiplies in floats."""

    def rotate_and_write_layer(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None, slots: Tensor
    ) -> Tensor:
        shape = self.shape
        dense = qkv.new_empty((2, len(slots), shape.kv_heads, shape.head_dim))
        staged, staged_slots = int8_kv.dense_layer(dense, self.smoothing)
        queries = write.rotate_and_write(qkv, rotary, norm, staged_slots, staged, shape)
        if layer is not None:
            int8_kv.round_and_write(dense, self.smoothing[layer], slots, self.layers[layer])
        return queries

    def attend_layer(self, layer: int, queries: Tensor, attend: AttendTo) -> Tensor:
        rotated = int8_kv.rotate_queries(queries, self.smoothing[layer], self.shape.key_dim)
        return attend(rotated, self.layers[layer])[:, :, : self.shape.head_dim].contiguous()

    def _kernel_scales(self) -> Tensor:
        return self.token_scales


class TritonAttention(Attention):
    def __init__(self, pool: TritonPool, work: WorkList, launches: Launches) -> None:
        self._pool = pool
        self._work = work
        self._launches = launches

    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        return self._pool.rotate_and_write_layer(layer, qkv, rotary, norm, self._work.slots)

    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        shape, work, launches = self._pool.shape, self._work, self._launches

        def launch(queries: Tensor, kv: LayerKV) -> Tensor:
            return attention.attend(queries, kv, shape, work, launches, scale, sinks)

        return self._pool.attend_layer(layer, queries, launch).flatten(1)


class TritonFixedAttention(TritonAttention, FixedAttention):
    """Has room for the worst batch, and launches a grid for the usual one."""

    _work: FixedWorkList

    def __init__(self, pool: TritonPool, step: FixedStep) -> None:
        cutter = pool.cutter
        grids = cutter.usual_tiles(step.tokens, step.sequences)
        tiles = list(zip(cutter.tilings, grids, strict=True))
        launches = Launches(tiles, step.tokens, cutter.most_parts(step.tokens))
        super().__init__(pool, FixedWorkList(cutter, step), launches)

    def load(self, batch: Batch) -> None:
        self._work.load(batch)
