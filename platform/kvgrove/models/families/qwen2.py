"""Qwen2 and Qwen2.5: Llama's layers with biases on the queries, keys and values."""

from dataclasses import replace

from kvgrove.models.family import Family, Window
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Block


class Qwen2(Family, kw_only=True):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    sliding_window: Window | None = 4096
    use_sliding_window: bool | None = None
    max_window_layers: int = 28

    def blocks(self, index: int) -> list[Block]:
        attention = replace(self.attention(index), qkv_bias=True)
        return self.pre_norm_blocks(index, attention, self.mlp(index))

    def window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = index >= self.max_window_layers
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None
