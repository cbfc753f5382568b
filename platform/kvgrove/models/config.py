"""A model folder's config.json, in one form for all families. Imports no torch."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvgrove.errors import StartError
from kvgrove.model_files import convert, read_object
from kvgrove.models.end_tokens import read_end_tokens

_Count = Annotated[int, Meta(gt=0, lt=2**31)]
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

DTYPES = ("float32", "bfloat16", "float16")
ROPE_TYPES = ("default", "linear", "llama3")


class LinearScaling(Struct, frozen=True):
    factor: _Positive


class Llama3Scaling(Struct, frozen=True):
    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Count

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be greater than low_freq_factor")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context_tokens: int
    context_note: str  # for the operator, when the context is shorter than the model's own
    dtype: str  # the checkpoint's, one of DTYPES
    eos_token_ids: frozenset[int]
    norm_eps: float
    rope_theta: float
    rope_scaling: LinearScaling | Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool
    attention_output_bias: bool
    mlp_bias: bool
    head_norm: bool


class _Saved(Struct, kw_only=True):
    """The keys of config.json that are read, with the defaults that all families share."""

    vocab_size: _Count
    intermediate_size: _Count
    max_position_embeddings: _Count
    hidden_size: _Count = 4096
    num_hidden_layers: _Count = 32
    num_attention_heads: _Count = 32
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: _Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    auto_map: dict[str, Any] | None = None


_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
# What transformers assumes for an absent key, which differs from a key that is null.
_DEFAULTS = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}
_DEFAULT_END_TOKENS = {"llama": {2}, "mistral": {2}}

# Options that would change the function, each with the values that leave it alone.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "quantization_config": (None, {}),
    "compression_config": (None, {}),
    "quantization": (None, {}),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "attention_chunk_size": (None,),
    "dual_chunk_attention_config": (None, {}),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "per_layer_config": (None, {}),
}


def read_config(folder: Path) -> ModelConfig:
    """Raises StartError for a folder that is broken or that the decoder would run wrongly."""
    path = folder / "config.json"
    if not folder.is_dir():
        problem = "is a file, not a folder" if folder.exists() else "does not exist"
        raise StartError(f"The model folder {folder} {problem}.")
    if not path.exists():
        raise StartError(f"{folder} has no config.json, so it is not a transformers model folder.")
    return read_config_file(path)


def read_config_file(path: Path) -> ModelConfig:
    """End tokens may also come from the files beside it."""
    folder = path.parent
    raw = read_object(path)
    family = _family(raw, path)
    for key, neutral in _NEUTRAL_VALUES.items():
        if key in raw and raw[key] not in neutral:
            raise _unsupported(path, key, raw[key])
    saved = convert(_DEFAULTS[family] | raw, _Saved, path)
    if saved.auto_map and "AutoModelForCausalLM" in saved.auto_map:
        advice = f"It names custom code; remove it if the model is a plain {family}."
        raise _unsupported(path, "auto_map", saved.auto_map, advice)

    heads = saved.num_attention_heads
    kv_heads = saved.num_key_value_heads or heads
    head_dim = saved.head_dim or saved.hidden_size // heads
    if heads % kv_heads:
        raise StartError(
            f"{path}: num_attention_heads ({heads}) is not a multiple of "
            f"num_key_value_heads ({kv_heads})."
        )
    if head_dim == 0 or head_dim % 2:
        raise _unsupported(path, "head_dim", head_dim, "Rotary heads have a positive, even size.")
    dtype = (saved.dtype or saved.torch_dtype or "float32").removeprefix("torch.")
    if dtype not in DTYPES:
        key = "dtype" if saved.dtype else "torch_dtype"
        raise _unsupported(path, key, dtype, f"Supported: {', '.join(DTYPES)}.")

    rope_theta, rope_scaling = _rope(saved, path)
    max_context_tokens, context_note = _context(saved, family, path)
    end_tokens = read_end_tokens(folder, raw)
    if not end_tokens and "eos_token_id" not in raw:
        end_tokens = _DEFAULT_END_TOKENS.get(family, set())
    attention_bias = saved.attention_bias and family in ("llama", "qwen3")
    return ModelConfig(
        architecture=_ARCHITECTURES[family],
        vocab_size=saved.vocab_size,
        hidden_size=saved.hidden_size,
        intermediate_size=saved.intermediate_size,
        layers=saved.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_context_tokens=max_context_tokens,
        context_note=context_note,
        dtype=dtype,
        eos_token_ids=frozenset(token for token in end_tokens if 0 <= token < saved.vocab_size),
        norm_eps=saved.rms_norm_eps,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=saved.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        attention_output_bias=attention_bias,
        mlp_bias=saved.mlp_bias and family == "llama",
        head_norm=family == "qwen3",
    )


def _family(raw: dict[str, Any], path: Path) -> str:
    names, model_type = raw.get("architectures"), raw.get("model_type")
    advice = f"Supported: {', '.join(_ARCHITECTURES.values())}."
    for family, architecture in _ARCHITECTURES.items():
        # The first Llama conversions spelled it LLaMAForCausalLM.
        if isinstance(names, list) and architecture.lower() in (str(n).lower() for n in names):
            if model_type not in (None, family):
                advice = f"{architecture} has the model_type {family}."
                raise _unsupported(path, "model_type", model_type, advice)
            return family
        if not names and model_type == family:
            return family
    if names:
        raise _unsupported(path, "architectures", names, advice)
    raise _unsupported(path, "model_type", model_type, advice)


def _rope(saved: _Saved, path: Path) -> tuple[float, LinearScaling | Llama3Scaling | None]:
    key = "rope_scaling" if saved.rope_scaling else "rope_parameters"
    options = dict(saved.rope_scaling or saved.rope_parameters or {})
    old_type = options.pop("type", "default")
    rope_type = options.pop("rope_type", old_type)
    if rope_type not in ROPE_TYPES:
        advice = f"Supported: {', '.join(ROPE_TYPES)}."
        raise _unsupported(path, f"{key}.rope_type", rope_type, advice)
    if (partial := options.pop("partial_rotary_factor", None)) not in (None, 1):
        raise _unsupported(path, f"{key}.partial_rotary_factor", partial)
    # A rope_scaling added by hand to a new folder keeps the theta of its rope_parameters.
    theta = options.pop("rope_theta", (saved.rope_parameters or {}).get("rope_theta"))
    if theta is None:
        theta = saved.rope_theta
    theta = convert(theta, _Positive, f"{key}.rope_theta in {path}")

    for name, value in options.items():
        if name not in Llama3Scaling.__struct_fields__:
            raise _unsupported(path, f"{key}.{name}", value)
    if rope_type == "linear":
        return theta, convert(options, LinearScaling, f"{key} in {path}")
    if rope_type == "llama3":
        options.setdefault("original_max_position_embeddings", saved.max_position_embeddings)
        return theta, convert(options, Llama3Scaling, f"{key} in {path}")
    if options.get("factor") not in (None, 1):
        raise _unsupported(path, f"{key}.factor", options["factor"], "It needs a rope_type.")
    return theta, None


def _context(saved: _Saved, family: str, path: Path) -> tuple[int, str]:
    """Inside a sliding window, full attention is the same function."""
    for layer_type in saved.layer_types or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise _unsupported(path, "layer_types", layer_type)
    window, positions = saved.sliding_window, saved.max_position_embeddings
    if family in ("qwen2", "qwen3"):
        if saved.layer_types is None:
            any_layer_slides = saved.max_window_layers < saved.num_hidden_layers
        else:
            any_layer_slides = "sliding_attention" in saved.layer_types
        if not (saved.use_sliding_window and any_layer_slides):
            window = None
    if not window or window >= positions:
        return positions, ""
    return window, (
        f"The context is limited to the model's sliding window of {window:,} tokens, out of "
        f"{positions:,} positions: kvgrove does not slide the window."
    )


def _unsupported(path: Path, key: str, value: object, advice: str = "") -> StartError:
    shown = json.dumps(value)
    if len(shown) > 200:
        shown = shown[:200] + "…"
    return StartError(f"{path}: {key} = {shown} is not supported. {advice}".rstrip())
