"""The gated MLP: down(silu(gate(x)) * up(x))."""

from dataclasses import dataclass

from kvgrove.kernels.ops import Value
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import Projection, Split


@dataclass(frozen=True, kw_only=True)
class GatedMLP:
    name: str
    intermediate_size: int
    bias: bool = False

    def emit(self, graph: Graph, x: Value) -> Value:
        size = self.intermediate_size
        units = Split(size, f"intermediate_size of {size}")
        gate = Projection(f"{self.name}.gate_proj", x.width, size, self.bias, units)
        up = Projection(f"{self.name}.up_proj", x.width, size, self.bias, units)
        down = Projection(f"{self.name}.down_proj", size, x.width, self.bias, units)
        return graph.row_parallel(graph.column_parallel(x, [gate, up], gated=True), down)
