"""Qwen2 and Qwen2.5: Llama's layers with biases on the queries, keys and values."""

from dataclasses import replace

from kvgrove.models.family import FULL, SLIDING, Family, Size
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Block


class Qwen2(Family, kw_only=True):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    sliding_window: Size | None = 4096
    use_sliding_window: bool | None = None
    max_window_layers: int = 28

    def blocks(self, index: int) -> list[Block]:
        attention = replace(self.attention(index), qkv_bias=True)
        return self.pre_norm_blocks(index, attention, self.mlp(index))

    def default_layer_type(self, index: int) -> str:
        return SLIDING if index >= self.max_window_layers else FULL

    def window(self, index: int) -> int | None:
        return super().window(index) if self.use_sliding_window else None
