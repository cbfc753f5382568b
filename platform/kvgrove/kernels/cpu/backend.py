"""The `cpu` back end. Weights and KV keep their stored type; activations are float32."""

from collections.abc import Container, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.kernels.cpu import program
from kvgrove.kernels.cpu.attention import CpuInt8Pool, CpuPool, tile_bytes
from kvgrove.kernels.cpu.int8 import Int8Matrix
from kvgrove.kernels.cpu.library import address, float_format, floats, load
from kvgrove.kernels.cpu.matrix import DenseMatrix, NativeExperts, NativeMatrix
from kvgrove.kernels.cpu.memory import Arena, MappedPages
from kvgrove.kernels.cpu.packed import PackedMatrix
from kvgrove.kernels.cpu.pieces import TILE_TOKENS
from kvgrove.kernels.formats import DENSE, Float32, Int8, Int8KV, WeightFormat
from kvgrove.kernels.interface import (
    Backend,
    ExpertLayer,
    KVPool,
    KVShape,
    Launch,
    Linear,
    Vocabulary,
    Weight,
    Weights,
)
from kvgrove.kernels.ops import GLU, Activation, Op, Value
from kvgrove.kernels.packed import Packed
from kvgrove.kernels.page_memory import PageMemory


class CpuBackend(Backend):
    def __init__(self, dtype: torch.dtype, isa: str, build: Path, vnni: bool = True) -> None:
        """`isa` and `build` are an entry of `supported_builds()`.

        `vnni` allows those instructions for integers where the CPU has them. They change no result.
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
        tiles = shape.layers * shape.kv_heads * -(-shape.page_tokens // TILE_TOKENS)
        return tiles * tile_bytes(shape, self.kv_dtype(shape))

    def linear(self, weight: Weight, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        return self._matrix(weight, bias, format, None)

    def gated_linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        format: WeightFormat = DENSE,
        glu: GLU = Activation.SILU,
    ) -> Linear:
        return self._matrix(weight, bias, format, glu)

    def experts(
        self,
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
        first_expert: int,
        self_gate: Activation | None = None,
    ) -> ExpertLayer:
        native = [each for each in (*gate_ups, *downs) if isinstance(each, NativeMatrix)]
        if len(native) < 2 * len(downs):
            return super().experts(gate_ups, downs, first_expert, self_gate)
        return NativeExperts(
            self._library, native[: len(downs)], native[len(downs) :], first_expert, self_gate
        )

    def vocabulary(self, weight: Weight, format: WeightFormat = DENSE) -> Vocabulary:
        return self._matrix(weight, None, format, None)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows, width = residual.shape
        out = residual.new_empty(rows, width)
        self._library.kvgrove_add_norm(
            floats(residual, rows * width),
            floats(update, rows * width),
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
        dead: Container[Value] = (),
    ) -> Launch:
        return program.NativeProgram(self._library, run, weights, inputs, outputs)

    def page_memory(self, pages: int, page_bytes: int) -> PageMemory:
        return MappedPages(pages, page_bytes)

    def kv_pool(self, shape: KVShape, memory: Tensor) -> KVPool:
        library, dtype = self._library, self.kv_dtype(shape)
        if isinstance(shape.format, Int8KV):
            format = library.kInt8QuadFormat if self._vnni else library.kInt8PairFormat
            return CpuInt8Pool(library, shape, memory, dtype, format)
        return CpuPool(library, shape, memory, dtype, float_format(library, dtype))

    def _matrix(
        self, weight: Weight, bias: Tensor | None, format: WeightFormat, glu: GLU | None
    ) -> NativeMatrix:
        if isinstance(weight, Packed):
            return PackedMatrix(
                self._library, self._arena, self.dtype, self._vnni, weight, bias, glu
            )
        if isinstance(format, Int8):
            return Int8Matrix(self._library, self._arena, self._vnni, weight, bias, format, glu)
        dtype = torch.float32 if isinstance(format, Float32) else self.dtype
        return DenseMatrix(self._library, self._arena, dtype, weight, bias, glu)
