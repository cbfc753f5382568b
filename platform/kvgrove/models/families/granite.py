"""Granite 3: Llama's layers with constant factors on the embedding, scores, blocks and logits."""

from dataclasses import replace

from kvgrove.models.families.llama import Llama
from kvgrove.models.folder.files import Positive
from kvgrove.models.layers.model import Block, Model


class Granite(Llama, kw_only=True):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def blocks(self, index: int) -> list[Block]:
        attention = self.attention(index, bias=self.attention_bias)
        attention = replace(attention, scale=self.attention_multiplier)
        return self.pre_norm_blocks(index, attention, self.mlp(index, bias=self.mlp_bias))

    def model(self) -> Model:
        return replace(
            super().model(),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
