"""Qwen3-MoE and Qwen3-Coder: Qwen3 with a softmax router and no shared expert."""

from kvgrove.kernels.ops import Routing
from kvgrove.models.families.qwen3 import Qwen3
from kvgrove.models.family import SLIDING, ExpertCount, LayerCount
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.mlp import MixtureOfExperts, Router
from kvgrove.models.layers.model import Layer


class Qwen3Moe(Qwen3, kw_only=True):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"

    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    moe_intermediate_size: Count = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # transformers also saves it under this name
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def feed_forward(self, index: int) -> Layer:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(index)
        name, count = f"model.layers.{index}.mlp", self.num_local_experts or self.num_experts
        routing = Routing(self.num_experts_per_tok, normalizes=self.norm_topk_prob)
        experts = self.experts(f"{name}.experts", count, self.moe_intermediate_size, routing)
        return MixtureOfExperts(Router(name=f"{name}.gate", routing=routing), experts)

    def default_layer_type(self, index: int) -> str:
        return SLIDING
