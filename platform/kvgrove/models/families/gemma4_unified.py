"""Gemma 4 12B: a dense Gemma 4 whose checkpoint embeds images and audio without towers."""

from kvgrove.models.families.gemma4 import Gemma4
from kvgrove.models.family import Size
from kvgrove.models.folder.files import Count


class Gemma4Unified(Gemma4, kw_only=True):
    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"
    multimodal_architecture = "Gemma4UnifiedForConditionalGeneration"

    max_position_embeddings: Count = 262144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: Size | None = 0
