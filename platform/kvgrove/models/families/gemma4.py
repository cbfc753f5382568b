"""Gemma 4: dense, with experts beside the MLP, or small with shared KV and per-layer embeddings."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from kvgrove.kernels.ops import Activation, Routing
from kvgrove.models.families.gemma3 import Gemma3
from kvgrove.models.family import FULL, SLIDING, ExpertCount, LayerCount, Size
from kvgrove.models.folder.files import Count
from kvgrove.models.graph import HeadNorms
from kvgrove.models.layers.attention import Attention
from kvgrove.models.layers.gemma import (
    ParallelExperts,
    PerLayerEmbeddings,
    PerLayerInput,
    ResidualScale,
)
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts, Router
from kvgrove.models.layers.model import Block, Model
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming, RMSNorm, Vector

_DEFAULT_ROPE = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
    SLIDING: {"rope_theta": 10_000.0},
}


class _LayerKeys(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma3, kw_only=True):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    multimodal_architecture = "Gemma4ForConditionalGeneration"
    norm_offset = 0.0

    vocab_size: Count = 262144
    num_hidden_layers: LayerCount = 30
    sliding_window: Size | None = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _LayerKeys] | None = None  # by index, in place of the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Size | None = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def blocks(self, index: int) -> list[Block]:
        name, mlp = f"model.layers.{index}", self.mlp(index, glu=Activation.GELU)
        if self.use_double_wide_mlp and index >= self._layers_with_kv:
            mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        blocks = self.sandwich_blocks(index, self._attention(index), mlp)
        if self.enable_moe_block:
            blocks[1] = self._parallel_experts(index, mlp)
        if width := self.hidden_size_per_layer_input:
            per_layer_input = PerLayerInput(
                name=name,
                index=index,
                activation=Activation.GELU,
                projection_norm=self.norm("model.per_layer_projection_norm", width),
                post_norm=self.layer_norm(index, "post_per_layer_input_norm"),
            )
            blocks.append(per_layer_input)
        return [*blocks, ResidualScale(f"{name}.layer_scalar")]

    def model(self) -> Model:
        model = super().model()
        if not (width := self.hidden_size_per_layer_input):
            return model
        if (vocab_size := self.vocab_size_per_layer_input) < self.vocab_size:
            raise Unsupported("vocab_size_per_layer_input", vocab_size, "It is under vocab_size.")
        first = PerLayerEmbeddings(
            vocab_size=vocab_size, layers=self.num_hidden_layers, width=width
        )
        return replace(model, blocks=[first, *model.blocks])

    def head_shape(self, index: int) -> tuple[int, int, int]:
        heads, kv_heads, head_dim = super().head_shape(index)
        own = _LayerKeys()
        if self.per_layer_config is not None:
            by_index = {key.lstrip("0") or "0": each for key, each in self.per_layer_config.items()}
            own = by_index.get(str(index), own)
        elif self.layer_type(index) == FULL:
            global_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerKeys(self.global_head_dim, global_kv_heads)
        return heads, own.num_key_value_heads or kv_heads, own.head_dim or head_dim

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def rope_options(self, index: int) -> dict[str, Any]:
        return self.rope_options_by_type(index, _DEFAULT_ROPE)

    def naming(self) -> Naming:
        """Checkpoints have KV weights for the layers that compute no KV."""
        sharing = "|".join(map(str, range(self._layers_with_kv, self.num_hidden_layers)))
        return Naming(
            renames=((r"\.moe\.experts\.", ".experts."),),  # as some NVFP4 exports have them
            unused=(rf"model\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*",),
        )

    @property
    def _layers_with_kv(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _attention(self, index: int) -> Attention:
        attention = replace(self.attention(index, bias=self.attention_bias), scale=1.0)
        query_norm, key_norm, _ = self.head_norms(attention)
        layer_type = self.layer_type(index)
        if index < self._layers_with_kv:
            shares_projection = self.attention_k_eq_v and layer_type == FULL
            return replace(
                attention,
                head_norms=HeadNorms(query_norm, key_norm, norms_values=True),
                value_projection="k_proj" if shares_projection else "v_proj",
            )
        alike = [
            each for each in range(self._layers_with_kv) if self.layer_type(each) == layer_type
        ]
        if not alike or self.head_shape(alike[-1]) != self.head_shape(index):
            advice = f"It leaves no {layer_type} layer whose KV the layer {index} could read."
            raise Unsupported("num_kv_shared_layers", self.num_kv_shared_layers, advice)
        source = self.attention(alike[-1]).name
        return replace(attention, head_norms=HeadNorms(query_norm, query_norm), kv_source=source)

    def _parallel_experts(self, index: int, mlp: GatedMLP) -> ParallelExperts:
        count, top_k, size = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if count is None or top_k is None or size is None:
            advice = "It needs num_experts, top_k_experts and moe_intermediate_size."
            raise Unsupported("enable_moe_block", True, advice)
        name, routing = f"model.layers.{index}", Routing(top_k)
        scales = f"{name}.router.per_expert_scale"
        router = Router(name=f"{name}.router.proj", routing=routing, expert_scales=scales)
        experts = replace(self.experts(f"{name}.experts", count, size, routing), glu=mlp.glu)
        weight = Vector(f"{name}.router.scale", self.hidden_size, factor=self.hidden_size**-0.5)
        return ParallelExperts(
            mlp=mlp,
            mlp_norms=(
                self.layer_norm(index, "pre_feedforward_layernorm"),
                self.layer_norm(index, "post_feedforward_layernorm_1"),
            ),
            experts=MixtureOfExperts(router, experts),
            expert_norms=(
                self.layer_norm(index, "pre_feedforward_layernorm_2"),
                self.layer_norm(index, "post_feedforward_layernorm_2"),
            ),
            router_norm=RMSNorm(weight, self.rms_norm_eps),
            post_norm=self.layer_norm(index, "post_feedforward_layernorm"),
        )
