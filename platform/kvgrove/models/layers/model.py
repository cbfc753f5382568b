"""A decoder-only model: an embedding, blocks that add to the residual stream, and the logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvgrove.kernels.ops import Value
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import Naming, RMSNorm

EMBEDDING = "model.embed_tokens"
OUTPUT = "lm_head"


class Residual:
    """The residual stream. An update is added by the norm that follows it, in the same kernel."""

    def __init__(self, graph: Graph, embedded: Value, update_scale: float) -> None:
        self._graph = graph
        self._value = embedded
        self._update_scale = update_scale
        self._update: Value | None = None
        self.saved: dict[str, Value] = {}  # what one block leaves for later ones

    def add(self, update: Value) -> None:
        self.value()
        self._update = self._graph.scale(update, self._update_scale)

    def norm(self, norm: RMSNorm) -> Value:
        update, self._update = self._update, None
        return self._graph.norm(self._value, norm, update)

    def value(self) -> Value:
        """With every update so far. Later updates change it in place."""
        if self._update is not None:
            self._graph.add(self._value, self._update)
            self._update = None
        return self._value


class Layer(Protocol):
    def emit(self, graph: Graph, x: Value) -> Value:
        """Append the layer's operations on x [tokens, hidden], and return its result."""


class Block(Protocol):
    def emit(self, graph: Graph, residual: Residual) -> None:
        """Append the operations that read and update the residual stream."""


@dataclass(frozen=True)
class PreNorm:
    """The usual block: residual += post_norm(layer(norm(residual)))."""

    norm: RMSNorm
    layer: Layer
    post_norm: RMSNorm | None = None

    def emit(self, graph: Graph, residual: Residual) -> None:
        result = self.layer.emit(graph, residual.norm(self.norm))
        residual.add(graph.norm(result, self.post_norm) if self.post_norm else result)


@dataclass(frozen=True, kw_only=True)
class Model:
    vocab_size: int
    hidden_size: int
    tied_embeddings: bool
    blocks: Sequence[Block]
    final_norm: RMSNorm
    embedding_norm: RMSNorm | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's result
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    naming: Naming = field(default_factory=Naming)

    def trace(self, rank: int = 0, size: int = 1) -> Graph:
        """The forward pass of one of `size` tensor parallel ranks."""
        graph = Graph(rank, size)
        embedded = graph.embed(EMBEDDING, self.vocab_size, self.hidden_size)
        if self.embedding_norm is not None:
            embedded = graph.norm(embedded, self.embedding_norm)
        residual = Residual(graph, graph.scale(embedded, self.embedding_scale), self.residual_scale)
        for block in self.blocks:
            block.emit(graph, residual)
        logits = graph.logits(residual.norm(self.final_norm), OUTPUT, self.vocab_size)
        graph.soft_cap(graph.scale(logits, self.logit_scale), self.logit_soft_cap)
        return graph
