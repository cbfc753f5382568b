"""Which part of each weight a rank holds under tensor parallelism. Imports no torch.

A layer's first products (q, k, v; gate, up) are split by their outputs and its second ones (o;
down) by their inputs, so the ranks add up twice a layer. Norms are whole on every rank.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvgrove.errors import StartError
from kvgrove.models.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
MAX_RANKS = 64


class Part(NamedTuple):
    """The indices `kept` along one dimension of a stored weight."""

    stored_shape: tuple[int, ...]
    kept: range
    dim: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored_shape[: self.dim], len(self.kept), *self.stored_shape[self.dim + 1 :])


@dataclass(frozen=True)
class Shard:
    """Raises StartError unless `size` ranks can share the model equally."""

    config: ModelConfig
    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        check_size(self.config, self.size)

    @property
    def heads(self) -> int:
        return self.config.heads // self.size

    @property
    def kv_heads(self) -> int:
        """With fewer KV heads than ranks, neighbouring ranks hold the same one."""
        return max(self.config.kv_heads // self.size, 1)

    @property
    def token_ids(self) -> range:
        """Equally many on each rank, so the last of them may lie past the vocabulary."""
        return self._run_of(-(-self.config.vocab_size // self.size))

    @property
    def values(self) -> int:
        """How many weight values the rank holds."""
        tied = self.config.tied_embeddings
        parts = (part for name, part in self.parts() if not (tied and name == OUTPUT))
        return sum(math.prod(part.shape) for part in parts)

    def parts(self) -> Iterator[tuple[str, Part]]:
        """Every weight that the config needs, by its name in the checkpoint."""
        config, hidden = self.config, self.config.hidden_size
        token_ids = range(config.vocab_size)[self.token_ids.start : self.token_ids.stop]
        yield EMBEDDING, Part((config.vocab_size, hidden), token_ids)
        yield OUTPUT, Part((config.vocab_size, hidden), token_ids)
        yield FINAL_NORM, Part((hidden,), range(hidden))
        layer = list(self._layer_parts())
        for index in range(config.layers):
            for name, part in layer:
                yield f"model.layers.{index}.{name}", part

    def _layer_parts(self) -> Iterator[tuple[str, Part]]:
        config = self.config
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        query_size, kv_size = config.heads * head_dim, config.kv_heads * head_dim
        queries, units = self._run_of(self.heads * head_dim), self._run_of(inner // self.size)
        first_kv_head = self.rank * config.kv_heads // self.size
        keys = range(first_kv_head * head_dim, (first_kv_head + self.kv_heads) * head_dim)
        linears = [
            ("self_attn.q_proj", Part((query_size, hidden), queries), config.qkv_bias),
            ("self_attn.k_proj", Part((kv_size, hidden), keys), config.qkv_bias),
            ("self_attn.v_proj", Part((kv_size, hidden), keys), config.qkv_bias),
            (
                "self_attn.o_proj",
                Part((hidden, query_size), queries, dim=1),
                config.attention_output_bias,
            ),
            ("mlp.gate_proj", Part((inner, hidden), units), config.mlp_bias),
            ("mlp.up_proj", Part((inner, hidden), units), config.mlp_bias),
            ("mlp.down_proj", Part((hidden, inner), units, dim=1), config.mlp_bias),
        ]
        for name, part, has_bias in linears:
            yield f"{name}.weight", part
            if has_bias:
                # The ranks' outputs of a product split by inputs are added up: one has the bias.
                kept = part.kept if part.dim == 0 else range(hidden if self.rank == 0 else 0)
                yield f"{name}.bias", Part(part.stored_shape[:1], kept)
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if config.head_norm:
            norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
        for name, size in norms.items():
            yield f"{name}.weight", Part((size,), range(size))

    def _run_of(self, length: int) -> range:
        return range(self.rank * length, (self.rank + 1) * length)


def check_size(config: ModelConfig, size: int) -> None:
    if obstacle := _obstacle(config, size):
        sizes = [str(each) for each in range(1, MAX_RANKS + 1) if not _obstacle(config, each)]
        raise StartError(
            f"--tensor-parallel-size is {size}, which {obstacle}. "
            f"Sizes that fit this model: {', '.join(sizes)}."
        )


def _obstacle(config: ModelConfig, size: int) -> str:
    if config.heads % size:
        return f"does not divide the model's {config.heads} attention heads"
    if config.kv_heads % size and size % config.kv_heads:
        return f"neither divides the model's {config.kv_heads} KV heads nor is a multiple of them"
    if config.intermediate_size % size:
        return f"does not divide the model's intermediate_size of {config.intermediate_size}"
    return ""
