"""Reads each exporter's quantisation config, and refuses what would run wrongly. Imports no torch.

Of activations, it reads only whether they are in FP8. Others stay in 16 bits.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvgrove.errors import StartError
from kvgrove.models.folder.files import Count, convert, read_optional_object
from kvgrove.models.layers.model import OUTPUT
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming
from kvgrove.models.weights.schemes import (
    MXFP4,
    MXFP8,
    NVFP4,
    PER_CHANNEL,
    PER_TENSOR,
    REGEX_PREFIX,
    Method,
    QuantizationConfig,
    Rule,
    Scheme,
    Tile,
)

# The files that stand in for the key, with the method that each implies.
_SEPARATE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_KEY = "quantization_config"
_EVERY_LAYER = "*"
_GROUP_MULTIPLE = 8  # the kernels' own


def read_quantization(raw: dict[str, Any], path: Path, naming: Naming) -> QuantizationConfig:
    """From the keys of the config.json at `path`, or else from an exporter's file beside it."""
    options = raw.get(_KEY) or raw.get("compression_config")
    source = f"{_KEY} in {path}"
    for name, method in _SEPARATE_FILES.items():
        if not options and (separate := read_optional_object(path.with_name(name))):
            path = path.with_name(name)
            options, source = {"quant_method": method} | separate, str(path)
    if not options:
        return QuantizationConfig()
    keys = convert(options, dict[str, Any], source)
    method = str(keys.get("quant_method")).lower()
    if "quant_method" not in keys and keys.keys() & {"quant_algo", "quantization"}:
        method = "modelopt"
    try:
        if method not in _METHODS:
            advice = f"kvgrove has no reader for it. Supported: {', '.join(_METHODS)}."
            raise Unsupported(f"{_KEY}.quant_method", keys.get("quant_method"), advice)
        config = _METHODS[method](keys, source)
        rules = [each for rule in config.rules for each in _under_both_names(rule, naming)]
    except Unsupported as error:
        raise StartError(f"{path}: {error}") from None
    return replace(config, rules=tuple(rules))


class _Fp8Keys(Struct):
    fmt: str | None = None
    activation_scheme: str | None = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None
    weight_scale_semantics: str | None = None
    scale_fmt: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def _fp8(options: dict[str, Any], source: str) -> QuantizationConfig:
    keys = convert(options, _Fp8Keys, source)
    _require("fmt", keys.fmt, (None, "e4m3", "e4m3fn", "float8_e4m3fn"))
    if keys.weight_scale_semantics is not None:
        advice = "kvgrove has no reader for GPTQModel's FP8, whose scales divide the weights."
        raise Unsupported(f"{_KEY}.weight_scale_semantics", keys.weight_scale_semantics, advice)
    tile = Tile(*keys.weight_block_size) if keys.weight_block_size else PER_TENSOR
    is_mxfp8 = tile == MXFP8.tile and keys.scale_fmt == "ue8m0"
    has_fp8_inputs = keys.activation_scheme in ("dynamic", "static")
    scheme = MXFP8 if is_mxfp8 else Scheme("FP8", 8, _checked(tile), 4, has_fp8_inputs)
    skipped = keys.modules_to_not_convert or keys.ignored_layers or ()
    return QuantizationConfig(Method.FP8, _all_but([OUTPUT, *skipped], scheme))


def _mxfp4(options: dict[str, Any], source: str) -> QuantizationConfig:
    return QuantizationConfig(Method.MXFP4, (Rule("experts", MXFP4),))


