"""A weight on the device, in the layout that the matmul kernel reads.

A dense weight is [out, in], as cuBLAS takes it, and so is one that is multiplied in FP8. Any other
packed weight is widened in registers, and is laid out for that in blocks of 128 columns:

- The codes are int16 lanes [blocks, out, lanes], each with 2 or 4 codes. Their order gives every
  thread, in one 16-byte load, the columns that it holds of a tensor core's left operand.
- The scales are int32 words [blocks, out, words], since Triton copies nothing narrower ahead. They
  are relative to the row's scale and at most 1, so that they fit float16.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.formats import FP8
from kvgrove.kernels.interface import Weight
from kvgrove.kernels.ops import GLU
from kvgrove.kernels.packed import Element, Packed, decode_scales, unpack
from kvgrove.kernels.triton.matmul.gpu import has_fp8_matmul

BLOCK_INPUTS = 128
# A scale's byte is bits 20 to 27 of its float32, less this: 5 bits of exponent and 3 of mantissa.
SCALE_BYTE_BASE = (127 - 31) << 23
_FP8_INPUT_MULTIPLE = 16  # rows are then aligned for 16-byte loads


class Tensors(NamedTuple):
    """A matrix's memory. That of a stack of experts has one more dimension in front."""

    weight: Tensor
    scales: Tensor | None = None  # of groups. For an FP8 matmul, float32 [blocks, out]
    row_scales: Tensor | None = None  # float32 [out], for every weight that is not dense
    bias: Tensor | None = None


class Encoding(NamedTuple):
    """How `Tensors` holds the weights."""

    element: str  # "dense", "w8a8", or the value of the `Element` that is widened
    run: int = BLOCK_INPUTS  # the columns that share a scale
    # A word has four scales of a byte each, or else one float32. The last byte of an integer
    # element's float32 is its zero point.
    has_byte_scales: bool = False


@dataclass(frozen=True)
class Matrix:
    """A weight with its bias and GLU."""

    tensors: Tensors
    encoding: Encoding
    inputs: int
    dtype: torch.dtype  # of the input
    result_dtype: torch.dtype
    glu: GLU | None

    @classmethod
    def upload(
        cls,
        weight: Weight,
        bias: Tensor | None,
        glu: GLU | None,
        device: torch.device,
        dtype: torch.dtype,
        result_dtype: torch.dtype,
    ) -> "Matrix":
        if isinstance(weight, Tensor):
            dense = weight.to(device, copy=True, memory_format=torch.contiguous_format)
            tensors, encoding = Tensors(dense.to(dtype)), Encoding("dense")
        elif _is_w8a8(weight, dtype):
            tensors, encoding = _lay_out_fp8(weight.copy_to(device)), Encoding("w8a8")
        else:
            tensors, encoding = _lay_out_packed(weight.copy_to(device))
        if bias is not None:
            tensors = tensors._replace(bias=bias.to(device, result_dtype, copy=True).contiguous())
        return cls(tensors, encoding, weight.shape[1], dtype, result_dtype, glu)

    @classmethod
    def stack(cls, matrices: Sequence["Matrix"]) -> "Matrix":
        """A copy of matrices of one kind, as one stack of experts."""
        by_field = zip(*(matrix.tensors for matrix in matrices), strict=True)
        stacks = [None if parts[0] is None else torch.stack(parts) for parts in by_field]
        return replace(matrices[0], tensors=Tensors._make(stacks))

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be stacked, and run the same compiled kernels."""
        layouts = tuple(None if each is None else (each.shape, each.dtype) for each in self.tensors)
        return layouts, self.encoding, self.inputs, self.dtype, self.result_dtype, self.glu

    @property
    def device(self) -> torch.device:
        return self.tensors.weight.device

    @property
    def is_widened(self) -> bool:
        return self.encoding.element not in ("dense", "w8a8")

    @property
    def weight_bits(self) -> int:
        if self.is_widened:
            return 8 // Element(self.encoding.element).per_byte
        return 8 * self.tensors.weight.itemsize

    @property
    def channels(self) -> int:
        """The weight's rows."""
        return self.tensors.weight.shape[-2]

    @property
    def outputs(self) -> int:
        """The result's width, which a GLU halves."""
        return self.channels // 2 if self.glu else self.channels


