"""MiniMax M2: Mixtral with a sigmoid router, partial RoPE, and one norm over all heads."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvgrove.kernels.ops import Routing
from kvgrove.models.families.mixtral import Mixtral
from kvgrove.models.family import ExpertCount, LayerCount
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.mlp import Router
from kvgrove.models.layers.model import Block
from kvgrove.models.weights.declarations import Naming


class MiniMaxM2(Mixtral, kw_only=True):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    ships_own_code = True
    default_dtype = "bfloat16"
    default_eos_token_id = 200020
    default_rope_theta = 5_000_000.0

    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: LayerCount = 62
    num_attention_heads: Count = 48
    head_dim: Count | None = 128
    max_position_embeddings: Count = 196608
    rms_norm_eps: Positive = 1e-6
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    num_mtp_modules: Annotated[int, Meta(ge=0, le=64)] = 0
    scoring_func: Literal["sigmoid"] = "sigmoid"
    attn_type_list: list[Literal[1]] | None = None  # 0 marks linear attention
    rotary_dim: Count | None = None
    partial_rotary_factor: Positive | None = None

    def blocks(self, index: int) -> list[Block]:
        name = f"model.layers.{index}.mlp"
        attention = replace(self.attention(index), whole_norm_eps=self.rms_norm_eps)
        router = Router(
            name=f"{name}.gate",
            routing=Routing(self.num_experts_per_tok, uses_sigmoid=True),
            selection_bias=f"{name}.e_score_correction_bias",
        )
        return self.pre_norm_blocks(index, attention, self.mixture(index, router))

    def rope_options(self, index: int) -> dict[str, Any]:
        *_, head_dim = self.head_shape(index)
        share = self.partial_rotary_factor or (self.rotary_dim or head_dim) / head_dim
        return {"partial_rotary_factor": share} | super().rope_options(index)

    def naming(self) -> Naming:
        """The layers after the last are for multi-token prediction."""
        extra = range(self.num_hidden_layers, self.num_hidden_layers + self.num_mtp_modules)
        layers = tuple(rf"model\.layers\.{index}\..*" for index in extra)
        return replace(super().naming(), unused=(r"(model\.)?mtp\..*", *layers))
