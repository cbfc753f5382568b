"""A quantised weight in the one form that every checkpoint format is read into.

    weight[row, column] = (decode(code) - zero) * scale * row_scale

A scale and a zero cover a group of neighbouring columns in one row. `dequantize` defines the result
of every kernel that multiplies by a packed weight.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from kvgrove.kernels.formats import FP8

GROUP_MULTIPLE = 8  # the kernels take groups of a multiple of this many columns
_UNEVEN_GROUP_SIZE = 16  # smaller ones would take more in scales than they save in padding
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
    # int64 [stored columns]: the input that each multiplies, for GPTQ's activation order. Columns
    # of zeros may pad a group. Back ends are given weights without one: the loader reorders inputs.
    input_order: Tensor | None = None
    # The checkpoint was made for FP8 activations, so a back end may multiply as fp8.py says.
    allows_fp8_inputs: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.element.per_byte

    @property
    def inputs(self) -> int:
        """Fewer than the stored columns, if some of those are padding."""
        return self.shape[1] if self.input_order is None else int(self.input_order.max()) + 1

    @property
    def kind(self) -> Hashable:
        """Weights of one kind and one input order can be stacked."""
        optional = (self.zeros is None, self.row_scales is None, self.input_order is None)
        return self.element, self.group_size, self.scales.dtype, optional, self.allows_fp8_inputs

    def dequantize(self) -> Tensor:
        """Float32 [out, in]."""
        values = decode(self.element, self.codes)
        groups = torch.arange(values.shape[1], device=values.device) // self.group_size
        values -= self.element.default_zero if self.zeros is None else self.zeros[:, groups]
        scales = decode_scales(self.scales)
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        values *= scales[:, groups]
        if self.input_order is None:
            return values
        return values.new_zeros(len(values), self.inputs).index_add_(1, self.input_order, values)

    def take_rows(self, rows: slice | Tensor) -> "Packed":
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            zeros=None if self.zeros is None else self.zeros[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    def take_columns(self, columns: range) -> "Packed":
        """Raises ValueError for a cut that the kernels could not multiply by."""
        if (order := self.input_order) is not None:
            kept = ((order >= columns.start) & (order < columns.stop)).nonzero()[:, 0]
            if len(kept) == len(order):
                return self
            return self.regroup(kept, kept // self.group_size, order[kept] - columns.start)
        if len(columns) == self.shape[1]:
            return self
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

    def regroup(self, columns: Tensor, groups: Tensor, inputs: Tensor) -> "Packed":
        """These stored columns, sorted by group. Each is given with its group and its input.

        Groups of uneven sizes become several small ones, of which the last is padded.
        """
        counts = groups.bincount(minlength=self.scales.shape[1])
        is_even = (counts[:-1] == self.group_size).all() and 0 < counts[-1] <= self.group_size
        size = self.group_size if is_even else _UNEVEN_GROUP_SIZE
        pieces = -(-counts // size)
        sources = torch.repeat_interleave(pieces)  # the old group of each new one
        padding = pieces * size - counts
        order = groups.argsort(stable=True)
        places = torch.arange(len(order)) + (padding.cumsum(0) - padding)[groups[order]]

        old_columns, input_order = torch.zeros(2, len(sources) * size, dtype=torch.int64)
        old_columns[places] = columns[order]
        input_order[places] = inputs[order]

        codes = unpack(self.element, self.codes)
        codes = codes.gather(1, old_columns.expand(len(codes), -1))
        zeros = None if self.zeros is None else self.zeros[:, sources]
        padded = torch.ones_like(input_order).index_fill_(0, places, 0).nonzero()[:, 0]
        codes[:, padded] = self.element.default_zero if zeros is None else zeros[:, padded // size]
        if self.element.per_byte == 2:
            pairs = codes.view(torch.int16)
            codes = (pairs | (pairs >> 4)).byte()
        scales = self.scales[:, sources]
        return Packed(self.element, codes, scales, size, zeros, self.row_scales, input_order)

    def copy_to(self, device: torch.device) -> "Packed":
        """With contiguous tensors of its own."""
        copies: dict[str, Any] = {
            name: tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in vars(self).items()
            if isinstance(tensor, Tensor)
        }
        return Packed(**vars(self) | copies)


def stack(parts: Sequence[Packed]) -> Packed:
    """The rows of parts of one kind, one after another."""
    stacked: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts])
        for name in ("codes", "scales", "zeros", "row_scales")
        if getattr(parts[0], name) is not None
    }
    return Packed(**vars(parts[0]) | stacked)


def unpack(element: Element, codes: Tensor) -> Tensor:
    """uint8 [out, in]: a code in each byte."""
    if element.per_byte == 1:
        return codes
    pairs = codes.to(torch.int16, memory_format=torch.contiguous_format)
    return ((pairs | (pairs << 4)) & 0x0F0F).view(torch.uint8)


def decode(element: Element, codes: Tensor) -> Tensor:
    """Float32 [out, in], before zeros and scales."""
    if element is Element.FP8:
        return codes.view(FP8).float()
    if element is Element.FP4:
        return torch.tensor(FP4_VALUES, device=codes.device)[unpack(element, codes).int()]
    return unpack(element, codes).float()


def decode_scales(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        return (scales.int() << 23).view(torch.float32)
    return scales.float()
