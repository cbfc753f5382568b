"""The blocks that only Gemma 4 has."""

from dataclasses import dataclass

from kvgrove.kernels.ops import Activation, Value
from kvgrove.models.graph import Graph
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts
from kvgrove.models.layers.model import Residual
from kvgrove.models.weights.declarations import Projection, RMSNorm, Vector

_LOOKED_UP = "per-layer embeddings"
_PROJECTED = "per-layer projections"


@dataclass(frozen=True, kw_only=True)
class ParallelExperts:
    """A dense MLP beside routed experts. Each has norms of its own, and so has the router."""

    mlp: GatedMLP
    mlp_norms: tuple[RMSNorm, RMSNorm]  # before it, and after it
    experts: MixtureOfExperts
    expert_norms: tuple[RMSNorm, RMSNorm]
    router_norm: RMSNorm
    post_norm: RMSNorm

    def emit(self, graph: Graph, residual: Residual) -> None:
        dense = self.mlp.emit(graph, residual.norm(self.mlp_norms[0]))
        dense = graph.norm(dense, self.mlp_norms[1])
        x = residual.norm(self.expert_norms[0])
        routed = self.experts.emit(graph, x, residual.norm(self.router_norm))
        routed = graph.norm(routed, self.expert_norms[1])
        residual.add(graph.norm(dense, self.post_norm, routed))


@dataclass(frozen=True)
class ResidualScale:
    """Multiplies the residual stream by a stored number."""

    name: str

    def emit(self, graph: Graph, residual: Residual) -> None:
        graph.scale(residual.value(), Vector(self.name, 1))


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddings:
    """The first block. It gives a token two vectors of `width` for each layer, side by side."""

    vocab_size: int
    layers: int
    width: int

    def emit(self, graph: Graph, residual: Residual) -> None:
        x, size = residual.value(), self.layers * self.width
        looked_up = graph.embed("model.embed_tokens_per_layer", self.vocab_size, size)
        projection = Projection("model.per_layer_model_projection", x.width, size)
        projected = graph.column_parallel(x, [projection])
        residual.saved[_LOOKED_UP] = graph.scale(looked_up, self.width**0.5)
        residual.saved[_PROJECTED] = graph.scale(projected, x.width**-0.5)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """Adds a layer's part of the `PerLayerEmbeddings`, gated by the residual stream."""

    name: str
    index: int
    activation: Activation
    projection_norm: RMSNorm
    post_norm: RMSNorm

    def emit(self, graph: Graph, residual: Residual) -> None:
        x, width = residual.value(), self.projection_norm.weight.size
        gate = Projection(f"{self.name}.per_layer_input_gate", x.width, width)
        gates = graph.column_parallel(x, [gate])
        gated = graph.gate(self._embedding(graph, residual, width), gates, self.activation)
        output = Projection(f"{self.name}.per_layer_projection", width, x.width)
        residual.add(graph.norm(graph.column_parallel(gated, [output]), self.post_norm))

    def _embedding(self, graph: Graph, residual: Residual, width: int) -> Value:
        projected = graph.slice(residual.saved[_PROJECTED], self.index * width, width)
        looked_up = graph.slice(residual.saved[_LOOKED_UP], self.index * width, width)
        summed = graph.add(graph.norm(projected, self.projection_norm), looked_up)
        return graph.scale(summed, 0.5**0.5)
