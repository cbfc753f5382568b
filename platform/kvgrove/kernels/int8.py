"""What `--quantization int8` means, in plain torch.

A few of a model's activations are far larger than the rest, and a scale that fits them would round
the rest to zero. So each block of 64 inputs is first multiplied by a Hadamard matrix, which spreads
a large value over its block. Weights get the same rotation, so the product is unchanged. Then each
row, of weights or of activations, is rounded to integers in -127..127 with a scale of its own.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.formats import Int8
from kvgrove.kernels.int4 import round_to_grids
from kvgrove.kernels.interface import Vocabulary

BLOCK_INPUTS = 64
_LEAST_PEAK = 2.0**-100  # gives a row of zeros a scale
_EXACT_INPUTS = 1024  # float32 adds up this many products of two int8 values without rounding
_SEARCH_ROWS = 256  # bounds the memory of the search for 4-bit grids


def rotate(rows: Tensor) -> Tensor:
    """[R, whole blocks] -> the same. Done twice, it multiplies by BLOCK_INPUTS."""
    for stage in range(BLOCK_INPUTS.bit_length() - 1):
        first, second = torch.unflatten(rows, 1, (-1, 2, 2**stage)).unbind(2)
        rows = torch.stack((first + second, first - second), dim=2).flatten(1)
    return rows


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The integers [R, whole blocks] and the scales [R, 1] of the rotated rows, both float32."""
    rotated = rotate(pad(rows.float(), (0, -rows.shape[1] % BLOCK_INPUTS)))
    scales = rotated.abs().amax(1, keepdim=True).clamp_min(_LEAST_PEAK) / 127
    return rotated.mul_(scales.reciprocal()).round_(), scales


class ReferenceInt8Matrix(Vocabulary):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, format: Int8
    ) -> None:
        integers, scales = quantize(weight)
        self._integers = integers.to(torch.int8)
        if int4_rows := format.int4_rows(len(weight)):
            for rows in torch.split(self._integers[:int4_rows], _SEARCH_ROWS):
                rows.copy_(round_to_grids(rows))
        self._scales = scales / BLOCK_INPUTS  # takes back what the two rotations add
        self._bias = 0 if bias is None else bias.to(torch.float32, copy=True)
        self._inputs = weight.shape[1]
        self._dtype = dtype

    def multiply(self, x: Tensor) -> Tensor:
        return self.logits(x).to(self._dtype)

    def logits(self, x: Tensor) -> Tensor:
        integers, scales = quantize(x)
        sums = torch.zeros(len(x), len(self._integers), dtype=torch.int32)
        for first in range(0, integers.shape[1], _EXACT_INPUTS):
            part = slice(first, first + _EXACT_INPUTS)
            sums += (integers[:, part] @ self._integers[:, part].float().T).int()
        return sums * scales * self._scales.T + self._bias

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = rotate(self._integers[token_ids].float())[:, : self._inputs]
        return (rows * self._scales[token_ids]).to(self._dtype)
