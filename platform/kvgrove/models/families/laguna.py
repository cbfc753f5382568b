"""Laguna: gated attention whose heads and RoPE differ by layer, and a sigmoid router."""

from dataclasses import replace
from typing import Any, Literal

from kvgrove.kernels.ops import Activation, Routing
from kvgrove.models.family import FULL, SLIDING, ExpertCount, Family, LayerCount, Size
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.attention import OutputGate
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts, Router
from kvgrove.models.layers.model import Block
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming

_DEFAULT_ROPE = {
    FULL: {"rope_theta": 500_000.0, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_theta": 10_000.0},
}


class Laguna(Family, kw_only=True):
    model_type = "laguna"
    architecture = "LagunaForCausalLM"
    ships_own_code = True

    vocab_size: Count = 100352
    hidden_size: Count = 2048
    intermediate_size: Count = 8192
    num_hidden_layers: LayerCount = 40
    num_attention_heads: Count = 48
    num_attention_heads_per_layer: list[Count] | None = None
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    sliding_window: Size | None = 512
    attention_bias: bool = False
    gating: bool | str = True
    partial_rotary_factor: Positive | None = None  # each layer type's own entry decides
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = True
    moe_routed_scaling_factor: Positive = 1.0
    moe_router_logit_softcapping: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("num_attention_heads_per_layer", "mlp_layer_types"):
            self.check_one_for_each_layer(key, getattr(self, key))
        if not self.norm_topk_prob:
            raise Unsupported("norm_topk_prob", False, "Laguna's router always normalises.")

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        gate = OutputGate("g_proj", Activation.SOFTPLUS, self.gating in (True, "per-head"))
        attention = replace(attention, head_norms=self.head_norms(attention), output_gate=gate)
        is_dense = self.mlp_layer_types[index] == "dense" if self.mlp_layer_types else index == 0
        mlp = self.mlp(index) if is_dense else self._mixture(f"model.layers.{index}.mlp")
        return self.pre_norm_blocks(index, attention, mlp)

    def head_shape(self, index: int) -> tuple[int, int, int]:
        heads, kv_heads, head_dim = super().head_shape(index)
        by_layer = self.num_attention_heads_per_layer
        return by_layer[index] if by_layer else heads, kv_heads, head_dim

    def default_layer_type(self, index: int) -> str:
        return FULL

    def rope_options(self, index: int) -> dict[str, Any]:
        return self.rope_options_by_type(index, _DEFAULT_ROPE)

    def naming(self) -> Naming:
        bias = (r"\.experts\.e_score_correction_bias", ".gate.e_score_correction_bias")
        return Naming(renames=(bias, (r"\.shared_expert\.", ".shared_experts.")))

    def _mixture(self, name: str) -> MixtureOfExperts:
        scale, shared_size = self.moe_routed_scaling_factor, self.shared_expert_intermediate_size
        routing = Routing(self.num_experts_per_tok, uses_sigmoid=True, scale=scale)
        router = Router(
            name=f"{name}.gate",
            routing=routing,
            soft_cap=max(self.moe_router_logit_softcapping, 0),
            selection_bias=f"{name}.gate.e_score_correction_bias",
        )
        return MixtureOfExperts(
            router,
            self.experts(f"{name}.experts", self.num_experts, self.moe_intermediate_size, routing),
            GatedMLP(name=f"{name}.shared_experts", intermediate_size=shared_size),
        )
