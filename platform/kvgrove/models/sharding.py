"""What one rank holds of a model under tensor parallelism. Imports no torch."""

import math

from kvgrove.errors import StartError
from kvgrove.models.config import ModelConfig
from kvgrove.models.layers.model import OUTPUT

MAX_RANKS = 64


class Shard:
    """Raises StartError unless `size` ranks can share the model equally."""

    def __init__(self, config: ModelConfig, rank: int = 0, size: int = 1) -> None:
        check_size(config, size)
        self.config = config
        self.graph = graph = config.model.trace(rank, size)
        # A pool has one shape for all its layers, so a family with several fails here.
        [(heads, kv_heads, head_dim)] = {
            (layer.heads, layer.kv_heads, layer.head_dim) for layer in graph.kv_layers
        }
        self.num_layers = len(graph.kv_layers)
        self.num_heads = len(heads.units_of(rank, size))
        self.kv_heads = kv_heads.units_of(rank, size)  # which of the model's it holds
        self.total_kv_heads = kv_heads.units
        self.head_dim = head_dim

    @property
    def parameters(self) -> int:
        """How many weight values the rank holds."""
        shared = OUTPUT if self.config.model.tied_embeddings else None
        parts = self.graph.parts.items()
        return sum(math.prod(part.shape) for name, part in parts if name != shared)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * len(self.kv_heads) * self.head_dim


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
