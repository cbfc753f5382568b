"""LFM3: LFM2 with sliding windows, a gate for each attention head, and norms after each layer."""

from dataclasses import replace
from typing import Any

from kvgrove.kernels.ops import Activation
from kvgrove.models.families.lfm2 import CONVOLUTION, Lfm2
from kvgrove.models.family import FULL, SLIDING, LayerCount, Size, Taps
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.attention import Attention, OutputGate
from kvgrove.models.layers.model import Block, Layer, PreNorm
from kvgrove.models.weights.declarations import Naming

_DEFAULT_ROPES = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.5},
}


class Lfm3(Lfm2, kw_only=True):
    model_type = "lfm3"
    architecture = "Lfm3ForCausalLM"
    multimodal_architecture = None
    default_eos_token_id = 124900
    known_layer_types = (FULL, SLIDING, CONVOLUTION)

    vocab_size: Count = 128000
    hidden_size: Count = 2048
    intermediate_size: Count = 7680
    num_hidden_layers: LayerCount = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 128
    sliding_window: Size | None = 256
    conv_L_cache: Taps = 7
    attention_bias: bool = False
    use_attention_gate: bool = True
    use_sandwich_norm: bool = True

    def blocks(self, index: int) -> list[Block]:
        def block(name: str, layer: Layer) -> Block:
            after = self.layer_norm(index, f"post_{name}") if self.use_sandwich_norm else None
            return PreNorm(self.layer_norm(index, name), layer, after)

        return [block("operator_norm", self.operator(index)), block("ffn_norm", self.mlp(index))]

    def normed_attention(self, index: int) -> Attention:
        gate = OutputGate("g_proj", Activation.SIGMOID, is_per_head=True)
        return replace(
            super().normed_attention(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            output_gate=gate if self.use_attention_gate else None,
        )

    def default_layer_type(self, index: int) -> str:
        if index % 4 == 2:
            return FULL
        return SLIDING if index and index % 4 == 0 else CONVOLUTION

    def rope_options(self, index: int) -> dict[str, Any]:
        return self.rope_options_by_type(index, _DEFAULT_ROPES)

    def naming(self) -> Naming:
        gate = (r"\.self_attn\.gate_proj\.", ".self_attn.g_proj.")
        return Naming((gate, *super().naming().renames))
