"""Packed matrices, stored as the strips that native/packed.h describes."""

import math

import torch
from torch import Tensor

from kvgrove.kernels.cpu.int8 import dot_format
from kvgrove.kernels.cpu.library import PANEL_COLUMNS, STRIP_COLUMNS, Library, address, float_format
from kvgrove.kernels.cpu.matrix import NativeMatrix, in_column_order, padded
from kvgrove.kernels.cpu.memory import LINE_BYTES, Arena
from kvgrove.kernels.formats import FP8
from kvgrove.kernels.ops import GLU
from kvgrove.kernels.packed import GROUP_MULTIPLE, Element, Packed, decode_scales

# The names in native/abi.h.
_ELEMENTS = {
    Element.UINT4: "kUint4",
    Element.UINT8: "kUint8",
    Element.FP4: "kFp4",
    Element.FP8: "kFp8",
}
_SCALE_TYPES = {
    torch.float32: "kFloat32Scales",
    torch.float16: "kFloat16Scales",
    torch.bfloat16: "kBFloat16Scales",
    FP8: "kE4M3Scales",
    torch.uint8: "kE8M0Scales",
}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_RUN_INPUTS = (32, 16)


def _run_inputs(weight: Packed) -> int:
    """How many activations share a scale in integer products, or 0 if the weight has none."""
    if weight.element.per_byte != 2:
        return 0
    common = math.gcd(weight.shape[1], weight.group_size)
    return next((run for run in _RUN_INPUTS if common % run == 0), 0)


class PackedMatrix(NativeMatrix):
    """With a `dtype` of float32, nothing is rounded.

    With one of 16 bits, 4-bit weights multiply activations that are rounded to 8 bits, as
    native/packed_integers.h says. Otherwise many rows are multiplied by weights that are rounded
    to bfloat16, if that is the `dtype`.
    """

    def __init__(
        self,
        library: Library,
        arena: Arena,
        dtype: torch.dtype,
        vnni: bool,
        weight: Packed,
        bias: Tensor | None = None,
        glu: GLU | None = None,
    ) -> None:
        dense_dtype = dtype if dtype == torch.bfloat16 else torch.float32
        super().__init__(library, float_format(library, dense_dtype), weight.shape, glu)
        packing = self.layout.packing
        packing.element = getattr(library, _ELEMENTS[weight.element])
        packing.zero = weight.element.default_zero
        packing.groups = weight.scales.shape[1]
        packing.group_blocks = -(-weight.group_size // GROUP_MULTIPLE)
        packing.run_inputs = 0 if dtype == torch.float32 else _run_inputs(weight)
        packing.dot_format = dot_format(library, vnni)

        codes = padded(weight.codes, 1, GROUP_MULTIPLE // weight.element.per_byte).contiguous()
        if weight.element.per_byte == 2:
            codes = codes.view(torch.int32)
        scale_type, scales = self._scales(weight.scales)
        packing.scale_type = getattr(library, scale_type)
        parts = {"codes": self._panels(codes), "scales_start": scales}
        if weight.zeros is not None:
            parts["zeros_start"] = self._panels(weight.zeros)
        if weight.row_scales is not None:
            parts["column_scales_start"] = self._panels(weight.row_scales[:, None])
        self._store(arena, parts)
        if bias is not None:
            self.set_bias(bias.to(dtype))

    def embed(self, token_ids: Tensor) -> Tensor:
        raise TypeError("a packed vocabulary gives only logits")

    def _panels(self, rows: Tensor) -> Tensor:
        """[out, n] -> [panel, n, column], as integers of the same size."""
        integers = rows.view(_INTEGERS_BY_SIZE[rows.element_size()])
        columns = in_column_order(integers, self.layout.gated)
        return torch.unflatten(columns, 0, (-1, PANEL_COLUMNS)).transpose(1, 2)

    def _scales(self, scales: Tensor) -> tuple[str, Tensor]:
        """Scales of whole blocks or tensors are kept once for a panel, not for each column."""
        panels = self._panels(scales)
        is_padding = self._panels(torch.ones(len(scales), 1, dtype=torch.uint8)) == 0
        if not ((panels == panels[:, :, :1]) | is_padding).all():
            return _SCALE_TYPES[scales.dtype], panels
        return "kPanelScales", decode_scales(panels[:, :, 0].contiguous().view(scales.dtype))

    def _store(self, arena: Arena, parts: dict[str, Tensor]) -> None:
        """`parts` are by panel. Each but the codes is named for the field that gives its start."""
        packing = self.layout.packing
        count = len(parts["codes"]) * PANEL_COLUMNS // STRIP_COLUMNS
        sizes = [part.numel() * part.element_size() // count for part in parts.values()]
        packing.strip_bytes = sum(sizes) + -sum(sizes) % LINE_BYTES
        self._strips = arena.zeros((count, packing.strip_bytes), torch.uint8)
        self.layout.panels = address(self._strips)
        start = 0
        for (field, part), size in zip(parts.items(), sizes, strict=True):
            if start:
                setattr(packing, field, start)
            by_strip = torch.unflatten(part, 0, (count, -1))
            room = self._strips[:, start : start + size].view(part.dtype)
            torch.unflatten(room, 1, by_strip.shape[1:]).copy_(by_strip)
            start += size
