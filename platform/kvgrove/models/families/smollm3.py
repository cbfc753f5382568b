"""SmolLM3: Llama's layers, of which every fourth has no rotary positions."""

from dataclasses import replace

from kvgrove.models.families.llama import Llama
from kvgrove.models.family import FULL, SLIDING, LayerCount
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Block
from kvgrove.models.layers.rope import Rope


class SmolLM3(Llama, kw_only=True):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    default_eos_token_id = 128001
    default_rope_theta = 2_000_000.0

    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_one_for_each_layer("no_rope_layers", self.no_rope_layers)

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        if not self._has_rope(index):
            attention = replace(attention, rope=Rope(attention.head_dim, theta=None))
        return self.pre_norm_blocks(index, attention, self.mlp(index, bias=self.mlp_bias))

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.use_sliding_window and not self._has_rope(index) else FULL

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[index])
