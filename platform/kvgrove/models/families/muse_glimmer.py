"""Muse Glimmer: gated attention, windows with RoPE, and full layers without positions."""

from dataclasses import replace
from typing import Literal

from kvgrove.kernels.ops import Activation
from kvgrove.models.family import FULL, SLIDING, Family, LayerCount, Size
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.graph import HeadNorms
from kvgrove.models.layers.attention import OutputGate
from kvgrove.models.layers.model import Block, Model
from kvgrove.models.layers.rope import Rope
from kvgrove.models.weights.declarations import RMSNorm, Vector


class MuseGlimmer(Family, kw_only=True):
    model_type = "muse_glimmer_text"
    architecture = multimodal_architecture = "MuseGlimmerForConditionalGeneration"
    default_eos_token_id = 200001
    norm_offset = 1.0

    vocab_size: Count = 202048
    hidden_size: Count = 6656
    intermediate_size: Count = 19968
    num_hidden_layers: LayerCount = 52
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    sliding_window: Size | None = 2048
    attention_bias: bool = False
    hidden_activation: Literal["silu"] = "silu"
    layer_rope_theta: list[float] | None = None  # 0 marks a layer without RoPE
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 0.19611613513818404
    final_logit_softcapping: Positive = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_one_for_each_layer("layer_rope_theta", self.layer_rope_theta)

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        head_norm = RMSNorm.unweighted(attention.head_dim, self.rms_norm_eps)
        thetas = self.layer_rope_theta
        has_rope = thetas[index] != 0 if thetas else self.default_layer_type(index) == SLIDING
        attention = replace(
            attention,
            rope=attention.rope if has_rope else Rope(attention.head_dim, theta=None),
            scale=attention.scale * self.qk_scale_factor,
            head_norms=HeadNorms(head_norm, head_norm),
            output_gate=OutputGate("gate_proj", Activation.SIGMOID, is_per_head=False),
        )
        return self.sandwich_blocks(index, attention, self.mlp(index), self.post_norm_eps)

    def model(self) -> Model:
        return replace(
            super().model(),
            embedding_norm=RMSNorm.unweighted(self.hidden_size, self.rms_norm_eps),
            final_norm=RMSNorm(Vector("model.norm.weight", self.hidden_size), self.rms_norm_eps),
            logit_scale=self.output_multiplier,
            logit_soft_cap=self.final_logit_softcapping,
        )

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (self.num_hidden_layers - 1 - index) % 4 else FULL
