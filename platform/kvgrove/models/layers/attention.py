"""Causal self-attention with grouped KV heads."""

from dataclasses import dataclass

from kvgrove.kernels.ops import Value
from kvgrove.models.graph import Graph, KVLayer
from kvgrove.models.layers.rope import Rope
from kvgrove.models.weights.declarations import Projection, RMSNorm, Split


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
    head_norm_eps: float | None = None  # if set, each query and key head has an RMS norm
    window: int | None = None  # no kernel slides it, so `read_config` limits the context to it

    def emit(self, graph: Graph, x: Value) -> Value:
        heads = Split(self.num_heads, f"{self.num_heads} attention heads")
        kv_heads = Split(self.num_kv_heads, f"{self.num_kv_heads} KV heads", replicates=True)
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        qkv = graph.column_parallel(
            x,
            [
                Projection(f"{self.name}.q_proj", x.width, query_size, self.qkv_bias, heads),
                Projection(f"{self.name}.k_proj", x.width, kv_size, self.qkv_bias, kv_heads),
                Projection(f"{self.name}.v_proj", x.width, kv_size, self.qkv_bias, kv_heads),
            ],
        )
        state = KVLayer(heads, kv_heads, self.head_dim, self.rope, self.window)
        attended = graph.attention(qkv, state, self.scale, self._head_norms())
        output = Projection(f"{self.name}.o_proj", query_size, x.width, self.output_bias, heads)
        return graph.row_parallel(attended, output)

    def _head_norms(self) -> tuple[RMSNorm, RMSNorm] | None:
        if self.head_norm_eps is None:
            return None
        return (
            RMSNorm(f"{self.name}.q_norm", self.head_dim, self.head_norm_eps),
            RMSNorm(f"{self.name}.k_norm", self.head_dim, self.head_norm_eps),
        )
