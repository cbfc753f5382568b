"""Reads a model folder's config.json into the layers of its family. Imports no torch."""

import importlib
import pkgutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvgrove.errors import StartError
from kvgrove.models import families
from kvgrove.models.family import Family
from kvgrove.models.folder.end_tokens import read_end_tokens
from kvgrove.models.folder.files import convert, read_object
from kvgrove.models.layers.model import Model
from kvgrove.models.quantization_config import read_quantization
from kvgrove.models.unsupported import Unsupported, missing_layers
from kvgrove.models.weights.declarations import Naming
from kvgrove.models.weights.schemes import QuantizationConfig

DTYPES = ("float32", "bfloat16", "float16")

# Options that would change the function, each with the values that leave it alone. A family that
# reads one of them as a field is not held to this.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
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
    "use_bidirectional_attention": (None, False, "vision"),
    "moe_apply_router_weight_on_input": (None, False),
}

# A multimodal checkpoint is served as its language model, and all else in it is left unread.
_MULTIMODAL_NAMING = Naming(
    renames=(
        (r"^(?!model\.language_model\.|language_model\.|lm_head\.)", "tower."),
        (r"^(model\.language_model\.(model\.)?|language_model\.model\.)", "model."),
        (r"^language_model\.lm_head\.", "lm_head."),
    ),
    unused=(r"tower\..*",),
)
# Where a multimodal config has these beside `text_config`, they hold for the language model too.
_OUTER_KEYS = (
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "auto_map",
    "quantization_config",
    "compression_config",
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    model: Model
    max_context_tokens: int
    dtype: str  # the checkpoint's, one of DTYPES
    overflows_float16: bool
    quantization: QuantizationConfig
    eos_token_ids: frozenset[int]

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size


class _CheckpointKeys(Struct):
    """The keys of config.json that describe the checkpoint, not its layers."""

    dtype: str | None = None
    torch_dtype: str | None = None
    auto_map: dict[str, Any] | None = None


@cache
def known_families() -> list[type[Family]]:
    """The subclass of `Family` in each module of `families/`, by the modules' names."""
    found = []
    for each in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        for member in vars(importlib.import_module(each.name)).values():
            is_family = isinstance(member, type) and issubclass(member, Family)
            if is_family and member.__module__ == each.name:
                found.append(member)
    return found


def read_config(folder: Path) -> ModelConfig:
    """Raises StartError for a folder that is broken or that kvgrove would run wrongly."""
    path = folder / "config.json"
    if not folder.is_dir():
        problem = "is a file, not a folder" if folder.exists() else "does not exist"
        raise StartError(f"The model folder {folder} {problem}.")
    if not path.exists():
        raise StartError(f"{folder} has no config.json, so it is not a transformers model folder.")
    return read_config_file(path)


def read_config_file(path: Path) -> ModelConfig:
    """End tokens and the quantisation may also come from the files beside it."""
    outer = read_object(path)
    try:
        family, raw = _find_family(outer)
        for key, neutral in _NEUTRAL_VALUES.items():
            if key in raw and raw[key] not in neutral and key not in family.__struct_fields__:
                raise Unsupported(key, raw[key])
        keys = convert(raw, _CheckpointKeys, path)
        if keys.auto_map and "AutoModelForCausalLM" in keys.auto_map and not family.ships_own_code:
            advice = f"It names custom code; remove it if the model is a plain {family.model_type}."
            raise Unsupported("auto_map", keys.auto_map, advice)
        dtype = _checkpoint_dtype(keys, family.default_dtype)
        saved = convert(raw, family, path)
        model = saved.model()
    except Unsupported as error:
        raise StartError(f"{path}: {error}") from None

    architecture = family.architecture
    if raw is not outer:
        architecture = family.multimodal_architecture or architecture
        renames = _MULTIMODAL_NAMING.renames + model.naming.renames
        unused = _MULTIMODAL_NAMING.unused + model.naming.unused
        model = replace(model, naming=Naming(renames, unused))
    end_tokens = read_end_tokens(path.parent, raw)
    if not end_tokens and "eos_token_id" not in raw and family.default_eos_token_id is not None:
        end_tokens = {family.default_eos_token_id}
    return ModelConfig(
        architecture=architecture,
        model=model,
        max_context_tokens=saved.max_position_embeddings,
        dtype=dtype,
        overflows_float16=family.overflows_float16,
        quantization=read_quantization(raw, path, model.naming),
        eos_token_ids=frozenset(token for token in end_tokens if 0 <= token < model.vocab_size),
    )


def _find_family(raw: dict[str, Any]) -> tuple[type[Family], dict[str, Any]]:
    """The family, and the keys of its language model."""
    names, model_type = raw.get("architectures"), raw.get("model_type")
    # The first Llama conversions spelled it LLaMAForCausalLM.
    lower_names = [str(name).lower() for name in names] if isinstance(names, list) else []
    multimodal = [
        family
        for family in known_families()
        if (family.multimodal_architecture or "").lower() in filter(None, lower_names)
    ]
    if multimodal:
        return _find_language_model(raw, multimodal)
    for family in known_families():
        if family.architecture.lower() in lower_names:
            if model_type not in (None, family.model_type):
                advice = f"{family.architecture} has the model_type {family.model_type}."
                raise Unsupported("model_type", model_type, advice)
            return family, raw
        if not names and model_type == family.model_type:
            return family, raw
    supported = {family.architecture for family in known_families()}
    supported.update(filter(None, (family.multimodal_architecture for family in known_families())))
    advice = f"{missing_layers(raw)}Supported: {', '.join(sorted(supported))}."
    if names:
        raise Unsupported("architectures", names, advice)
    raise Unsupported("model_type", model_type, advice)


def _find_language_model(
    raw: dict[str, Any], families: list[type[Family]]
) -> tuple[type[Family], dict[str, Any]]:
    text = raw.get("text_config")
    if not isinstance(text, dict):
        raise Unsupported("text_config", text, "It must describe the language model.")
    model_type = text.get("model_type", families[0].model_type)
    family = next((each for each in families if each.model_type == model_type), None)
    if family is None:
        advice = f"Supported: {', '.join(each.model_type for each in families)}."
        raise Unsupported("text_config.model_type", model_type, advice)
    keys = text | {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}
    # Exporters put the flag in either place. An output matrix that is stored is used in any case.
    flags = [each["tie_word_embeddings"] for each in (raw, text) if "tie_word_embeddings" in each]
    return family, keys | {"tie_word_embeddings": any(flags) or not flags}


def _checkpoint_dtype(keys: _CheckpointKeys, default: str) -> str:
    dtype = (keys.dtype or keys.torch_dtype or default).removeprefix("torch.")
    if dtype not in DTYPES:
        key = "dtype" if keys.dtype else "torch_dtype"
        raise Unsupported(key, dtype, f"Supported: {', '.join(DTYPES)}.")
    return dtype
