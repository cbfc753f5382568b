"""Linear layers and the vocabulary: which product serves which weight and number of rows."""

import torch
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels.interface import Vocabulary
from kvgrove.kernels.triton import activations
from kvgrove.kernels.triton.matmul import kernel, tilings
from kvgrove.kernels.triton.matmul.fp8 import round_inputs
from kvgrove.kernels.triton.matmul.gpu import capability
from kvgrove.kernels.triton.matmul.matrix import Matrix
from kvgrove.kernels.triton.matmul.widen import dequantize

# Torch multiplies more rows than these.
_MOST_DENSE_ROWS = 0
_MOST_UNROUNDED_ROWS = 64  # of a dense matrix with a float32 result
_MOST_FP8_ROWS = 64
_MOST_WIDENED_ROWS = 1024


class TritonLinear:
    """A `Linear` whose matrix `TritonBackend.experts` can stack."""

    def __init__(self, matrix: Matrix, arrivals: Tensor) -> None:
        """`arrivals` is as `kernel.multiply` takes it. Launches on one stream can share it."""
        self.matrix = matrix
        self._arrivals = arrivals
        self._tilings = tilings.for_linear(matrix)
        self._most_rows = _most_own_rows(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        matrix, rows = self.matrix, len(x)
        x = x.to(matrix.dtype)
        if not rows:
            return x.new_empty((0, matrix.outputs), dtype=matrix.result_dtype)
        if self._most_rows is not None and rows > self._most_rows:
            return self._multiply_in_torch(x)
        tiling = next((each for each in self._tilings if rows <= each.rows), self._tilings[-1])
        splits = tilings.count_splits(matrix, tiling, rows)
        return kernel.multiply(matrix, x, tiling, splits, self._arrivals)

    def warm_up(self) -> None:
        """Compile every kernel that a step can need."""
        matrix = self.matrix
        x = torch.zeros((1, matrix.inputs), dtype=matrix.dtype, device=matrix.device)
        fewest_rows = 1
        for tiling in self._tilings:
            if self._most_rows is None or fewest_rows <= self._most_rows:
                kernel.multiply(matrix, x, tiling, 1, self._arrivals)
            fewest_rows = tiling.rows + 1
        if self._most_rows is not None:
            self._multiply_in_torch(x)

    def _multiply_in_torch(self, x: Tensor) -> Tensor:
        matrix = self.matrix
        weight, _, row_scales, bias = matrix.tensors
        if matrix.is_widened:
            projected = functional.linear(x, dequantize(matrix), bias)
        elif row_scales is not None:
            codes, scales = round_inputs(x)
            projected = torch._scaled_mm(
                codes, weight.T, scales[:, None], row_scales[None, :], bias, out_dtype=x.dtype
            )
        elif matrix.result_dtype != matrix.dtype:
            projected = torch.mm(x, weight.T, out_dtype=matrix.result_dtype)
        else:
            projected = functional.linear(x, weight, bias)
        return projected if matrix.glu is None else activations.gate(projected, matrix.glu)


class TritonVocabulary(Vocabulary):
    """Its logits go from float32 sums to memory without being rounded."""

    def __init__(self, project: TritonLinear) -> None:
        self._project = project

    def embed(self, token_ids: Tensor) -> Tensor:
        matrix = self._project.matrix
        token_ids = token_ids.to(matrix.device)
        if matrix.is_widened:
            return dequantize(matrix, token_ids)
        if matrix.encoding.element == "w8a8":
            raise TypeError("an FP8 vocabulary gives only logits")
        return matrix.tensors.weight.index_select(0, token_ids)

    def logits(self, x: Tensor) -> Tensor:
        return self._project(x)

    def warm_up(self) -> None:
        self._project.warm_up()
        if self._project.matrix.is_widened:
            self.embed(torch.zeros(1, dtype=torch.int64))


def _most_own_rows(matrix: Matrix) -> int | None:
    """The most rows that kvgrove's kernel multiplies, or None if torch has no such product."""
    if matrix.encoding.element == "w8a8":
        return _MOST_FP8_ROWS if _fits_scaled_mm(matrix) else None
    if matrix.result_dtype != matrix.dtype:
        has_torch_product = matrix.device.type == "cuda" and capability() >= 80
        is_plain = not matrix.is_widened and matrix.tensors.bias is None
        return _MOST_UNROUNDED_ROWS if has_torch_product and is_plain else None
    if matrix.is_widened:
        return _MOST_WIDENED_ROWS
    return 0 if matrix.dtype == torch.float32 else _MOST_DENSE_ROWS


def _fits_scaled_mm(matrix: Matrix) -> bool:
    return (
        matrix.device.type == "cuda"
        and capability() == 90
        and matrix.tensors.scales is None
        and matrix.result_dtype == torch.bfloat16
        and matrix.channels % 16 == 0
    )
