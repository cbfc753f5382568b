"""Llama 1 to 3, and the many models that are saved as one."""

from kvgrove.models.family import Family
from kvgrove.models.layers.model import Block


class Llama(Family, kw_only=True):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    default_eos_token_id = 2

    attention_bias: bool = False
    mlp_bias: bool = False

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        return self.pre_norm_blocks(index, attention, self.mlp(index, bias=self.mlp_bias))
