"""The `cpu` back end. Weights and KV keep their stored type; activations are float32."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.kernels.cpu.attention import CpuPool, page_values
from kvgrove.kernels.cpu.forward import CpuLayers
from kvgrove.kernels.cpu.library import Library, address
from kvgrove.kernels.cpu.matrix import PackedMatrix
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.interface import (
    Backend,
    FusedLayers,
    KVPool,
    KVShape,
    Layer,
    Linear,
    Vocabulary,
)


class CpuBackend(Backend):
    def __init__(self, dtype: torch.dtype, isa: str, build: Path) -> None:
        """`isa` and `build` are an entry of `supported_builds()`."""
        self._library = Library(build)
        self._arena = Arena()
        torch.get_num_threads()  # makes torch apply its thread count to this thread's OpenMP
        self.name = f"cpu ({isa}, {self._library.threads()} threads)"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32

    def page_bytes(self, shape: KVShape) -> int:
        return page_values(shape) * self.kv_dtype(shape).itemsize

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedMatrix(self._library, self._arena, self.dtype, weight, bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedMatrix(self._library, self._arena, self.dtype, weight, bias, gated=True)

    def vocabulary(self, weight: Tensor) -> Vocabulary:
        return PackedMatrix(self._library, self._arena, self.dtype, weight)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows, width = residual.shape
        out = residual.new_empty(rows, width)
        self._library.add_norm(
            address(residual, rows * width),
            None if update is None else address(update, rows * width),
            address(weight, width),
            eps,
            rows,
            width,
            out.data_ptr(),
        )
        return out

    def fuse(
        self, layers: Sequence[Layer], final_norm: Tensor, output: Vocabulary, eps: float
    ) -> FusedLayers | None:
        return CpuLayers(self._library, layers, final_norm, output, eps)

    def kv_pool(self, shape: KVShape, pages: int) -> KVPool:
        return CpuPool(self._library, shape, pages, self.kv_dtype(shape))
