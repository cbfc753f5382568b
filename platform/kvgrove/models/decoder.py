"""The one decoder behind Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvgrove.kernels.interface import Backend, Batch, HeadNorm, KVPool, Linear, Rotary, Vocabulary
from kvgrove.models.config import ModelConfig
from kvgrove.models.group import Group
from kvgrove.models.rope import frequencies, rotary_at


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norm: HeadNorm | None
    attention_output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        embedding: Vocabulary,
        layers: Sequence[Layer],
        final_norm: Tensor,
        output: Vocabulary,
    ) -> None:
        self.config = config
        self.backend = backend
        self.group = Group()
        self._embedding = embedding
        self._layers = layers
        self._final_norm = final_norm
        self._output = output
        self._frequencies = frequencies(config).to(backend.device)

    def turn(self, positions: int) -> Rotary:
        """The rotation that takes a key this many positions further, or back."""
        return rotary_at(torch.tensor([positions]), self._frequencies)

    def forward(self, token_ids: Tensor, batch: Batch, pool: KVPool, sample_rows: Tensor) -> Tensor:
        """Write the KV of token_ids [T] to the pool and return the logits of sample_rows [R].

        Both are int64 on the host. The logits are [R, vocabulary], float32, on the device.
        """
        device, add_norm, eps = self.backend.device, self.backend.add_norm, self.config.norm_eps
        last = len(self._layers) - 1
        # Every upload comes before the first product, where it would make the host wait.
        sample_rows = sample_rows.to(device)
        attention = pool.attention(batch)
        rotary = rotary_at(torch.from_numpy(batch.positions), self._frequencies)
        residual = self._embedding.embed(token_ids.to(device))  # [T, hidden]
        update = None
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(add_norm(residual, update, layer.attention_norm, eps))
            queries = attention.rotate_and_write(index, qkv, rotary, layer.head_norm)
            # Once the last KV is written, only the sampled rows have any effect.
            if index == last and not len(sample_rows):
                return torch.empty((0, self.config.vocab_size), dtype=torch.float32, device=device)
            attended = attention.attend(index, queries)  # [T, H D]
            if index == last:
                attended = attended.index_select(0, sample_rows)
                residual = residual.index_select(0, sample_rows)
            update = layer.attention_output(attended)
            update = layer.down(layer.gate_up(add_norm(residual, update, layer.mlp_norm, eps)))
        return self._output.logits(add_norm(residual, update, self._final_norm, eps))
