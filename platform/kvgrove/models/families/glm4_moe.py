"""GLM-4.5 to 4.7: partial RoPE, dense first layers, a sigmoid router and a shared expert."""

from dataclasses import replace
from typing import Any

from kvgrove.kernels.ops import Routing
from kvgrove.models.family import ExpertCount, Family, LayerCount, Size
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts, Router
from kvgrove.models.layers.model import Block
from kvgrove.models.weights.declarations import Naming


class Glm4Moe(Family, kw_only=True):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"

    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    partial_rotary_factor: Positive = 0.5
    first_k_dense_replace: Size = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: ExpertCount = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def blocks(self, index: int) -> list[Block]:
        attention = replace(self.attention(index), qkv_bias=self.attention_bias)
        if self.use_qk_norm:
            attention = replace(attention, head_norms=self.head_norms(attention))
        is_dense = index < self.first_k_dense_replace
        mlp = self.mlp(index) if is_dense else self._mixture(f"model.layers.{index}.mlp")
        return self.pre_norm_blocks(index, attention, mlp)

    def rope_options(self, index: int) -> dict[str, Any]:
        return {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_options(index)

    def naming(self) -> Naming:
        """The layer after the last is for multi-token prediction."""
        return Naming(unused=(rf"model\.layers\.{self.num_hidden_layers}\..*",))

    def _mixture(self, name: str) -> MixtureOfExperts:
        routing = Routing(
            self.num_experts_per_tok,
            uses_sigmoid=True,
            normalizes=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
        )
        size, bias = self.moe_intermediate_size, f"{name}.gate.e_score_correction_bias"
        return MixtureOfExperts(
            Router(name=f"{name}.gate", routing=routing, selection_bias=bias),
            self.experts(f"{name}.experts", self.n_routed_experts, size, routing),
            GatedMLP(name=f"{name}.shared_experts", intermediate_size=size * self.n_shared_experts),
        )
