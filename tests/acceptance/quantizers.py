"""Quantises a model with the libraries of each format's makers, rounding to nearest.

A quantiser saves the checkpoint in `target`, and returns the weights that its library reads back.
The libraries are optional, and `pip install --no-deps` keeps them from replacing torch:

    compressed-tensors loguru accelerate autoawq auto-gptq
    nvidia-modelopt omegaconf antlr4-python3-runtime==4.9.3 pulp scipy nvidia-ml-py
    gptqmodel logbar device-smi pypcre threadpoolctl
"""

import copy
import importlib.util
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models.layouts import gptq_config, integers, save_as, tile_peaks

GROUP_SIZE = 64  # SmolLM2's 960 inputs are no multiple of 128


def need(package, *bare_packages):
    """Bare packages are entered without their __init__, which imports far more than is used."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"NOT CHECKED: {package} is not installed. See {__name__}.")
    for name in bare_packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def load_model(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto").eval()


def linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def by_layer(source, target, config, quantize):
    """`quantize` gives a weight's tensors by suffix, and the weight that they stand for."""
    tensors, weights = load_file(source / "model.safetensors"), {}
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        own, weights[name] = quantize(tensors.pop(f"{name}.weight").float())
        tensors |= {f"{name}.{suffix}": each for suffix, each in own.items()}
    save_as(source, target, tensors, quantization_config=config)
    return weights


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def with_transformers(source, target, block_size):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block_size)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        tensors = Fp8Quantize(quantizer).convert({"layer.weight": weight})
        tensors = {name.removeprefix("layer."): each for name, each in tensors.items()}
        return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]

    return by_layer(source, target, config.to_dict(), quantize)


def with_compressed_tensors(source, target, preset):
    need("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights
    if arguments.group_size == 128:
        arguments.group_size = GROUP_SIZE
    model = load_model(source)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in linears(model).values():
        weight, global_scale = layer.weight.float(), None
        tile = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        tile = weight.shape if arguments.strategy == "tensor" else tile
        low, high = -tile_peaks(-weight, *tile), tile_peaks(weight, *tile)
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
        scales, zeros = calculate_qparams(low, high, arguments, global_scale)
        layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in linears(model).items()}


def with_modelopt(source, target, recipe):
    need("modelopt")
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = load_model(source)
    shapes = {name: layer.weight.shape for name, layer in linears(model).items()}
    options = copy.deepcopy(getattr(quantization, recipe))
    quantization.quantize(model, options, lambda model: model(torch.arange(8)[None]))
    export.export_hf_checkpoint(model, export_dir=target)
    shutil.copy(source / "config.json", target)  # as in the exports that have only ModelOpt's file
    tensors = load_file(target / "model.safetensors")

    def read(name, shape):
        codes, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            keys = {"double_scale": tensors[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
            return NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, **keys)
        blocks = {-1: 128, -2: 128} if scales.dim() == 4 else None
        scales = scales.flatten(2).flatten(1) if blocks else scales.view(-1, 1)
        return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scales, block_sizes=blocks)

    return {name: read(name, shape) for name, shape in shapes.items()}


def with_autoawq(source, target):
    need("awq", "awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(weight):
        _, zeros, scales, _, rounded = integers(weight, 4, GROUP_SIZE, False, False)
        keys = {"scales": scales.T.float(), "zeros": zeros.T}
        layer = WQLinear_GEMM.from_linear(as_linear(rounded), 4, GROUP_SIZE, **keys)
        read = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP_SIZE)
        return layer.state_dict(), read.T

    config = transformers.AwqConfig(bits=4, group_size=GROUP_SIZE).to_dict()
    return by_layer(source, target, config, quantize)


def with_autogptq(source, target, bits, ordered):
    """Symmetric, since it packs a zero point of 0 wrongly."""
    need("auto_gptq", "auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    def quantize(weight):
        _, zeros, scales, groups, rounded = integers(weight, bits, GROUP_SIZE, True, ordered)
        layer = QuantLinear(bits, GROUP_SIZE, *weight.shape[::-1], bias=True)
        layer.pack(as_linear(rounded), scales.float(), zeros, groups)
        return layer.state_dict(), layer(torch.eye(weight.shape[1])).T

    return by_layer(source, target, gptq_config(bits, GROUP_SIZE, desc_act=ordered), quantize)


def with_gptqmodel(source, target, bits, ordered, layout):
    need("gptqmodel", "gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def quantize(weight):
        _, zeros, scales, groups, rounded = integers(weight, bits, GROUP_SIZE, False, ordered)
        layer = TorchLinear(bits, GROUP_SIZE, False, ordered, *weight.shape[::-1])
        layer.pack_original(as_linear(rounded), scales.float(), zeros, groups)
        read = layer.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, layer)
        suffixes = ("qweight", "qzeros", "scales", "g_idx")
        return {suffix: getattr(layer, suffix) for suffix in suffixes}, read

    config = gptq_config(bits, GROUP_SIZE, sym=False, desc_act=ordered, checkpoint_format=layout)
    return by_layer(source, target, config, quantize)


_PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK MXFP8 W4A16 W4A16_ASYM W8A16 W8A8 W4AFP8 NVFP4 MXFP4"
_RECIPES = "FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY NVFP4_DEFAULT"
QUANTIZERS = {
    "transformers-fp8-block": partial(with_transformers, block_size=(64, 64)),
    "transformers-fp8-tensor": partial(with_transformers, block_size=None),
    **{f"compressed-{x}": partial(with_compressed_tensors, preset=x) for x in _PRESETS.split()},
    **{f"modelopt-{x}": partial(with_modelopt, recipe=f"{x}_CFG") for x in _RECIPES.split()},
    "autoawq": with_autoawq,
    "autogptq-4-ordered": partial(with_autogptq, bits=4, ordered=True),
    "autogptq-8": partial(with_autogptq, bits=8, ordered=False),
    "gptqmodel-4-ordered": partial(with_gptqmodel, bits=4, ordered=True, layout="gptq"),
    "gptqmodel-8": partial(with_gptqmodel, bits=8, ordered=False, layout="gptq"),
    "gptqmodel-v2-4": partial(with_gptqmodel, bits=4, ordered=False, layout="gptq_v2"),
}
