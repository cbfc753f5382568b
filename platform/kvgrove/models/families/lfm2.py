"""LFM2 and LFM2.5: gated short convolutions between a few attention layers."""

from dataclasses import replace
from typing import ClassVar

from kvgrove.kernels.ops import Routing
from kvgrove.models.family import FULL, ExpertCount, Family, Size, Taps
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.attention import Attention
from kvgrove.models.layers.mlp import MixtureOfExperts, Router
from kvgrove.models.layers.model import Block, Layer, PreNorm
from kvgrove.models.layers.recurrent import ShortConvolution
from kvgrove.models.weights.declarations import Naming

CONVOLUTION = "conv"


class Lfm2(Family, kw_only=True):
    model_type = "lfm2"
    architecture = "Lfm2ForCausalLM"
    multimodal_architecture: ClassVar[str | None] = "Lfm2VlForConditionalGeneration"
    default_eos_token_id = 2
    default_rope_theta = 1_000_000.0
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, CONVOLUTION)

    vocab_size: Count = 65536
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # the older name, which outranks it
    norm_eps: Positive = 1e-5
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Taps = 3
    conv_bias: bool = False
    block_ff_dim: Count | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rms_norm_eps = self.norm_eps
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    def blocks(self, index: int) -> list[Block]:
        return [
            PreNorm(self.layer_norm(index, "operator_norm"), self.operator(index)),
            PreNorm(self.layer_norm(index, "ffn_norm"), self.feed_forward(index)),
        ]

    def operator(self, index: int) -> Layer:
        if self.layer_type(index) != CONVOLUTION:
            return self.normed_attention(index)
        name = f"model.layers.{index}.conv"
        return ShortConvolution(name=name, taps=self.conv_L_cache, bias=self.conv_bias)

    def normed_attention(self, index: int) -> Attention:
        attention = self.attention(index)
        return replace(attention, head_norms=self.head_norms(attention))

    def feed_forward(self, index: int) -> Layer:
        size = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        return replace(self.mlp(index), intermediate_size=size)

    def default_layer_type(self, index: int) -> str:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else CONVOLUTION

    def naming(self) -> Naming:
        renames = (
            (r"^model\.embedding_norm\.", "model.norm."),
            (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
            (r"\.([qk])_layernorm\.", r".\1_norm."),
            (r"\.feed_forward\.", ".mlp."),
            (r"\.w1\b", ".gate_proj"),
            (r"\.w3\b", ".up_proj"),
            (r"\.w2\b", ".down_proj"),
        )
        return Naming(renames)


class Lfm2Moe(Lfm2, kw_only=True):
    model_type = "lfm2_moe"
    architecture = "Lfm2MoeForCausalLM"
    multimodal_architecture = None
    ships_own_code = True

    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    num_dense_layers: Size = 2
    moe_intermediate_size: Count = 1792
    num_experts: ExpertCount = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def feed_forward(self, index: int) -> Layer:
        if index < self.num_dense_layers:
            return self.mlp(index)
        name = f"model.layers.{index}.mlp"
        routing = Routing(
            self.num_experts_per_tok,
            uses_sigmoid=True,
            normalizes=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        bias = f"{name}.expert_bias" if self.use_expert_bias else None
        return MixtureOfExperts(
            Router(name=f"{name}.gate", routing=routing, selection_bias=bias),
            self.experts(f"{name}.experts", self.num_experts, self.moe_intermediate_size, routing),
        )
