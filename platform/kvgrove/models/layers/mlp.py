"""The MLPs, and the mixture of experts that takes their place."""

from dataclasses import dataclass

from kvgrove.kernels.ops import GLU, Activation, Routing, Value
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import ExpertWeights, Projection, Section, Split, Vector


@dataclass(frozen=True, kw_only=True)
class GatedMLP:
    """down(glu(gate(x), up(x)))"""

    name: str
    intermediate_size: int
    bias: bool = False
    glu: GLU = Activation.SILU
    is_fused: bool = False  # the checkpoint has one gate_up_proj

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.all_reduce(self.emit_rank_term(graph, x))

    def emit_rank_term(self, graph: Graph, x: Value) -> Value:
        size = self.intermediate_size
        units = Split(size, f"intermediate_size of {size}")
        if self.is_fused:
            name = f"{self.name}.gate_up_proj"
            halves = Section(0, size, units), Section(size, size, units)
            gate_up = [Projection(name, x.width, 2 * size, self.bias, sections=halves)]
        else:
            names = f"{self.name}.gate_proj", f"{self.name}.up_proj"
            gate_up = [Projection(name, x.width, size, self.bias, units) for name in names]
        down = Projection(f"{self.name}.down_proj", size, x.width, self.bias, units)
        return graph.row_parallel(graph.column_parallel(x, gate_up, glu=self.glu), down)


@dataclass(frozen=True, kw_only=True)
class SquaredReluMLP:
    """down(relu(up(x)) ** 2)"""

    name: str
    intermediate_size: int
    bias: bool = False

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.all_reduce(self.emit_rank_term(graph, x))

    def emit_rank_term(self, graph: Graph, x: Value) -> Value:
        size = self.intermediate_size
        units = Split(size, f"intermediate_size of {size}")
        up = Projection(f"{self.name}.up_proj", x.width, size, self.bias, units)
        down = Projection(f"{self.name}.down_proj", size, x.width, self.bias, units)
        hidden = graph.column_parallel(x, [up])
        return graph.row_parallel(graph.gate(hidden, hidden, Activation.RELU), down)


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
    shared_expert: GatedMLP | SquaredReluMLP | None = None
    shared_gate: str | None = None  # a projection to one value, whose sigmoid weighs that expert
    # If the routed experts are narrower than the model: the projections to them and back.
    latent: tuple[Projection, Projection] | None = None

    def emit(self, graph: Graph, x: Value, router_input: Value | None = None) -> Value:
        routes = self.router.emit(graph, router_input or x, self.experts.count)
        if self.latent is None:
            result = graph.routed_experts(x, routes, self.experts)
        else:
            narrow, widen = self.latent
            routed = graph.routed_experts(graph.column_parallel(x, [narrow]), routes, self.experts)
            result = graph.row_parallel(routed, widen)
        if self.shared_expert is not None:
            shared = self.shared_expert.emit_rank_term(graph, x)
            if self.shared_gate is not None:
                gate = Projection(self.shared_gate, x.width, 1)
                weight = graph.column_parallel(x, [gate], is_float32=True)
                graph.gate(shared, weight, Activation.SIGMOID)
            graph.add(result, shared)
        return graph.all_reduce(result)
