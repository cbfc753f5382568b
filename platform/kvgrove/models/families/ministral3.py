"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the position."""

from typing import Any

from kvgrove.models.families.mistral import Mistral
from kvgrove.models.family import LayerCount, Size
from kvgrove.models.folder.files import Count, Positive

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral, kw_only=True):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"

    vocab_size: Count = 131072
    num_hidden_layers: LayerCount = 34
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    def rope_options(self, index: int) -> dict[str, Any]:
        if not (self.rope_scaling or self.rope_parameters):
            return _DEFAULT_ROPE
        options = super().rope_options(index)
        options.pop("max_position_embeddings", None)
        return options
