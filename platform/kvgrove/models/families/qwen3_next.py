"""Qwen3-Next: the layers of Qwen3.5-MoE, with the delta net's input projections interleaved."""

from dataclasses import replace

from kvgrove.kernels.ops import Routing
from kvgrove.models.families.qwen3_5 import Qwen35Moe
from kvgrove.models.family import ExpertCount, LayerCount
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Layer
from kvgrove.models.layers.recurrent import GatedDeltaNet


class Qwen3Next(Qwen35Moe, kw_only=True):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    multimodal_architecture = None

    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 48
    num_experts: ExpertCount = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def delta_net(self, index: int) -> GatedDeltaNet:
        return replace(super().delta_net(index), is_interleaved=True)

    def feed_forward(self, index: int) -> Layer:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(index)
        routing = Routing(self.num_experts_per_tok, normalizes=self.norm_topk_prob)
        return self.mixture(index, routing)
