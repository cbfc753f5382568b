"""Reads the RoPE parameters of a config.json."""

from typing import Any

import msgspec

from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.rope import LinearScaling, Llama3Scaling, QueryScaling, Rope, YarnScaling
from kvgrove.models.unsupported import Unsupported

_SCALINGS: dict[str, type[LinearScaling | Llama3Scaling | YarnScaling] | None] = {
    "default": None,
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": YarnScaling,
    "proportional": None,
}
_KNOWN_KEYS = {*Llama3Scaling.__struct_fields__, *YarnScaling.__struct_fields__}


def read_rope(key: str, parameters: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
    """`parameters` has `rope_theta`, and stands under `key` in the file."""
    options = {name: value for name, value in parameters.items() if value is not None}
    old_type = options.pop("type", "default")
    rope_type = options.pop("rope_type", old_type)
    if not isinstance(rope_type, str) or rope_type not in _SCALINGS:
        raise Unsupported(f"{key}.rope_type", rope_type, f"Supported: {', '.join(_SCALINGS)}.")
    theta = _convert(f"{key}.rope_theta", options.pop("rope_theta", None), Positive)
    share_key = f"{key}.partial_rotary_factor"
    share = _convert(share_key, options.pop("partial_rotary_factor", 1), Positive)
    rotary_dim = int(head_dim * share) if share <= 1 else 0
    if rotary_dim == 0 or rotary_dim % 2:
        raise Unsupported(share_key, share, "It must leave an even part of a head to rotate.")
    beta = _convert(key, options.pop("llama_4_scaling_beta", None), float | None)
    for name, value in options.items():
        if name not in _KNOWN_KEYS:
            raise Unsupported(f"{key}.{name}", value)
    trained_tokens = options.setdefault("original_max_position_embeddings", max_positions)
    query_scaling = QueryScaling(beta, _convert(key, trained_tokens, Count)) if beta else None

    scaling = None
    if (scaling_type := _SCALINGS[rope_type]) is not None:
        scaling = _convert(key, options, scaling_type)
    elif options.get("factor") not in (None, 1):
        raise Unsupported(f"{key}.factor", options["factor"], "It needs a rope_type that scales.")
    if rope_type == "yarn" and theta <= 1:
        raise Unsupported(f"{key}.rope_theta", theta, "YaRN needs more than 1.")
    if rope_type == "proportional":
        return Rope(head_dim, theta, None, rotary_dim // 2, query_scaling)
    return Rope(rotary_dim, theta, scaling, None, query_scaling)


def without_axes(parameters: dict[str, Any]) -> dict[str, Any]:
    """A multimodal RoPE's parameters for text, which has the same position on every axis."""
    return {key: value for key, value in parameters.items() if not key.startswith("mrope_")}


def _convert(key: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Unsupported(key, value, f"{error}.") from error
