"""A loaded model, or one rank's part of it: token ids in, KV and logits out."""

import torch
from torch import Tensor

from kvgrove.kernels.formats import DENSE, KVFormat
from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    KVPool,
    KVShape,
    Rotary,
    StepInputs,
    Weights,
)
from kvgrove.models.executor import Executor
from kvgrove.models.group import Group
from kvgrove.models.rotary import frequencies, rotary_at
from kvgrove.models.sharding import Shard


class Decoder:
    def __init__(
        self, shard: Shard, group: Group, backend: Backend, weights: Weights, fuses: bool = True
    ) -> None:
        self.config = shard.config
        self.shard = shard
        self.group = group
        self.backend = backend
        self.weights = weights
        graph = shard.graph
        self._frequencies = [frequencies(rope).to(backend.device) for rope in graph.ropes]
        self._frequencies_by_layer = torch.stack(
            [self._frequencies[graph.ropes.index(layer.rope)] for layer in graph.kv_layers]
        )
        self._for_kv = Executor(graph.ops_for_kv(), backend, weights, group, fuses)
        self._for_logits = Executor(graph.ops_for_logits(), backend, weights, group, fuses)

    def unfused(self) -> "Decoder":
        """The same model, calling one kernel at a time. It works over any back end's pool."""
        return Decoder(self.shard, self.group, self.backend, self.weights, fuses=False)

    def kv_shape(self, page_tokens: int, kv_format: KVFormat = DENSE) -> KVShape:
        shard = self.shard
        kv_heads = len(shard.kv_heads)
        return KVShape(
            shard.num_layers, shard.num_heads, kv_heads, shard.head_dim, page_tokens, kv_format
        )

    def key_rotation(self, positions: int) -> Rotary:
        """For `KVPool.move`: what takes each layer's keys this many positions further, or back."""
        angles = self._frequencies_by_layer * positions
        return Rotary(angles.cos(), angles.sin())

    def forward(self, token_ids: Tensor, batch: Batch, pool: KVPool, sample_rows: Tensor) -> Tensor:
        """`run`, for tensors on the host."""
        device = self.backend.device
        positions = torch.from_numpy(batch.positions).to(device)
        attention = pool.attention(batch)
        return self.run(token_ids.to(device), positions, attention, sample_rows.to(device))

    def run(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, sample_rows: Tensor | None
    ) -> Tensor:
        """Write the KV of token_ids [T] and return the logits of sample_rows [R], or of all rows.

        All are on the device, and nothing here waits for it, so a CUDA graph can hold the call.
        The logits are [R, vocabulary], float32, and whole on every rank.
        """
        rotaries = [rotary_at(positions, each) for each in self._frequencies]
        step = StepInputs(token_ids, rotaries, attention, sample_rows)
        if sample_rows is None or len(sample_rows):
            return self._for_logits.run(step)
        self._for_kv.run(step)
        shape = (0, self.config.vocab_size)
        return torch.empty(shape, dtype=torch.float32, device=self.backend.device)
