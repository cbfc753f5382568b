"""Gemma 3: five windows to each full layer, norms around every layer, and GELU."""

from dataclasses import replace
from typing import Any, Literal

from kvgrove.kernels.ops import Activation
from kvgrove.models.family import FULL, SLIDING, Family, LayerCount, Size
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.model import Block, Model


class Gemma3(Family, kw_only=True):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    multimodal_architecture = "Gemma3ForConditionalGeneration"
    overflows_float16 = True
    default_eos_token_id = 1
    norm_offset = 1.0

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 4096
    sliding_window_pattern: Count = 6
    attention_bias: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: str | None = None  # old configs have it, and transformers ignores it
    query_pre_attn_scalar: Positive = 256
    rope_local_base_freq: Positive = 10_000.0
    final_logit_softcapping: Positive | None = None

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        scale = self.query_pre_attn_scalar**-0.5
        attention = replace(attention, scale=scale, head_norms=self.head_norms(attention))
        return self.sandwich_blocks(index, attention, self.mlp(index, glu=Activation.GELU))

    def model(self) -> Model:
        return replace(
            super().model(),
            embedding_scale=self.hidden_size**0.5,
            logit_soft_cap=self.final_logit_softcapping,
        )

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def rope_options(self, index: int) -> dict[str, Any]:
        defaults = {
            FULL: {"rope_theta": self.rope_theta or 1_000_000.0},
            SLIDING: {"rope_theta": self.rope_local_base_freq},
        }
        options = self.rope_options_by_type(index, defaults)
        return options | (self.rope_scaling or {}) if self.layer_type(index) == FULL else options
