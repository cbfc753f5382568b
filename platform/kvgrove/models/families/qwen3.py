"""Qwen3: Qwen2 with an RMS norm on each query and key head, and by default no biases."""

from dataclasses import replace

from kvgrove.models.families.qwen2 import Qwen2
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Block, Layer


class Qwen3(Qwen2, kw_only=True):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        attention = replace(attention, head_norms=self.head_norms(attention))
        return self.pre_norm_blocks(index, attention, self.feed_forward(index))

    def feed_forward(self, index: int) -> Layer:
        return self.mlp(index)
