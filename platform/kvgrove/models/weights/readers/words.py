"""Unsigned integers of 4 or 8 bits that fill int32 words from the low bits up."""

import torch
from torch import Tensor

from kvgrove.kernels.packed import Element
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix


def word_count(element: Element, values: int) -> int:
    return -(-values // (4 * element.per_byte))


def element_of(matrix: StoredMatrix, words_of_row: int) -> Element:
    """The integer of which a row's weights take this many words."""
    inputs = matrix.shape[1]
    for element in (Element.UINT4, Element.UINT8):
        if word_count(element, inputs) == words_of_row and inputs % element.per_byte == 0:
            return element
    raise matrix.unreadable(
        f"a row has {words_of_row} words, which are not {inputs} values of 4 or 8 bits"
    )


def as_codes(element: Element, words: Tensor, values: int) -> Tensor:
    """int32 [rows, words] -> uint8 [rows, values / per_byte]"""
    as_bytes = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return as_bytes[:, : -(-values // element.per_byte)]
