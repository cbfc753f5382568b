"""A loaded model, or one rank's part of it: token ids in, KV and logits out."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.formats import DENSE, KVFormat
from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    KVShape,
    Rotary,
    StepInputs,
    Weights,
)
from kvgrove.kernels.kv_cache import KVCache, layout_on
from kvgrove.kernels.page_layout import PageLayout
from kvgrove.kernels.state import RecurrentState
from kvgrove.models.executor import Executor
from kvgrove.models.group import Group
from kvgrove.models.rotary import RotaryEmbedding, frequencies
from kvgrove.models.sharding import Shard


class Decoder:
    def __init__(
        self,
        shard: Shard,
        group: Group,
        backend: Backend,
        weights: Weights,
        fuses: bool = True,
        layout: PageLayout | None = None,
    ) -> None:
        """Without a layout, it runs over a cache that has one pool for each group."""
        self.config = shard.config
        self.shard = shard
        self.group = group
        self.backend = backend
        self.weights = weights
        graph = shard.graph
        self._embeddings = [RotaryEmbedding(rope, backend.device) for rope in graph.ropes]
        self._frequencies_by_group = [
            torch.stack([frequencies(layer.rope) for layer in layers]).to(backend.device)
            for layers in graph.kv_groups.values()
        ]
        self._fuses = fuses
        self._by_layout: dict[PageLayout, Decoder] = {}
        self._for_kv, self._for_logits = (
            Executor([_in_pool(op, layout) for op in program], backend, weights, group, fuses)
            for program in (graph.ops_for_kv(), graph.ops_for_logits())
        )

    def over(self, layout: PageLayout) -> "Decoder":
        """The same model, for a cache whose layout may cut a group into several pools."""
        if len(layout.pools) == len(self.shard.kv_groups):
            return self
        if layout not in self._by_layout:
            parts = self.shard, self.group, self.backend, self.weights
            self._by_layout[layout] = Decoder(*parts, self._fuses, layout)
        return self._by_layout[layout]

    def unfused(self) -> "Decoder":
        """The same model, calling one kernel at a time. It works over any back end's pool."""
        return Decoder(self.shard, self.group, self.backend, self.weights, fuses=False)

    def kv_shapes(self, page_tokens: int, formats: Sequence[KVFormat] = ()) -> list[KVShape]:
        """One for each group of the KV cache. `formats` has theirs, or is empty for dense KV."""
        groups = self.shard.kv_groups
        return [
            KVShape(
                layers=len(each.layers),
                heads=each.num_heads,
                kv_heads=len(each.kv_heads),
                head_dim=each.group.head_dim,
                page_tokens=page_tokens,
                format=kv_format,
                window=each.group.window,
                unrotated_dim=each.group.head_dim - each.group.rotary_dim,
            )
            for each, kv_format in zip(groups, formats or [DENSE] * len(groups), strict=True)
        ]

    def page_layout(self, shapes: Sequence[KVShape], context_tokens: int = 0) -> PageLayout:
        """For `kv_shapes`. Windows are freed only if `context_tokens` is several times theirs."""
        return layout_on(self.backend, shapes, self.shard.graph.recurrent_layers, context_tokens)

    def key_rotations(self, positions: int) -> list[Rotary]:
        """For `KVCache.move`: what takes each layer's keys this many positions further, or back."""
        by_group = [each * positions for each in self._frequencies_by_group]
        return [Rotary(angles.cos(), angles.sin()) for angles in by_group]

    def forward(
        self, token_ids: Tensor, batch: Batch, cache: KVCache, sample_rows: Tensor
    ) -> Tensor:
        """`run`, for tensors on the host."""
        device = self.backend.device
        positions = torch.from_numpy(batch.positions).to(device)
        cache.begin(batch)
        return self.over(cache.layout).run(
            token_ids.to(device),
            positions,
            cache.attention(batch),
            sample_rows.to(device),
            cache.recurrent_state(batch),
        )

    def run(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Sequence[Attention],
        sample_rows: Tensor | None,
        state: RecurrentState | None = None,
    ) -> Tensor:
        """Write the KV of token_ids [T] and return the logits of sample_rows [R], or of all rows.

        All are on the device, and nothing here waits for it, so a CUDA graph can hold the call.
        The logits are [R, vocabulary], float32, and whole on every rank.
        """
        rotaries = [each.at(positions) for each in self._embeddings]
        step = StepInputs(token_ids, rotaries, attention, sample_rows, state)
        if sample_rows is None or len(sample_rows):
            return self._for_logits.run(step)
        self._for_kv.run(step)
        shape = (0, self.config.vocab_size)
        return torch.empty(shape, dtype=torch.float32, device=self.backend.device)


def _in_pool(op: ops.Op, layout: PageLayout | None) -> ops.Op:
    """The operation, naming a pool and a layer of that in place of a group and a layer of it."""
    if layout is None or not isinstance(op, ops.WriteKV | ops.Attend):
        return op
    pool, layer = layout.pool_of(op.group, op.layer or 0)
    return replace(op, group=pool) if op.layer is None else replace(op, group=pool, layer=layer)
