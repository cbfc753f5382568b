"""The `cpu` back end. Weights and KV keep their stored type; activations are float32."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.kernels.cpu import program
from kvgrove.kernels.cpu.attention import CpuPool, page_values
from kvgrove.kernels.cpu.int8 import Int8Matrix
from kvgrove.kernels.cpu.library import address, ffi, floats, load
from kvgrove.kernels.cpu.matrix import DenseMatrix, NativeMatrix
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.formats import DENSE, Int8, WeightFormat
from kvgrove.kernels.interface import Backend, KVPool, KVShape, Launch, Linear, Vocabulary, Weights
from kvgrove.kernels.ops import Op, Value


class CpuBackend(Backend):
    def __init__(self, dtype: torch.dtype, isa: str, build: Path, vnni: bool = True) -> None:
        """`isa` and `build` are an entry of `supported_builds()`.

        `vnni` allows those instructions for int8 where the CPU has them. They change no result.
        """
        self._library = load(build)
        self._arena = Arena()
        self._vnni = vnni and bool(self._library.kvgrove_has_vnni())
        torch.get_num_threads()  # makes torch apply its thread count to this thread's OpenMP
        instructions = f"{isa}, vnni" if self._vnni else isa
        self.name = f"cpu ({instructions}, {self._library.kvgrove_threads()} threads)"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32

    def page_bytes(self, shape: KVShape) -> int:
        return page_values(shape) * self.kv_dtype(shape).itemsize

    def linear(self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        return self._matrix(weight, bias, format, gated=False)

    def gated_linear(
        self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE
    ) -> Linear:
        return self._matrix(weight, bias, format, gated=True)

    def vocabulary(self, weight: Tensor, format: WeightFormat = DENSE) -> Vocabulary:
        return self._matrix(weight, None, format, gated=False)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows, width = residual.shape
        out = residual.new_empty(rows, width)
        self._library.kvgrove_add_norm(
            floats(residual, rows * width),
            ffi().NULL if update is None else floats(update, rows * width),
            floats(weight, width),
            eps,
            rows,
            width,
            address(out),
        )
        return out

    def can_fuse(self, op: Op, weights: Weights) -> bool:
        return program.has_native_kernel(op, weights)

    def fuse(
        self,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Launch:
        return program.NativeProgram(self._library, run, weights, inputs, outputs)

    def kv_pool(self, shape: KVShape, pages: int) -> KVPool:
        return CpuPool(self._library, shape, pages, self.kv_dtype(shape))

    def _matrix(
        self, weight: Tensor, bias: Tensor | None, format: WeightFormat, gated: bool
    ) -> NativeMatrix:
        if isinstance(format, Int8):
            return Int8Matrix(self._library, self._arena, self._vnni, weight, bias, gated)
        return DenseMatrix(self._library, self._arena, self.dtype, weight, bias, gated)
