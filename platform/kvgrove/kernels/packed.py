"""A quantised weight in the one form that every checkpoint format is read into.

    weight[row, column] = (decode(code) - zero) * scale * row_scale

A scale and a zero cover a group of neighbouring columns in one row. `dequantize` defines the result
of every kernel that multiplies by a packed weight.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from kvgrove.kernels.formats import FP8

GROUP_MULTIPLE = 8  # the kernels take groups of a multiple of this many columns
FP4_VALUES = (
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
    6.0,
    -0.0,
    -0.5,
    -1.0,
    -1.5,
    -2.0,
    -3.0,
    -4.0,
    -6.0,
)


class Element(Enum):
    """What a code stands for."""

    UINT4 = "uint4"
    UINT8 = "uint8"
    FP4 = "fp4"  # e2m1
    FP8 = "fp8"  # e4m3

    @property
    def per_byte(self) -> int:
        return 2 if self in (Element.UINT4, Element.FP4) else 1

    @property
    def default_zero(self) -> int:
        return {Element.UINT4: 8, Element.UINT8: 128}.get(self, 0)


@dataclass(frozen=True)
class Packed:
    element: Element
    codes: Tensor  # uint8 [out, in / per_byte]. The low half of a byte is the even column
    # [out, groups], where the last group may be short. Of float32, float16, bfloat16, e4m3, or
    # uint8, which is an e8m0 exponent: 2 ** (scale - 127).
    scales: Tensor
    group_size: int  # a multiple of GROUP_MULTIPLE, unless a row is one group
    zeros: Tensor | None = None  # uint8 [out, groups], in place of the element's default
    row_scales: Tensor | None = None  # float32 [out]
    # int64 [in]: the input that each stored column multiplies, for GPTQ's activation order. Back
    # ends are given weights without one: the loader reorders their inputs.
    input_order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.element.per_byte

    @property
    def kind(self) -> Hashable:
        """Weights of one kind and one input order can be stacked."""
        optional = (self.zeros is None, self.row_scales is None, self.input_order is None)
        return self.element, self.group_size, self.scales.dtype, optional

    def dequantize(self) -> Tensor:
        """Float32 [out, in]."""
        values = decode(self.element, self.codes)
        groups = torch.arange(values.shape[1], device=values.device) // self.group_size
        values -= self.element.default_zero if self.zeros is None else self.zeros[:, groups]
        scales = decode_scales(self.scales)
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        values *= scales[:, groups]
        return values if self.input_order is None else values[:, self.input_order.argsort()]

    def take_rows(self, rows: slice) -> "Packed":
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            zeros=None if self.zeros is None else self.zeros[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    def take_columns(self, columns: range) -> "Packed":
        """Raises ValueError for a cut that the kernels could not multiply by."""
        if len(columns) == self.shape[1]:
            return self
        if self.input_order is not None:
            raise ValueError("its columns are stored in GPTQ's activation order")
        if len(columns) % GROUP_MULTIPLE:
            raise ValueError(f"its parts of {len(columns)} are no multiple of {GROUP_MULTIPLE}")
        # Groups that the cut would divide become smaller ones with equal scales.
        is_one_group = self.scales.shape[1] == 1
        size = len(columns) if is_one_group else math.gcd(self.group_size, len(columns))
        groups = torch.arange(columns.start, columns.stop, size) // self.group_size
        per_byte = self.element.per_byte
        return replace(
            self,
            codes=self.codes[:, columns.start // per_byte : columns.stop // per_byte],
            scales=self.scales[:, groups],
            group_size=size,
            zeros=None if self.zeros is None else self.zeros[:, groups],
        )

    def copy_to(self, device: torch.device) -> "Packed":
        """With contiguous tensors of its own."""
        copies = {
            name: tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in vars(self).items()
            if isinstance(tensor, Tensor)
        }
        return Packed(**vars(self) | copies)


def stack(parts: Sequence[Packed]) -> Packed:
    """The rows of parts of one kind, one after another."""
    stacked = {
        name: torch.cat([getattr(part, name) for part in parts])
        for name in ("codes", "scales", "zeros", "row_scales")
        if getattr(parts[0], name) is not None
    }
    return Packed(**vars(parts[0]) | stacked)


def decode(element: Element, codes: Tensor) -> Tensor:
    """Float32 [out, in], before zeros and scales."""
    if element is Element.FP8:
        return codes.view(FP8).float()
    if element is Element.UINT8:
        return codes.float()
    nibbles = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)
    if element is Element.UINT4:
        return nibbles.float()
    return torch.tensor(FP4_VALUES, device=codes.device)[nibbles.int()]


def decode_scales(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        return (scales.int() << 23).view(torch.float32)
    return scales.float()
