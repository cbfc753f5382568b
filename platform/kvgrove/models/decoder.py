"""The one decoder behind Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    KVPool,
    Layer,
    Rotary,
    Vocabulary,
)
from kvgrove.models.group import Group
from kvgrove.models.rope import frequencies, rotary_at
from kvgrove.models.sharding import Shard


class Decoder:
    def __init__(
        self,
        shard: Shard,
        group: Group,
        backend: Backend,
        embedding: Vocabulary,
        layers: Sequence[Layer],
        final_norm: Tensor,
        output: Vocabulary,
    ) -> None:
        self.config = shard.config
        self.shard = shard
        self.backend = backend
        self.group = group
        self._embedding = embedding
        self._layers = layers
        self._final_norm = final_norm
        self._output = output
        self._frequencies = frequencies(shard.config).to(backend.device)
        self._fused = None
        if group.size == 1:  # between ranks, collectives come after the matrices
            self._fused = backend.fuse(layers, final_norm, output, self.config.norm_eps)

    def turn(self, positions: int) -> Rotary:
        """The rotation that takes a key this many positions further, or back."""
        return rotary_at(torch.full((1,), positions, device=self.backend.device), self._frequencies)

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
        device, add_norm, eps = self.backend.device, self.backend.add_norm, self.config.norm_eps
        last = len(self._layers) - 1
        rotary = rotary_at(positions, self._frequencies)
        residual = self._embedding.embed(token_ids)  # [T, hidden]
        if self._fused is not None and self._fused.serves(attention):
            return self._fused.run(residual, rotary, attention, sample_rows)
        update = None
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(add_norm(residual, update, layer.attention_norm, eps))
            queries = attention.rotate_and_write(index, qkv, rotary, layer.head_norm)
            # Once the last KV is written, only the sampled rows have any effect.
            rows = sample_rows if index == last else None
            if rows is not None and not len(rows):
                return torch.empty((0, self.config.vocab_size), dtype=torch.float32, device=device)
            attended = attention.attend(index, queries)  # [T, H D]
            if rows is not None:
                attended, residual = attended.index_select(0, rows), residual.index_select(0, rows)
            update = layer.attention_output(attended)
            update = layer.down(layer.gate_up(add_norm(residual, update, layer.mlp_norm, eps)))
        return self._output.logits(add_norm(residual, update, self._final_norm, eps))
