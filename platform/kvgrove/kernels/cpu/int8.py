"""int8 matrices, stored as the strips that native/int8.h describes."""

import torch
from torch import Tensor

from kvgrove.kernels.cpu.library import Library, address, floats
from kvgrove.kernels.cpu.matrix import NativeMatrix
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.ops import GLU

_FILL_VALUES = 2**18  # so many weights at a time exist as float32, and stay in the CPU's cache


class Int8Matrix(NativeMatrix):
    def __init__(
        self,
        library: Library,
        arena: Arena,
        vnni: bool,
        weight: Tensor,
        bias: Tensor | None = None,
        glu: GLU | None = None,
    ) -> None:
        format = library.kInt8QuadFormat if vnni else library.kInt8PairFormat
        super().__init__(library, format, weight.shape, glu)
        self._strips = arena.zeros((library.kvgrove_int8_bytes(self.layout),), torch.uint8)
        self.layout.panels = address(self._strips)

        bias = None if bias is None else bias.float().contiguous()
        bias_pointer = floats(bias, len(weight))
        buffer = torch.empty(-(-_FILL_VALUES // self._inputs), self._inputs)
        for first in range(0, len(weight), len(buffer)):
            part = weight[first : first + len(buffer)]
            rows = buffer[: len(part)].copy_(part)
            library.kvgrove_fill_int8(self.layout, address(rows), bias_pointer, first, len(rows))

    def embed(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.tolist()
        if not all(0 <= each < self._outputs for each in ids):
            raise IndexError(f"a token id is outside the {self._outputs} rows of the matrix")
        out = torch.empty(len(ids), self._inputs)
        self._library.kvgrove_read_int8(self.layout, ids, len(ids), address(out))
        return out
