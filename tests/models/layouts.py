"""Writes a model folder in each quantised layout, rounding to nearest. Uses none of the readers.

A writer turns a weight [out, in] into its tensors by suffix, and the weight that they stand for.
"""

import json
import re
import shutil
from functools import cache, partial

import torch
from safetensors.torch import load_file, save_file

from kvgrove.models.config import read_config

FP8 = torch.float8_e4m3fn
FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LAYERS = r"(?!.*vision|.*visual).*\.layers\..*(_proj|\.w[123])(\.weight)?"


def tile_peaks(values, rows, columns):
    """The largest value of each tile, [down, across]."""
    return torch.nn.functional.max_pool2d(values[None], (rows, columns), ceil_mode=True)[0]


def spread(tiles, rows, columns, shape):
    by_weight = tiles.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return by_weight[: shape[0], : shape[1]]


def in_words(values, bits):
    """Unsigned [rows, n] -> int32 [rows, words], with the first value in the lowest bits."""
    count = 32 // bits
    padded = torch.nn.functional.pad(values.long(), (0, -values.shape[1] % count))
    return (padded.unflatten(1, (-1, count)) << torch.arange(0, 32, bits)).sum(2).int()


def fp8(weight, suffix, rows=None, columns=None, shape=None, dtype=torch.float32, extra=()):
    rows, columns = rows or weight.shape[0], columns or weight.shape[1]
    scales = (tile_peaks(weight.abs(), rows, columns) / 440).to(dtype)
    by_weight = spread(scales, rows, columns, weight.shape)
    codes = (weight / by_weight).to(FP8)
    tensors = {"weight": codes, suffix: scales if shape is None else shape(scales)}
    return tensors | {name: torch.tensor(0.37) for name in extra}, codes.float() * by_weight


def mxfp8(weight):
    exponents = (tile_peaks(weight.abs(), 1, 32) / 448).log2().ceil()
    by_weight = spread(exponents.exp2(), 1, 32, weight.shape)
    codes = (weight / by_weight).to(FP8)
    return {"weight": codes, "weight_scale": (exponents + 127).byte()}, codes.float() * by_weight


def fp4_codes(weight, by_weight):
    sizes = ((weight / by_weight).abs()[..., None] - FP4_SIZES).abs().argmin(2)
    codes = (sizes + 8 * (weight < 0)).byte()
    return codes[:, 0::2] + 16 * codes[:, 1::2], FP4_SIZES[sizes] * weight.sign() * by_weight


def mxfp4(weight, suffix):
    exponents = (tile_peaks(weight.abs(), 1, 32) / 6).log2().ceil()
    codes, rounded = fp4_codes(weight, spread(exponents.exp2(), 1, 32, weight.shape))
    scales = (exponents + 127).byte()
    if suffix == "blocks":
        return {"blocks": codes.unflatten(1, (-1, 16)), "scales": scales}, rounded
    return {suffix: codes, "weight_scale": scales}, rounded


def nvfp4(weight, is_modelopt):
    whole = weight.abs().max() / (6 * 448)
    scales = (tile_peaks(weight.abs(), 1, 16) / 6 / whole).to(FP8)
    codes, rounded = fp4_codes(weight, spread(scales, 1, 16, weight.shape) * whole)
    if is_modelopt:
        own = {"weight": codes, "weight_scale_2": whole, "input_scale": torch.tensor(0.37)}
    else:
        own = {"weight_packed": codes, "weight_global_scale": 1 / whole[None]}
        own["input_global_scale"] = torch.tensor([3.7])
    return own | {"weight_scale": scales}, rounded


