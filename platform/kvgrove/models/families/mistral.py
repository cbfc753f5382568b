"""Mistral: Llama's layers with no biases, and by default a sliding window."""

from kvgrove.models.family import Family, Size
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.model import Block


class Mistral(Family, kw_only=True):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    multimodal_architecture = "Mistral3ForConditionalGeneration"
    default_eos_token_id = 2

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Size | None = 4096

    def blocks(self, index: int) -> list[Block]:
        return self.pre_norm_blocks(index, self.attention(index), self.mlp(index))
