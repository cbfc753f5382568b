"""What one rank holds of a model under tensor parallelism. Imports no torch."""

from typing import NamedTuple

from kvgrove.errors import StartError
from kvgrove.kernels import ops
from kvgrove.models.config import ModelConfig
from kvgrove.models.graph import KVGroup, KVLayer
from kvgrove.models.layers.model import OUTPUT

MAX_RANKS = 64


class GroupShard(NamedTuple):
    """One rank's part of a KV cache group."""

    group: KVGroup
    layers: list[KVLayer]
    num_heads: int
    kv_heads: range  # which of the model's it holds

    @property
    def values_per_token(self) -> int:
        return 2 * len(self.layers) * len(self.kv_heads) * self.group.head_dim


class Shard:
    """Raises StartError unless `size` ranks can share the model equally."""

    def __init__(self, config: ModelConfig, rank: int = 0, size: int = 1) -> None:
        if size > 1:  # the check traces the whole model, and one rank always fits
            check_size(config, size)
        self.config = config
        self.graph = graph = config.model.trace(rank, size)
        self.kv_groups = [
            GroupShard(
                group,
                layers,
                len(group.heads.units_of(rank, size)),
                group.kv_heads.units_of(rank, size),
            )
            for group, layers in graph.kv_groups.items()
        ]

    @property
    def parameters(self) -> int:
        """How many weight values the rank holds."""
        graph = self.graph
        shared = OUTPUT if self.config.model.tied_embeddings else None
        return (
            sum(part.values for name, part in graph.tables.items() if name != shared)
            + sum(part.values for matrix in graph.matrices.values() for part in matrix.parts)
            + sum(len(kept) for vector, kept in graph.vectors.values() if vector.name)
            + sum(each.values_of_one * len(kept) for each, kept in graph.experts.values())
        )

    @property
    def expert_share(self) -> float:
        """The part of a layer's routed experts that one token chooses, or 0 if there are none."""
        routes = [op for op in self.graph.ops if isinstance(op, ops.Route)]
        return max((op.routing.top_k / op.inputs[0].width for op in routes), default=0.0)

    @property
    def kv_values_per_token(self) -> int:
        return sum(group.values_per_token for group in self.kv_groups)


def check_size(config: ModelConfig, size: int) -> None:
    splits = config.model.trace().splits

    def obstacle(ranks: int) -> str:
        return next(filter(None, (split.obstacle(ranks) for split in splits)), "")

    if obstacle(size):
        sizes = [str(each) for each in range(1, MAX_RANKS + 1) if not obstacle(each)]
        raise StartError(
            f"--tensor-parallel-size is {size}, which {obstacle(size)}. "
            f"Sizes that fit this model: {', '.join(sizes)}."
        )
