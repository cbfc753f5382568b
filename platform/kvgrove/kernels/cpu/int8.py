"""int8 and int4 matrices, stored as the strips that native/int8_strips.h describes."""

import torch
from torch import Tensor

from kvgrove.kernels.cpu.library import STRIP_COLUMNS, Library, address, floats
from kvgrove.kernels.cpu.matrix import NativeMatrix, in_column_order
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.formats import Int8
from kvgrove.kernels.ops import GLU

_FILL_VALUES = 2**18  # so many weights at a time exist as float32, and stay in the CPU's cache


def dot_format(library: Library, vnni: bool) -> int:
    """The number in native/abi.h of the instructions that multiply integers."""
    return int(library.kInt8QuadFormat if vnni else library.kInt8PairFormat)


class Int8Matrix(NativeMatrix):
    def __init__(
        self,
        library: Library,
        arena: Arena,
        vnni: bool,
        weight: Tensor,
        bias: Tensor | None,
        format: Int8,
        glu: GLU | None,
    ) -> None:
        super().__init__(library, dot_format(library, vnni), weight.shape, glu)
        gated = glu is not None
        self.layout.int4_strips = -(-format.int4_rows(len(weight)) // STRIP_COLUMNS)
        self.stored_bytes: int = library.kvgrove_int8_bytes(self.layout)
        self._strips = arena.zeros((self.stored_bytes,), torch.uint8)
        self.layout.panels = address(self._strips)

        # The row of the weight that each stored column holds. Padding repeats the first.
        order = in_column_order(torch.arange(len(weight))[:, None], gated).flatten()
        bias = None if bias is None else bias.float()[order]
        bias_pointer = floats(bias, len(order))
        step = -(-_FILL_VALUES // (self._inputs * STRIP_COLUMNS)) * STRIP_COLUMNS
        buffer = torch.empty(step, self._inputs)
        for first in range(0, len(order), step):
            part = weight.index_select(0, order[first : first + step])
            rows = buffer[: len(part)].copy_(part)
            library.kvgrove_fill_int8(self.layout, address(rows), bias_pointer, first, len(rows))

    def embed(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.tolist()
        if not all(0 <= each < self._outputs for each in ids):
            raise IndexError(f"a token id is outside the {self._outputs} rows of the matrix")
        out = torch.empty(len(ids), self._inputs)
        self._library.kvgrove_read_int8(self.layout, ids, len(ids), address(out))
        return out
