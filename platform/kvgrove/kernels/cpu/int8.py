"""The `cpu` back end with int8 matrices, stored as the strips that native/int8.h describes."""

import ctypes
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.library import Library, Matrix, address
from kvgrove.kernels.cpu.matrix import PackedMatrix
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.int8 import BLOCK_INPUTS, rotate
from kvgrove.kernels.interface import Linear, Vocabulary

_PAIR_FORMAT, _VNNI_FORMAT = 4, 5
_STRIP_COLUMNS = 32
_WEIGHT_OFFSET = 128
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
        self._linear = library.linear
        self._outputs, self._inputs = len(weight) // halves, weight.shape[1]

        columns = (_STRIP_COLUMNS,)
        quads = (-(-self._inputs // BLOCK_INPUTS), BLOCK_INPUTS // 4, _STRIP_COLUMNS, 4)
        strip = np.dtype(
            [("scales", "f4", columns), ("bias", "f4", columns), ("quads", "u1", quads)]
        )
        strips = -(-self._outputs * halves // _STRIP_COLUMNS)
        memory = arena.zeros((strips * strip.itemsize,), torch.uint8)
        self._strips = memory.numpy().view(strip)
        self._hadamard = rotate(torch.eye(BLOCK_INPUTS))
        self.layout = Matrix(
            panels=memory.data_ptr(),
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
        strips, columns = np.divmod(token_ids.numpy(), _STRIP_COLUMNS)
        quads = self._strips["quads"][strips, :, :, columns]  # [T, block, quad, byte]
        integers = torch.from_numpy(quads.swapaxes(2, 3).astype(np.float32, order="C"))
        # Sums of small integers are exact, so the order in which torch adds them does not matter.
        rows = ((integers.flatten(2) - _WEIGHT_OFFSET) @ self._hadamard).flatten(1)
        scales = torch.from_numpy(self._strips["scales"][strips, columns])
        return rows[:, : self._inputs] * scales[:, None]
