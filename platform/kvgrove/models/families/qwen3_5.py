"""Qwen3.5, 3.6 and 3.8: three gated delta net layers to each layer of gated attention."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from kvgrove.kernels.ops import Activation, Routing
from kvgrove.models.family import FULL, LINEAR, ExpertCount, Family, LayerCount, Taps
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.attention import OutputGate
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts, Router
from kvgrove.models.layers.model import Block, Layer
from kvgrove.models.layers.recurrent import GatedDeltaNet
from kvgrove.models.rope_config import without_axes
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming


class Qwen35(Family, kw_only=True):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    multimodal_architecture: ClassVar[str | None] = "Qwen3_5ForConditionalGeneration"
    known_layer_types = (FULL, LINEAR)
    norm_offset = 1.0

    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Positive = 0.25
    attention_bias: bool = False
    attn_output_gate: bool = True
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Taps = 4
    output_gate_type: Literal["silu", "swish"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.attn_output_gate:
            raise Unsupported("attn_output_gate", False)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise Unsupported(
                "linear_num_key_heads",
                self.linear_num_key_heads,
                f"It must divide linear_num_value_heads, which is {self.linear_num_value_heads}.",
            )

    def blocks(self, index: int) -> list[Block]:
        is_linear = self.layer_type(index) == LINEAR
        mixer = self.delta_net(index) if is_linear else self._gated_attention(index)
        return self.pre_norm_blocks(index, mixer, self.feed_forward(index))

    def delta_net(self, index: int) -> GatedDeltaNet:
        return GatedDeltaNet(
            name=f"model.layers.{index}.linear_attn",
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )

    def feed_forward(self, index: int) -> Layer:
        return self.mlp(index)

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL

    def rope_options(self, index: int) -> dict[str, Any]:
        options = without_axes(super().rope_options(index))
        share = (self.rope_parameters or {}).get("partial_rotary_factor")
        return {"partial_rotary_factor": share or self.partial_rotary_factor} | options

    def naming(self) -> Naming:
        """Text-only checkpoints may keep the multimodal names. `mtp` predicts further tokens."""
        renames = ((r"^model\.language_model\.", "model."),)
        return Naming(renames, unused=(r"mtp\..*", r"model\.visual\..*"))

    def _gated_attention(self, index: int) -> Layer:
        attention = self.attention(index, bias=self.attention_bias)
        gate = OutputGate(None, Activation.SIGMOID, is_per_head=False)
        return replace(attention, head_norms=self.head_norms(attention), output_gate=gate)


class Qwen35Moe(Qwen35, kw_only=True):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    multimodal_architecture: ClassVar[str | None] = "Qwen3_5MoeForConditionalGeneration"

    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8

    def feed_forward(self, index: int) -> Layer:
        return self.mixture(index, Routing(self.num_experts_per_tok))

    def mixture(self, index: int, routing: Routing) -> MixtureOfExperts:
        name, shared_size = f"model.layers.{index}.mlp", self.shared_expert_intermediate_size
        return MixtureOfExperts(
            Router(name=f"{name}.gate", routing=routing),
            self.experts(f"{name}.experts", self.num_experts, self.moe_intermediate_size, routing),
            GatedMLP(name=f"{name}.shared_expert", intermediate_size=shared_size),
            shared_gate=f"{name}.shared_expert_gate",
        )
