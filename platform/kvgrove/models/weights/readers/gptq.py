"""GPTQ: tensors have the inputs first, and a word holds neighbouring inputs of one output."""

from collections.abc import Callable

from torch import Tensor

from kvgrove.kernels.packed import Element, Packed, unpack
from kvgrove.models.weights.files import FLOAT_TYPES
from kvgrove.models.weights.readers.activation_order import find_order
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix, TileValues
from kvgrove.models.weights.readers.words import as_codes, element_of, word_count
from kvgrove.models.weights.schemes import Method

# Version 1 subtracts these from whole words of zero points, so a zero borrows from its neighbour.
_ONE_IN_EACH_FIELD = {Element.UINT4: 0x11111111, Element.UINT8: 0x01010101}


def find(matrix: StoredMatrix) -> Callable[[], Packed]:
    outputs, inputs = matrix.shape
    words = matrix.claim("qweight", None, ("I32",))
    words.check_shape((*words.shape[:1], outputs))
    element = element_of(matrix, words.shape[0])
    scales = find_scales(matrix)
    zeros = matrix.claim("qzeros", (scales.grid[1], word_count(element, outputs)), ("I32",))
    in_order = find_order(matrix, "g_idx")
    matrix.claim_if_zero("bias", FLOAT_TYPES)  # AutoGPTQ saves one for every layer
    is_version_1 = matrix.checkpoint.quantization.method is Method.GPTQ

    def read_zeros() -> Tensor | None:
        zero_words = zeros.read() + _ONE_IN_EACH_FIELD[element] if is_version_1 else zeros.read()
        values = unpack(element, as_codes(element, zero_words, outputs))[:, :outputs]
        return None if (values == element.default_zero).all() else values.T

    def read() -> Packed:
        codes = as_codes(element, words.read().T, inputs)
        return in_order(Packed(element, codes, scales.read(), scales.group_size, read_zeros()))

    return read


def find_scales(matrix: StoredMatrix) -> TileValues:
    """They are stored as [groups, outputs]."""
    stored = matrix.claim("scales", None)
    tile = matrix.tile_of(stored, stored.shape[::-1])
    return TileValues(stored.transposed().read, tile, matrix.shape)