class _AwqKeys(Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    modules_to_not_convert: list[str] | None = None


def _awq(options: dict[str, Any], source: str) -> QuantizationConfig:
    old_names = {"bits": "w_bit", "group_size": "q_group_size"}
    renamed = {new: options[old] for new, old in old_names.items() if old in options}
    keys = convert(renamed | options, _AwqKeys, source)
    _require("bits", keys.bits, (4,))
    for key, layout in (("version", keys.version), ("format", keys.format)):
        _require(key, layout and layout.lower(), (None, "gemm"))
    _refuse_rotation(options)
    scheme = _integer_scheme("AWQ ", keys.bits, keys.group_size)
    skipped = keys.modules_to_not_convert or ()
    return QuantizationConfig(Method.AWQ, _all_but([OUTPUT, *skipped], scheme))


class _GptqLayerKeys(Struct):
    bits: int = 4
    group_size: int = 128


class _GptqKeys(Struct):
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    # By regular expression: other keys for those layers, or after "-:", no quantisation.
    dynamic: dict[str, dict[str, Any] | None] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None


def _gptq(options: dict[str, Any], source: str) -> QuantizationConfig:
    keys = convert(options, _GptqKeys, source)
    layout = "marlin" if keys.is_marlin_format else keys.checkpoint_format or keys.format or "gptq"
    _require("checkpoint_format", layout, ("gptq", "gptq_v2"))
    _require("pack_dtype", keys.pack_dtype, ("int32",))
    _refuse_rotation(options)

    def scheme(changes: dict[str, Any] | None) -> Scheme:
        layer = convert(options | (changes or {}), _GptqLayerKeys, source)
        _require("bits", layer.bits, (4, 8))
        return _integer_scheme("GPTQ ", layer.bits, layer.group_size)

    rules = [] if keys.lm_head else [Rule(OUTPUT, None)]
    for pattern, changes in (keys.dynamic or {}).items():
        regex = REGEX_PREFIX + pattern.removeprefix("-:").removeprefix("+:")
        rules.append(Rule(regex, None if pattern.startswith("-:") else scheme(changes)))
    for targets in keys.modules_in_block_to_quantize or [_EVERY_LAYER]:
        patterns = [targets] if isinstance(targets, str) else targets
        rules += [Rule(pattern, scheme(None)) for pattern in patterns]
    return QuantizationConfig(Method(layout), tuple(rules))


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    scale_dtype: str | None = None


class _ActivationArguments(Struct):
    num_bits: int = 8
    type: str = "int"


class _Group(Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _ActivationArguments | None = None
    format: str | None = None


class _TransformUse(Struct):
    location: str


class _Transform(Struct):
    apply: list[_TransformUse] = []


class _Transforms(Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedKeys(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Arguments | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _Transforms | None = None


_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


def _compressed_tensors(options: dict[str, Any], source: str) -> QuantizationConfig:
    keys = convert(options, _CompressedKeys, source)
    # A sparse model that is stored with its zeros is an ordinary one.
    _require("sparsity_config.format", (keys.sparsity_config or {}).get("format"), (None, "dense"))
    transforms = (keys.transform_config or _Transforms()).config_groups
    for use in (use for transform in transforms.values() for use in transform.apply):
        if use.location not in ("weight_input", "weight_output"):
            advice = "kvgrove lacks online transforms. Those fused into the weights are supported."
            raise Unsupported(f"{_KEY}.transform_config's location", use.location, advice)
    rules = []
    for group in (keys.config_groups or {}).values():
        if group.weights is not None:
            layout = group.format or keys.format
            _require("format", layout, _COMPRESSED_FORMATS)
            has_fp8_inputs = group.input_activations == _ActivationArguments(8, "float")
            scheme = _compressed_scheme(group.weights, layout, has_fp8_inputs)
            patterns = [_EVERY_LAYER if each == "Linear" else each for each in group.targets]
            rules += [Rule(pattern, scheme) for pattern in patterns]
    rules.sort(key=lambda rule: rule.pattern == _EVERY_LAYER)  # a name outranks a class
    ignored = [Rule(pattern, None) for pattern in keys.ignore or ()]
    kv = keys.kv_cache_scheme
    is_fp8_kv = kv is None or (kv.type, kv.num_bits) == ("float", 8)
    return QuantizationConfig(Method.COMPRESSED_TENSORS, (*ignored, *rules), is_fp8_kv)


def _compressed_scheme(weights: _Arguments, layout: str | None, has_fp8_inputs: bool) -> Scheme:
    _require("weights.type", weights.type, ("int", "float"))
    _require("weights.num_bits", weights.num_bits, (4, 8))
    strategies = (None, "tensor", "channel", "group", "tensor_group", "block")
    _require("weights.strategy", weights.strategy, strategies)
    tile = Tile(*weights.block_structure) if weights.block_structure else _group(weights.group_size)
    if weights.type == "int":
        bits = weights.num_bits if layout in ("pack-quantized", "mixed-precision") else 8
        scheme = _integer_scheme("", bits, tile.columns)
        return replace(scheme, name=f"int{weights.num_bits}", tile=tile)
    _require("weights.symmetric", weights.symmetric, (True,))
    if weights.num_bits == 4:
        _require("weights.group_size", weights.group_size, (16, 32))
        return NVFP4 if tile == NVFP4.tile else MXFP4
    if layout == "mxfp8-quantized":
        return MXFP8
    return Scheme("FP8", 8, _checked(tile), 4, has_fp8_inputs)


class _ModelOptLayerKeys(Struct):
    quant_algo: str | None = None
    group_size: Count | None = None


class _ModelOptKeys(_ModelOptLayerKeys):
    quantized_layers: dict[str, _ModelOptLayerKeys] = {}
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _Arguments | str | None = None


_MODELOPT_SCHEMES = {
    "FP8": Scheme("FP8", 8, PER_TENSOR, 4, has_fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("FP8", 8, PER_CHANNEL, 4, has_fp8_inputs=True),
    "FP8_PB_WO": Scheme("FP8", 8, Tile(128, 128), 4),
    "MXFP8": MXFP8,
    "W8A16": Scheme("int8", 8, PER_CHANNEL, 4),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
}


def _modelopt(options: dict[str, Any], source: str) -> QuantizationConfig:
    keys = convert(options.get("quantization", options), _ModelOptKeys, source)
    layers: dict[str, _ModelOptLayerKeys] = {_EVERY_LAYER: keys}
    if keys.quant_algo in (None, "MIXED_PRECISION"):  # None if only the KV cache is quantised
        layers = keys.quantized_layers
    ignored = [Rule(pattern, None) for pattern in keys.exclude_modules or keys.ignore or ()]
    rules = [Rule(pattern, _modelopt_scheme(layer)) for pattern, layer in layers.items()]
    kv = keys.kv_cache_quant_algo or keys.kv_cache_scheme
    is_fp8_kv = kv in (None, "FP8", _Arguments(8, "float"))
    return QuantizationConfig(Method.MODELOPT, (*ignored, *rules), is_fp8_kv)


def _modelopt_scheme(layer: _ModelOptLayerKeys) -> Scheme:
    algorithm = (layer.quant_algo or "").upper()
    if algorithm not in _MODELOPT_SCHEMES:
        scales_inputs = re.search("AWQ|SQ|SVD", algorithm)
        lack = "does not apply its pre_quant_scale" if scales_inputs else "has no reader for it"
        advice = f"kvgrove {lack}. Supported: {', '.join(_MODELOPT_SCHEMES)}."
        raise Unsupported("quant_algo", layer.quant_algo, advice)
    scheme, size = _MODELOPT_SCHEMES[algorithm], layer.group_size
    if size is None or scheme.tile.columns is None:
        return scheme
    return replace(scheme, tile=_checked(Tile(1 if scheme.tile.rows == 1 else size, size)))


_METHODS: dict[str, Callable[[dict[str, Any], str], QuantizationConfig]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
}


def _integer_scheme(maker: str, bits: int, group_size: int | None) -> Scheme:
    return Scheme(f"{maker}int{bits}", bits, _group(group_size), 4)


def _group(size: int | None) -> Tile:
    return PER_CHANNEL if size in (None, -1) else _checked(Tile(1, size))


def _checked(tile: Tile) -> Tile:
    if tile.columns is not None and (tile.columns <= 0 or tile.columns % _GROUP_MULTIPLE):
        advice = f"A group or block must be a multiple of {_GROUP_MULTIPLE} columns wide."
        raise Unsupported(f"{_KEY}.group_size", tile.columns, advice)
    return tile


def _all_but(skipped: Iterable[str], scheme: Scheme) -> tuple[Rule, ...]:
    return *(Rule(pattern, None) for pattern in skipped), Rule(_EVERY_LAYER, scheme)


def _require(key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        names = ", ".join(str(each) for each in supported if each is not None)
        advice = f"kvgrove has no reader for it. Supported: {names}."
        raise Unsupported(f"{_KEY}.{key}", value, advice)


def _refuse_rotation(options: dict[str, Any]) -> None:
    if rotation := options.get("rotation"):
        advice = "It needs an online Hadamard transform, which kvgrove lacks."
        raise Unsupported(f"{_KEY}.rotation", rotation, advice)


def _under_both_names(rule: Rule, naming: Naming) -> list[Rule]:
    """A pattern is written for the checkpoint's names, and is matched with the declared ones."""
    prefix = REGEX_PREFIX if rule.pattern.startswith(REGEX_PREFIX) else ""
    pattern = rule.pattern.removeprefix(prefix)
    if prefix:
        try:
            re.compile(pattern)
        except re.error as error:
            advice = f"It is no regular expression: {error}."
            raise Unsupported(f"{_KEY}'s layer pattern", pattern, advice) from None
        pattern = pattern.replace(r"\.", ".").lstrip("^")
    # It may be a name's start, or parts from its middle.
    renamed = [naming.rename(f"{pattern}.")[:-1], naming.rename(f".{pattern}.")[1:-1]]
    others = dict.fromkeys(each for each in renamed if each != pattern)
    return [rule, *(Rule(prefix + each, rule.scheme) for each in others)]
