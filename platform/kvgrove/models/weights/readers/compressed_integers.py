"""The signed integers of compressed-tensors: one in each byte, or packed into words."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvgrove.kernels.packed import Element, Packed, unpack
from kvgrove.models.weights.readers.activation_order import find_order
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix, TileValues
from kvgrove.models.weights.readers.words import as_codes, element_of, word_count


def find_bytes(matrix: StoredMatrix) -> Callable[[], Packed]:
    """ModelOpt's W8A16 has this layout too."""
    stored = matrix.claim("weight", matrix.shape, ("I8",))
    return _find(matrix, Element.UINT8, lambda: _unsigned(Element.UINT8, stored.read()))


def find_words(matrix: StoredMatrix) -> Callable[[], Packed]:
    """The words hold the integers with the element's default zero added."""
    outputs, inputs = matrix.shape
    stored = matrix.claim("weight_packed", None, ("I32",))
    stored.check_shape((outputs, *stored.shape[-1:]))
    element = element_of(matrix, stored.shape[1])
    if matrix.peek("weight_shape"):
        matrix.claim("weight_shape", (2,), ("I64", "I32"))
    return _find(matrix, element, lambda: as_codes(element, stored.read(), inputs))


def _find(
    matrix: StoredMatrix, element: Element, read_codes: Callable[[], Tensor]
) -> Callable[[], Packed]:
    scales = matrix.find_scales("weight_scale")
    zeros = _find_zeros(matrix, element, scales)
    in_order = find_order(matrix, "weight_g_idx")

    def read() -> Packed:
        read_zeros = zeros.read() if zeros else None
        return in_order(Packed(element, read_codes(), scales.read(), scales.group_size, read_zeros))

    return read


def _find_zeros(matrix: StoredMatrix, element: Element, scales: TileValues) -> TileValues | None:
    if matrix.peek("weight_zero_point") is None:
        return None
    stored = matrix.claim("weight_zero_point", None, ("I8", "I32"))
    if stored.dtype == "I8":
        stored.check_shape(matrix.claim("weight_scale", None).shape)
        return replace(scales, read_tiles=lambda: _unsigned(element, stored.read()))
    rows, groups = scales.grid
    stored.check_shape((word_count(element, rows), groups))  # a word has those of several rows

    def read_tiles() -> Tensor:
        return unpack(element, as_codes(element, stored.read().T, rows))[:, :rows].T

    return replace(scales, read_tiles=read_tiles)


def _unsigned(element: Element, signed: Tensor) -> Tensor:
    return signed.view(torch.uint8) + element.default_zero  # wraps around