def _is_w8a8(weight: Packed, dtype: torch.dtype) -> bool:
    has_whole_blocks = weight.scales.shape[1] == 1 or weight.group_size == BLOCK_INPUTS
    return (
        weight.allows_fp8_inputs
        and has_whole_blocks
        and weight.shape[1] % _FP8_INPUT_MULTIPLE == 0
        and dtype != torch.float32
        and has_fp8_matmul()
    )


def _lay_out_fp8(weight: Packed) -> Tensors:
    codes, scales = weight.codes.view(FP8), decode_scales(weight.scales)
    if scales.shape[1] == 1:
        return Tensors(codes, row_scales=scales[:, 0])
    return Tensors(codes, scales.T.contiguous())


def _lay_out_packed(weight: Packed) -> tuple[Tensors, Encoding]:
    element, lanes = weight.element, _to_lanes(weight)
    scales = decode_scales(weight.scales)
    is_one_group = scales.shape[1] == 1
    row_scales = scales[:, 0] if is_one_group else _power_of_two_above(scales.abs().amax(1))
    relative = torch.ones_like(scales) if is_one_group else scales / row_scales[:, None]
    if weight.row_scales is not None:
        row_scales = row_scales * weight.row_scales
    if is_one_group and weight.zeros is None:
        return Tensors(lanes, None, row_scales), Encoding(element.value)

    # A group that is wider than a block, or that crosses one's edge, repeats its scale.
    run = BLOCK_INPUTS if is_one_group else gcd(weight.group_size, BLOCK_INPUTS)
    starts = torch.arange(0, len(lanes) * BLOCK_INPUTS, run, device=lanes.device)
    groups = (starts // weight.group_size).clamp_max(scales.shape[1] - 1)
    bits = relative[:, groups].contiguous().view(torch.int32)
    is_float = element in (Element.FP4, Element.FP8)
    has_byte_scales = is_float and weight.scales.itemsize == 1 and 4 * run <= BLOCK_INPUTS
    if has_byte_scales:
        words = ((bits.clamp_min(SCALE_BYTE_BASE) - SCALE_BYTE_BASE) >> 20).byte().view(torch.int32)
    elif is_float:
        words = bits
    else:
        zeros = element.default_zero if weight.zeros is None else weight.zeros[:, groups]
        words = ((bits + 128) & ~255) | zeros
    by_block = words.reshape(len(words), len(lanes), -1).transpose(0, 1).contiguous()
    return Tensors(lanes, by_block, row_scales), Encoding(element.value, run, has_byte_scales)


def _to_lanes(weight: Packed) -> Tensor:
    """A thread holds 2 neighbouring columns of every 8, and a 32-bit word has such a pair's lanes.

    Columns are ordered by [chunk, word, place in the lane, thread, column of the pair], and codes
    in memory by [chunk, thread, word, column of the pair, place in the lane].
    """
    per_byte, (channels, inputs) = weight.element.per_byte, weight.shape
    codes = pad(unpack(weight.element, weight.codes), (0, -inputs % BLOCK_INPUTS))
    by_column = codes.view(channels, -1, 2 // per_byte, 4, 2 * per_byte, 4, 2)
    codes = by_column.permute(1, 0, 2, 5, 3, 6, 4).contiguous().flatten(2)
    if per_byte == 2:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes.view(torch.int16)


def _power_of_two_above(peaks: Tensor) -> Tensor:
    exponents = (peaks.view(torch.int32) >> 23) + 1
    return (exponents << 23).view(torch.float32)
