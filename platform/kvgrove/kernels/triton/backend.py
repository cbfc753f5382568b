"""Everything but the matrix products in Triton. Those are torch's, as in the reference."""

from collections.abc import Callable, Hashable

import torch
import triton
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.formats import DENSE, WeightFormat
from kvgrove.kernels.interface import KVPool, KVShape, Linear
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.triton import activations
from kvgrove.kernels.triton.attention import MAX_HEAD_DIM
from kvgrove.kernels.triton.pool import TritonPool


class TritonBackend(ReferenceBackend):
    """Launches on torch's current CUDA device, which the caller sets to `device`.

    A kernel is compiled as soon as the weight or the pool that sets its sizes arrives.
    """

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            raise StartError(
                "Triton's interpreter multiplies bfloat16 wrongly. "
                "Unset TRITON_INTERPRET, or use --dtype float16 or float32."
            )
        super().__init__(device, dtype)
        self._compiled: set[Hashable] = set()

    def vector(self, weight: Tensor) -> Tensor:
        vector = super().vector(weight)
        width = len(vector)
        self._compile(("norm", width), lambda: self.add_norm(self._row(width), None, vector, 1.0))
        return vector

    def gated_linear(
        self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE
    ) -> Linear:
        project, width = self.linear(weight, bias, format), len(weight)
        self._compile(("gate", width), lambda: activations.gate(self._row(width)))
        return lambda x: activations.gate(project(x))

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return activations.add_norm(residual, update, weight, eps)

    def kv_pool(self, shape: KVShape, pages: int) -> KVPool:
        if shape.head_dim > MAX_HEAD_DIM:
            raise StartError(
                f"The model's head_dim is {shape.head_dim}, and the triton kernels take at most "
                f"{MAX_HEAD_DIM}. Use --kernels reference."
            )
        pool = TritonPool(shape, pages, self.device, self.dtype)
        self._compile((shape, pages), pool.warm_up)
        return pool

    def _row(self, width: int) -> Tensor:
        return torch.zeros((1, width), dtype=self.dtype, device=self.device)

    def _compile(self, sizes: Hashable, launch: Callable[[], object]) -> None:
        if sizes in self._compiled or triton.knobs.runtime.interpret:
            return
        try:
            launch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from Triton, the C compiler that it calls, or the driver
            raise StartError(
                f"The triton kernels failed to build or launch: {error}\n"
                "--kernels reference runs without them."
            ) from error
        self._compiled.add(sizes)
