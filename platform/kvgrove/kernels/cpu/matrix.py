"""Weight matrices, stored as the panels that native/formats.h describes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.cpu.library import (
    PANEL_COLUMNS,
    STRIP_COLUMNS,
    Library,
    activation_number,
    address,
    ffi,
    float_format,
    floats,
)
from kvgrove.kernels.cpu.memory import Arena
from kvgrove.kernels.functions import run_experts
from kvgrove.kernels.interface import Vocabulary
from kvgrove.kernels.ops import GLU, Activation, ClampedSwiGLU

_FILL_VALUES = 2**20  # so many weights at a time are converted and padded


class NativeMatrix(Vocabulary):
    """A matrix in any format that the native kernels multiply. A subclass stores the weights."""

    def __init__(
        self, library: Library, format: int, shape: Sequence[int], glu: GLU | None
    ) -> None:
        self._library = library
        self._outputs = shape[0] // 2 if glu else shape[0]
        self._inputs = shape[1]
        fields = {"inputs": self._inputs, "outputs": self._outputs, "gated": glu is not None}
        self.layout = ffi().new("Matrix *", {"format": format, **fields})
        if isinstance(glu, ClampedSwiGLU):
            self.layout.glu = (library.kClampedSwiGlu, glu.alpha, glu.limit)
        elif glu is not None:
            self.layout.glu.activation = activation_number(library, glu)

    def set_bias(self, bias: Tensor) -> None:
        in_order = in_column_order(bias[:, None], self.layout.gated)
        self._bias = in_order.to(torch.float32, copy=True)
        self.layout.bias = address(self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty(rows, self._outputs)
        self._library.kvgrove_linear(
            self.layout, floats(x, rows * self._inputs), rows, address(out)
        )
        return out

    def logits(self, x: Tensor) -> Tensor:
        return self(x)


class DenseMatrix(NativeMatrix):
    def __init__(
        self,
        library: Library,
        arena: Arena,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None = None,
        glu: GLU | None = None,
    ) -> None:
        super().__init__(library, float_format(library, dtype), weight.shape, glu)
        columns = weight if glu is None else in_column_order(weight, gated=True)
        panels = -(-len(columns) // STRIP_COLUMNS) * STRIP_COLUMNS // PANEL_COLUMNS
        blocks = -(-columns.shape[1] // 2)
        # Either way, self._panels is indexed [panel, column, block, row in the block].
        if dtype == torch.bfloat16:
            self._panels = arena.zeros((panels, blocks, PANEL_COLUMNS, 2), dtype).permute(
                0, 2, 1, 3
            )
        else:
            self._panels = arena.zeros((panels, blocks, 2, PANEL_COLUMNS), dtype).permute(
                0, 3, 1, 2
            )
        step = -(-_FILL_VALUES // (2 * blocks * PANEL_COLUMNS)) * PANEL_COLUMNS
        for first in range(0, len(columns), step):
            self._fill(first // PANEL_COLUMNS, columns[first : first + step])
        self.layout.panels = address(self._panels)
        if bias is not None:
            self.set_bias(bias.to(dtype))

    def _fill(self, first_panel: int, columns: Tensor) -> None:
        whole = padded(padded(columns, 1, 2), 0, PANEL_COLUMNS).to(self._panels.dtype).contiguous()
        source = whole.view(-1, *self._panels.shape[1:])
        target = self._panels[first_panel : first_panel + len(source)]
        if source.dtype == torch.bfloat16:  # torch copies a block's two values faster as an integer
            source, target = source.view(torch.int32), target.view(torch.int32)
        target.copy_(source)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self._panels[token_ids // PANEL_COLUMNS, token_ids % PANEL_COLUMNS].flatten(1)
        return rows[:, : self._inputs].float().contiguous()


class NativeExperts:
    """A layer's experts as native/experts.h takes them, which only a fused call does."""

    def __init__(
        self,
        library: Library,
        gate_ups: Sequence[NativeMatrix],
        downs: Sequence[NativeMatrix],
        first_expert: int,
        self_gate: Activation | None,
    ) -> None:
        self._apart = partial(run_experts, gate_ups, downs, first_expert, self_gate)
        self._tables = [
            ffi().new("Matrix *[]", [each.layout for each in matrices])
            for matrices in (gate_ups, downs)
        ]
        activation = -1 if self_gate is None else activation_number(library, self_gate)
        fields = (*self._tables, first_expert, len(downs), activation)
        self.layout = ffi().new("ExpertLayer *", fields)

    def __call__(self, x: Tensor, routes: Tensor) -> Tensor:
        return self._apart(x, routes)


def in_column_order(rows: Tensor, gated: bool) -> Tensor:
    """A row for each stored column: whole strips, and when gated, gate and up panels in turn."""
    if not gated:
        return padded(rows, 0, STRIP_COLUMNS)
    halves = padded(torch.unflatten(rows, 0, (2, -1)), 1, PANEL_COLUMNS)
    return torch.unflatten(halves, 1, (-1, PANEL_COLUMNS)).transpose(0, 1).flatten(0, 2)


def padded(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -tensor.shape[dim] % multiple
    return pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing)) if missing else tensor
