"""The `cpu` back end with int8 matrices, stored as the strips that native/int8.h describes."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.library import STRIP_COLUMNS, Library, Matrix, address
from kvgrove.kernels.cpu.matrix import PackedMatrix
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.int8 import BLOCK_INPUTS
from kvgrove.kernels.interface import Linear, Vocabulary

_PAIR_FORMAT, _VNNI_FORMAT = 4, 5
_COLUMN_HEADER_BYTES = 8  # its scale and its bias
_FILL_VALUES = 2**18  # so many weights at a time exist as float32, and stay in the CPU's cache


class Int8Backend(CpuBackend):
    def __init__(self, dtype: torch.dtype, isa: str, build: Path, vnni: bool = True) -> None:
        """`vnni` allows those instructions where the CPU has them. They change no result."""
        vnni = vnni and bool(Library(build).has_vnni())
        super().__init__(dtype, f"{isa}, vnni" if vnni else isa, build)
        self._format = _VNNI_FORMAT if vnni else _PAIR_FORMAT

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Int8Matrix(self._library, self._arena, self._format, weight, bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Int8Matrix(self._library, self._arena, self._format, weight, bias, True)

    def vocabulary(self, weight: Tensor) -> Vocabulary:
        return Int8Matrix(self._library, self._arena, self._format, weight)


class Int8Matrix(PackedMatrix):
    def __init__(
        self,
        library: Library,
        arena: Arena,
        format: int,
        weight: Tensor,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> None:
        halves = 2 if gated else 1
        self._linear, self._read = library.linear, library.read_int8
        self._outputs, self._inputs = len(weight) // halves, weight.shape[1]

        column_bytes = _COLUMN_HEADER_BYTES + self._inputs + -self._inputs % BLOCK_INPUTS
        strips = -(-self._outputs * halves // STRIP_COLUMNS)
        self._panels = arena.zeros((strips, STRIP_COLUMNS * column_bytes), torch.uint8)
        self.layout = Matrix(
            panels=self._panels.data_ptr(),
            format=format,
            inputs=self._inputs,
            outputs=self._outputs,
            gated=gated,
        )
        self._matrix_address = ctypes.addressof(self.layout)

        bias = None if bias is None else bias.float().contiguous()
        bias_address = None if bias is None else address(bias, len(weight))
        buffer = torch.empty(-(-_FILL_VALUES // self._inputs), self._inputs)
        for first in range(0, len(weight), len(buffer)):
            part = weight[first : first + len(buffer)]
            rows = buffer[: len(part)].copy_(part)
            library.fill_int8(self._matrix_address, rows.data_ptr(), bias_address, first, len(rows))

    def embed(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.tolist()
        if not all(0 <= each < self._outputs for each in ids):
            raise IndexError(f"a token id is outside the {self._outputs} rows of the matrix")
        out = torch.empty(len(ids), self._inputs)
        self._read(
            self._matrix_address, (ctypes.c_int32 * len(ids))(*ids), len(ids), out.data_ptr()
        )
        return out
