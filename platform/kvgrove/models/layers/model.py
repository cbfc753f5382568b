"""A decoder-only model: an embedding, blocks that add to the residual stream, and the logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvgrove.kernels.ops import Value
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import RMSNorm

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


class Layer(Protocol):
    def emit(self, graph: Graph, x: Value) -> Value:
        """Append the layer's operations on x [tokens, hidden], and return its result."""


@dataclass(frozen=True)
class Block:
    """residual += layer(norm(residual))"""

    norm: RMSNorm
    layer: Layer


@dataclass(frozen=True, kw_only=True)
class Model:
    vocab_size: int
    hidden_size: int
    tied_embeddings: bool
    blocks: Sequence[Block]
    final_norm: RMSNorm
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's result
    logit_scale: float = 1.0

    def trace(self, rank: int = 0, size: int = 1) -> Graph:
        """The forward pass of one of `size` tensor parallel ranks."""
        graph = Graph(rank, size)
        residual = graph.embed(EMBEDDING, self.vocab_size, self.hidden_size)
        residual = graph.scale(residual, self.embedding_scale)
        update = None  # a block's result is added by the norm that follows it
        for block in self.blocks:
            x = graph.add_norm(residual, update, block.norm)
            update = graph.scale(block.layer.emit(graph, x), self.residual_scale)
        x = graph.add_norm(residual, update, self.final_norm)
        graph.scale(graph.logits(x, OUTPUT, self.vocab_size), self.logit_scale)
        return graph
