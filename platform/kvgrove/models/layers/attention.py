"""Causal self-attention with grouped KV heads."""

from dataclasses import dataclass, replace

from kvgrove.kernels.ops import Activation, Value
from kvgrove.models.graph import Graph, HeadNorms, KVGroup, KVLayer
from kvgrove.models.layers.rope import Rope
from kvgrove.models.weights.declarations import Projection, RMSNorm, Section, Split, Vector


@dataclass(frozen=True)
class OutputGate:
    """Multiplies the attention's result by the activation of a projection of the layer's input."""

    projection: str | None  # None if q_proj has each head's gate after that head's query
    activation: Activation
    is_per_head: bool  # or else for each element


@dataclass(frozen=True, kw_only=True)
class Attention:
    name: str
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores, before the softmax
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None
    head_norms: HeadNorms | None = None
    whole_norm_eps: float | None = None  # if set, all queries have one RMS norm, and all keys one
    has_sinks: bool = False
    output_gate: OutputGate | None = None
    value_projection: str = "v_proj"
    kv_source: str | None = None  # the name of an earlier layer whose KV it reads, having none

    def emit(self, graph: Graph, x: Value) -> Value:
        heads = Split(self.num_heads, f"{self.num_heads} attention heads")
        kv_heads = Split(self.num_kv_heads, f"{self.num_kv_heads} KV heads", replicates=True)
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        query, gate = self._query_and_gate(x.width, heads)
        projections = [query]
        if self.kv_source is None:
            for name in (f"{self.name}.k_proj", f"{self.name}.{self.value_projection}"):
                projections.append(Projection(name, x.width, kv_size, self.qkv_bias, kv_heads))
        qkv = graph.column_parallel(x, projections)
        if self.whole_norm_eps is not None:
            query_weight = Vector(f"{self.name}.q_norm.weight", query_size, split=heads)
            key_weight = Vector(f"{self.name}.k_norm.weight", kv_size, split=kv_heads)
            first_key = len(graph.indices(heads, query_size))
            graph.norm_columns(qkv, 0, RMSNorm(query_weight, self.whole_norm_eps))
            graph.norm_columns(qkv, first_key, RMSNorm(key_weight, self.whole_norm_eps))

        group = KVGroup(heads, kv_heads, self.head_dim, self.rope.rotary_dim, self.window)
        layer = KVLayer(self.kv_source or self.name, self.rope)
        sinks = Vector(f"{self.name}.sinks", self.num_heads, split=heads)
        attended = graph.attention(
            qkv, group, layer, self.scale, self.head_norms, sinks if self.has_sinks else None
        )
        if self.output_gate and gate:
            graph.gate(attended, graph.column_parallel(x, [gate]), self.output_gate.activation)
        output = Projection(f"{self.name}.o_proj", query_size, x.width, self.output_bias, heads)
        return graph.all_reduce(graph.row_parallel(attended, output))

    def _query_and_gate(self, inputs: int, heads: Split) -> tuple[Projection, Projection | None]:
        size = self.num_heads * self.head_dim
        query = Projection(f"{self.name}.q_proj", inputs, size, self.qkv_bias, heads)
        if (gate := self.output_gate) is None:
            return query, None
        if gate.projection is not None:
            gates = self.num_heads if gate.is_per_head else size
            return query, Projection(f"{self.name}.{gate.projection}", inputs, gates, split=heads)

        def half(start: int) -> Projection:
            section = Section(start, self.head_dim, heads, self.num_heads, 2 * self.head_dim)
            return replace(query, outputs=2 * size, sections=(section,))

        return half(0), half(self.head_dim)
