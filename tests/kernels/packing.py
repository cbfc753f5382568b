"""Random packed weights of every kind that checkpoints have."""

import torch

from kvgrove.kernels.formats import FP8
from kvgrove.kernels.packed import Element, Packed

# The element, the group's size (None for a whole row), the scales' type, and what else it has.
KINDS = {
    "int4": (Element.UINT4, 32, torch.bfloat16, ""),
    "int4-zeros": (Element.UINT4, 64, torch.float16, "zeros"),
    "int8-channel": (Element.UINT8, None, torch.float32, ""),
    "int8-zeros": (Element.UINT8, 32, torch.float16, "zeros"),
    "fp8-channel": (Element.FP8, None, torch.bfloat16, ""),
    "fp8-block": (Element.FP8, 128, torch.float32, "blocks"),
    "mxfp4": (Element.FP4, 32, torch.uint8, ""),
    "nvfp4": (Element.FP4, 16, FP8, "row_scales"),
}
_LARGEST = {Element.UINT4: 8, Element.UINT8: 128, Element.FP4: 6, Element.FP8: 448}


def random_packed(kind, outputs, inputs, seed=0):
    """Its weights are of about the size 1 / sqrt(inputs), and every code occurs but fp8's NaN."""
    element, group_size, scale_type, extra = KINDS[kind]
    generator = torch.Generator().manual_seed(seed)

    def integers(stop, *shape):
        return torch.randint(stop, shape, generator=generator, dtype=torch.uint8)

    codes = integers(256, outputs, inputs // element.per_byte)
    if element is Element.FP8:
        codes[codes & 127 == 127] = 0
    groups = -(-inputs // (group_size or inputs))
    scales = torch.rand(outputs, groups, generator=generator) + 0.5
    if extra == "blocks":
        scales = scales[torch.arange(outputs) // 32]
    size, row_scales = 1 / _LARGEST[element] / inputs**0.5, None
    if extra == "row_scales":
        row_scales = size * (torch.rand(outputs, generator=generator) + 0.5)
    else:
        scales *= size
    if scale_type == torch.uint8:
        scales = scales.log2().round() + 127
    zeros = integers(2 * _LARGEST[element], outputs, groups) if extra == "zeros" else None
    return Packed(element, codes, scales.to(scale_type), group_size or inputs, zeros, row_scales)


def round_in_runs(x, run):
    """Activations as the CPU's integer products of 4-bit weights see them."""
    runs = x.unflatten(1, (-1, run))
    scales = runs.abs().amax(2, keepdim=True) / 127
    return ((runs * scales.reciprocal()).round() * scales).flatten(1)
