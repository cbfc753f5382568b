"""The refusal of a config.json."""

import json
from typing import Any

# Keys of config.json that only a model with such a layer has.
_TELLTALE_KEYS = {
    "kv_lora_rank": "multi-head latent attention",
    "index_topk": "a sparse attention indexer",
    "indexer_budget": "a sparse attention indexer",
    "hc_count": "hyper-connections",
    "ple_layer_ids": "n-gram embeddings",
    "linear_attn_config": "Kimi delta attention",
    "mamba_dt_rank": "Mamba-1 layers",
    "attention_chunk_size": "chunked attention",
}


class Unsupported(Exception):
    """A key of config.json has a value that kvgrove would run wrongly."""

    def __init__(self, key: str, value: object, advice: str = "") -> None:
        shown = json.dumps(value)
        if len(shown) > 200:
            shown = shown[:200] + "…"
        super().__init__(f"{key} = {shown} is not supported. {advice}".rstrip())


def missing_layers(raw: dict[str, Any]) -> str:
    """A sentence that names the layers which an unknown architecture needs, or an empty string."""
    text = raw.get("text_config")
    keys = raw | text if isinstance(text, dict) else raw
    layers = dict.fromkeys(layer for key, layer in _TELLTALE_KEYS.items() if keys.get(key))
    return f"It has {' and '.join(layers)}, which kvgrove lacks. " if layers else ""
