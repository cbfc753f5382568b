"""The language models of Qwen3-VL. For text, their three axes of RoPE have one position."""

from typing import Any

from kvgrove.models.families.qwen3 import Qwen3
from kvgrove.models.families.qwen3_moe import Qwen3Moe
from kvgrove.models.family import ExpertCount
from kvgrove.models.folder.files import Count
from kvgrove.models.rope_config import without_axes


class Qwen3VL(Qwen3, kw_only=True):
    model_type = "qwen3_vl_text"
    architecture = multimodal_architecture = "Qwen3VLForConditionalGeneration"
    default_rope_theta = 500_000.0

    max_position_embeddings: Count = 128000

    def rope_options(self, index: int) -> dict[str, Any]:
        return without_axes(super().rope_options(index))


class Qwen3VLMoe(Qwen3Moe, kw_only=True):
    model_type = "qwen3_vl_moe_text"
    architecture = multimodal_architecture = "Qwen3VLMoeForConditionalGeneration"
    default_rope_theta = 500_000.0

    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    moe_intermediate_size: Count = 1408
    num_experts: ExpertCount = 60
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = True

    def rope_options(self, index: int) -> dict[str, Any]:
        return without_axes(super().rope_options(index))
