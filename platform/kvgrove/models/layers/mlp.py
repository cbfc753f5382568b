"""The gated MLP, and the mixture of experts that takes its place."""

from dataclasses import dataclass

from kvgrove.kernels.ops import GLU, Activation, Routing, Value
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import ExpertWeights, Projection, Split, Vector


@dataclass(frozen=True, kw_only=True)
class GatedMLP:
    """down(glu(gate(x), up(x)))"""

    name: str
    intermediate_size: int
    bias: bool = False
    glu: GLU = Activation.SILU

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.all_reduce(self.emit_rank_term(graph, x))

    def emit_rank_term(self, graph: Graph, x: Value) -> Value:
        size = self.intermediate_size
        units = Split(size, f"intermediate_size of {size}")
        gate = Projection(f"{self.name}.gate_proj", x.width, size, self.bias, units)
        up = Projection(f"{self.name}.up_proj", x.width, size, self.bias, units)
        down = Projection(f"{self.name}.down_proj", size, x.width, self.bias, units)
        return graph.row_parallel(graph.column_parallel(x, [gate, up], glu=self.glu), down)


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses each token's experts. Every rank has all of it, and computes it in float32."""

    name: str
    routing: Routing
    has_bias: bool = False
    soft_cap: float | None = None
    selection_bias: str | None = None  # see `ops.Route` for these two weights
    expert_scales: str | None = None

    def emit(self, graph: Graph, x: Value, experts: int) -> Value:
        projection = Projection(self.name, x.width, experts, self.has_bias)
        logits = graph.column_parallel(x, [projection], is_float32=True)
        return graph.route(
            graph.soft_cap(logits, self.soft_cap),
            self.routing,
            Vector(self.selection_bias, experts) if self.selection_bias else None,
            Vector(self.expert_scales, experts) if self.expert_scales else None,
        )


@dataclass(frozen=True)
class MixtureOfExperts:
    """The weighted sum of the experts that the router chooses, and a shared one if there is one."""

    router: Router
    experts: ExpertWeights
    shared_expert: GatedMLP | None = None

    def emit(self, graph: Graph, x: Value, router_input: Value | None = None) -> Value:
        routes = self.router.emit(graph, router_input or x, self.experts.count)
        result = graph.routed_experts(x, routes, self.experts)
        if self.shared_expert is not None:
            graph.add(result, self.shared_expert.emit_rank_term(graph, x))
        return graph.all_reduce(result)
