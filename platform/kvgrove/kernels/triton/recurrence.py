"""A recurrent operation on the Triton back end."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.page_layout import StatePlace
from kvgrove.kernels.state import RecurrentState, StateBatch
from kvgrove.kernels.triton.convolution import convolve
from kvgrove.kernels.triton.scan import LEAST_CHUNKED_ROWS, scan


@dataclass(frozen=True)
class TritonRecurrence:
    op: ops.Recurrence
    vectors: Mapping[str, Tensor]

    def __call__(self, state: RecurrentState, *inputs: Tensor) -> Tensor:
        if isinstance(self.op, ops.Convolve):
            return convolve(self.op, self.vectors, state, *inputs)
        if isinstance(self.op, ops.Scan):
            return scan(self.op, self.vectors, state, *inputs)
        raise TypeError(f"{self.op} has no Triton kernel")

    @property
    def kind(self) -> Hashable:
        """The same for the like layers of a model."""
        return type(self.op).__name__, self.op.units, self.op.inputs[0].width

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        """Compile every kernel that a step can need, on a state of its own."""
        count, values = self.op.units
        memory = torch.empty(1, 16 * values, device=device)  # aligned, as a pool's pages are
        places = [StatePlace(count, values, 0, 1)] * (self.op.layer + 1)
        rows = self.op.taps if isinstance(self.op, ops.Convolve) else LEAST_CHUNKED_ROWS
        arrays = StateBatch[ArrayLike](
            query_starts=[0, rows],
            is_fresh=[1],
            commit_stops=[rows],
            tables=[[0] * count],
            save_starts=[0, 0],
            save_stops=[],
            save_tables=np.empty((0, count)),
        )
        batch = StateBatch(*(np.array(each, np.int32) for each in arrays))
        inputs = [torch.zeros(rows, x.width, dtype=dtype, device=device) for x in self.op.inputs]
        self(RecurrentState(memory, places, batch), *inputs)
