"""AWQ's GEMM layout: tensors have the inputs first, and a word holds eight outputs of one input."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvgrove.kernels.packed import Element, Packed
from kvgrove.models.weights.readers.gptq import find_scales
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix

_WORD_VALUES = 8


def find(matrix: StoredMatrix) -> Callable[[], Packed]:
    outputs, inputs = matrix.shape
    if outputs % _WORD_VALUES or inputs % 2:
        raise matrix.unreadable(f"its shape {list(matrix.shape)} does not fill whole words")
    words = matrix.claim("qweight", (inputs, outputs // _WORD_VALUES), ("I32",))
    scales = find_scales(matrix)
    zeros = matrix.claim("qzeros", (scales.grid[1], outputs // _WORD_VALUES), ("I32",))

    def read() -> Packed:
        stored = words.read().view(torch.uint8)
        even, odd = stored[0::2], stored[1::2]  # inputs, which a byte of codes has in pairs
        codes = _by_output((even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0))
        zero_bytes = zeros.read().view(torch.uint8)
        zero_points = _by_output(zero_bytes & 15, zero_bytes >> 4)
        return Packed(Element.UINT4, codes, scales.read(), scales.group_size, zero_points)

    return read


def _by_output(low: Tensor, high: Tensor) -> Tensor:
    """What belongs to each byte's low and high half, [n, outputs / 2] -> [outputs, n].

    A word's bytes have the outputs 0, 4, 1, 5 in their low halves, and 2, 6, 3, 7 in the high ones.
    """
    halves = torch.stack([half.T.contiguous().view(-1, 2, 2, len(half)) for half in (low, high)])
    return halves.permute(1, 3, 0, 2, 4).reshape(-1, len(low))
