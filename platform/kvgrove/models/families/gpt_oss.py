"""gpt-oss: attention sinks, a short window in every second layer, and experts with biases."""

from dataclasses import replace
from typing import Any

from kvgrove.kernels.ops import ClampedSwiGLU, Routing
from kvgrove.models.family import FULL, SLIDING, ExpertCount, Family, LayerCount, Size
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.mlp import MixtureOfExperts, Router
from kvgrove.models.layers.model import Block

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Family, kw_only=True):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    default_dtype = "bfloat16"
    overflows_float16 = True
    default_rope_theta = 150_000.0

    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def blocks(self, index: int) -> list[Block]:
        name, routing = f"model.layers.{index}.mlp", Routing(self.num_experts_per_tok)
        attention = replace(self.attention(index, bias=self.attention_bias), has_sinks=True)
        experts = replace(
            self.experts(
                f"{name}.experts", self.num_local_experts, self.intermediate_size, routing
            ),
            glu=ClampedSwiGLU(self.swiglu_alpha, self.swiglu_limit),
            has_bias=True,
            is_interleaved=True,
        )
        router = Router(name=f"{name}.router", routing=routing, has_bias=True)
        return self.pre_norm_blocks(index, attention, MixtureOfExperts(router, experts))

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def rope_options(self, index: int) -> dict[str, Any]:
        is_given = self.rope_scaling or self.rope_parameters
        return super().rope_options(index) | ({} if is_given else _DEFAULT_ROPE)