def integers(weight, bits, size, symmetric, ordered):
    """Unsigned codes and zeros, the scales, each column's group, and the rounded weight."""
    inputs, top = weight.shape[1], 2**bits - 1
    size = size or inputs
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = (order if ordered else torch.arange(inputs)) // size
    by_group = weight[:, groups.argsort(stable=True)]
    high, low = tile_peaks(by_group, 1, size), tile_peaks(-by_group, 1, size)
    if symmetric:
        high = low = torch.maximum(high, low)
    scales = ((high + low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (low / scales).round()
    zeros = zeros.clamp(0, top)
    if not symmetric:
        zeros[1, 0] = 0  # the case in which GPTQ's first version borrows
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def compressed(weight, bits, size=None, symmetric=True, ordered=False, packed=True):
    codes, zeros, scales, groups, rounded = integers(weight, bits, size, symmetric, ordered)
    tensors = {"weight_scale": scales}
    if packed:
        tensors |= {"weight_packed": in_words(codes, bits)}
        tensors |= {"weight_shape": torch.tensor(weight.shape)}
        zeros = in_words(zeros.T, bits).T
    else:
        tensors |= {"weight": (codes - 128).char()}
        zeros = (zeros - 128).char()
    if not symmetric:
        tensors["weight_zero_point"] = zeros
    if ordered:
        tensors["weight_g_idx"] = groups
    return tensors, rounded


def gptq(weight, bits, size=None, symmetric=True, ordered=False, version=1):
    codes, zeros, scales, groups, rounded = integers(weight, bits, size, symmetric, ordered)
    zero_words = in_words(zeros.T, bits)
    if version == 1:
        zero_words -= in_words(torch.ones(1, 32 // bits), bits)
    tensors = {"qweight": in_words(codes, bits).T, "qzeros": zero_words, "scales": scales.T}
    return tensors | {"g_idx": groups}, rounded


def awq(weight, size):
    codes, zeros, scales, _, rounded = integers(weight, 4, size, False, False)

    def words(values):
        return in_words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, rounded


def compressed_config(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def modelopt_config(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **keys}


def gptq_config(bits, size, **keys):
    return {"quant_method": "gptq", "bits": bits, "group_size": size, **keys}


def scalar(scales):
    return scales.view(())


# Each layout's quantization_config and writer. Blocks of 40 by 48 leave short ones at the edges.
LAYOUTS = {
    "fp8-tensor": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(
            fp8,
            suffix="weight_scale_inv",
            shape=scalar,
            dtype=torch.bfloat16,
            extra=["activation_scale"],
        ),
    ),
    "fp8-block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [40, 48]},
        partial(fp8, suffix="weight_scale_inv", rows=40, columns=48),
    ),
    "fp8-block-128": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(fp8, suffix="weight_scale_inv", rows=128, columns=128),
    ),
    "fbgemm-fp8": ({"quant_method": "fbgemm_fp8"}, partial(fp8, suffix="weight_scale", rows=1)),
    "modelopt-fp8": (
        modelopt_config("FP8"),
        partial(fp8, suffix="weight_scale", shape=scalar, extra=["input_scale"]),
    ),
    "modelopt-fp8-channel": (
        modelopt_config("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(fp8, suffix="weight_scale", rows=1, shape=torch.flatten),
    ),
    "modelopt-fp8-block": (
        modelopt_config("FP8_PB_WO", group_size=32),
        partial(
            fp8, suffix="weight_scale", rows=32, columns=32, shape=lambda s: s[:, None, :, None]
        ),
    ),
    "modelopt-nvfp4": (modelopt_config("NVFP4"), partial(nvfp4, is_modelopt=True)),
    "modelopt-mxfp4": (modelopt_config("MXFP4"), partial(mxfp4, suffix="weight")),
    "compressed-fp8-channel": (
        compressed_config("float", type="float", strategy="channel"),
        partial(fp8, suffix="weight_scale", rows=1, dtype=torch.bfloat16),
    ),
    "compressed-fp8-block": (
        compressed_config("float", type="float", strategy="block", block_structure=[32, 32]),
        partial(fp8, suffix="weight_scale", rows=32, columns=32, dtype=torch.bfloat16),
    ),
    "compressed-mxfp8": (compressed_config("mxfp8", type="float", group_size=32), mxfp8),
    "compressed-int4": (
        compressed_config("pack", num_bits=4, group_size=32),
        partial(compressed, bits=4, size=32),
    ),
    "compressed-int4-zeros-ordered": (
        compressed_config("pack", num_bits=4, group_size=32, symmetric=False, actorder="group"),
        partial(compressed, bits=4, size=32, symmetric=False, ordered=True),
    ),
    "compressed-int8-channel": (compressed_config("pack"), partial(compressed, bits=8)),
    "compressed-int8-zeros": (
        compressed_config("pack", group_size=64, symmetric=False),
        partial(compressed, bits=8, size=64, symmetric=False),
    ),
    "compressed-int8-bytes": (
        compressed_config("int", symmetric=False),
        partial(compressed, bits=8, symmetric=False, packed=False),
    ),
    "compressed-nvfp4": (
        compressed_config("nvfp4-pack", type="float", num_bits=4, group_size=16),
        partial(nvfp4, is_modelopt=False),
    ),
    "compressed-mxfp4": (
        compressed_config("mxfp4-pack", type="float", num_bits=4, group_size=32),
        partial(mxfp4, suffix="weight_packed"),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
        partial(awq, size=32),
    ),
    "gptq-int4": (gptq_config(4, 32), partial(gptq, bits=4, size=32)),
    "gptq-int4-zeros-ordered": (
        gptq_config(4, 64, sym=False, desc_act=True),
        partial(gptq, bits=4, size=64, symmetric=False, ordered=True),
    ),
    "gptq-int8-zeros": (
        gptq_config(8, -1, sym=False),
        partial(gptq, bits=8, symmetric=False),
    ),
    "gptq-v2-int4-zeros": (
        gptq_config(4, 32, sym=False, checkpoint_format="gptq_v2"),
        partial(gptq, bits=4, size=32, symmetric=False, version=2),
    ),
    "gptq-v2-int8-ordered": (
        gptq_config(8, 32, desc_act=True, checkpoint_format="gptq_v2"),
        partial(gptq, bits=8, size=32, ordered=True, version=2),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, partial(mxfp4, suffix="blocks")),
}


def quantize(source, target, layout, layers=LAYERS, is_transposed=False):
    """Returns two new folders: the quantised model, and its dequantised copy.

    `layers` matches the tensors to quantise. `is_transposed` describes the source's fused experts.
    """
    config, write = LAYOUTS[layout]
    packed, plain = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.dim() == 1 or not re.fullmatch(layers, name):
            packed[name] = plain[name] = weight
        elif weight.dim() == 2:
            tensors, plain[name] = write(weight.float())
            packed |= {name.removesuffix("weight") + key: each for key, each in tensors.items()}
        else:
            tensors, plain[name] = _write_fused(weight, layout, is_transposed)
            packed |= {name + key: each for key, each in tensors.items()}
    return (
        save_as(source, target / "packed", packed, quantization_config=config),
        save_as(source, target / "plain", plain),
    )


def _write_fused(weight, layout, is_transposed):
    _, write = LAYOUTS[layout]
    written = [write(each.T if is_transposed else each) for each in weight.float()]
    tensors = {}
    for suffix in written[0][0]:
        stacked = torch.stack([each[suffix] for each, _ in written])
        if is_transposed and stacked.dim() == 3 and layout != "mxfp4":
            stacked = stacked.mT
        is_short = suffix == "weight" or (suffix.startswith("weight") and "modelopt" not in layout)
        tensors[suffix.removeprefix("weight") if is_short else f"_{suffix}"] = stacked
    rounded = torch.stack([each for _, each in written])
    return tensors, rounded.mT if is_transposed else rounded


def save_as(source, folder, tensors, **config_changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    own = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    save_file(own, folder / "model.safetensors", metadata={"format": "pt"})
    change_config(folder, **config_changes)
    return folder


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_large(folder, config, layout):
    """A folder for this config in which matrices of one shape are equal, so it is quickly made.

    Tables, routers and norms are bfloat16.
    """
    quantization, write = LAYOUTS[layout]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    graph = read_config(folder).model.trace()

    @cache
    def tensors_of(shape, is_quantized):
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / shape[1] ** 0.5
        return write(weight)[0] if is_quantized else {"weight": weight.bfloat16()}

    projections = [part.projection for part in graph.tables.values()]
    projections += [part.projection for each in graph.matrices.values() for part in each.parts]
    for experts, kept in graph.experts.values():
        projections += [each for index in kept for each in experts.projections(index)]
    tensors = {name: torch.ones(each.size).bfloat16() for name, (each, _) in graph.vectors.items()}
    for each in projections:
        own = tensors_of((each.outputs, each.inputs), each.name.endswith("_proj"))
        for suffix, tensor in own.items():
            tensors[f"{each.name}.{suffix}"] = tensor.clone(memory_format=torch.contiguous_format)
    save_file(tensors, folder / "model.safetensors")
    return folder
