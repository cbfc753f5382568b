"""A step's integers, laid out in one buffer so that one copy takes them to the device."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.transfers import upload_into

_ALIGNMENT_WORDS = 4


class StepBuffer:
    """Reserve every section before using any. The memory never moves, and begins as zeros."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._words = 0

    def reserve(self, size: int, dtype: torch.dtype = torch.int32) -> "Section":
        """Room for so many values of int32 or int64."""
        words = size * dtype.itemsize // 4
        section = Section(self, slice(self._words, self._words + words), dtype)
        self._words += words + -words % _ALIGNMENT_WORDS
        return section

    @cached_property
    def on_host(self) -> NDArray[np.int32]:
        return np.zeros(self._words, np.int32)

    @cached_property
    @torch.inference_mode()
    def on_device(self) -> Tensor:
        return torch.zeros(self._words, dtype=torch.int32, device=self._device)

    @torch.inference_mode()
    def upload(self) -> None:
        """Queues the copy behind the steps that still read the buffer, and does not wait."""
        upload_into(self.on_device, self.on_host)


class Section:
    """One array in a `StepBuffer`."""

    def __init__(self, buffer: StepBuffer, words: slice, dtype: torch.dtype) -> None:
        self._buffer = buffer
        self._words = words
        self._dtype = dtype
        self._first: tuple[int, Tensor] | None = None

    @cached_property
    def on_host(self) -> NDArray[Any]:
        return self._buffer.on_host[self._words].view(f"i{self._dtype.itemsize}")

    @cached_property
    def on_device(self) -> Tensor:
        return self._buffer.on_device[self._words].view(self._dtype)

    def first(self, count: int) -> Tensor:
        """`on_device[:count]`. The view is kept, since steps often ask for the same."""
        if self._first is None or self._first[0] != count:
            self._first = count, self.on_device[:count]
        return self._first[1]

    def write(self, values: NDArray[Any], *, then: int | None = None) -> None:
        """Store the values from the start. The rest is filled with `then`, or stays as it is."""
        self._write_at(0, values)
        if then is not None:
            self.on_host[values.size :] = then

    def write_counted(self, rows: NDArray[Any]) -> None:
        """Store the number of rows, and then the rows."""
        self.on_host[0] = len(rows)
        self._write_at(1, rows)

    def _write_at(self, start: int, values: NDArray[Any]) -> None:
        target = self.on_host[start : start + values.size]
        if len(target) < values.size:
            raise ValueError(f"a section has room for {len(target)} integers, not {values.size}")
        target[:] = values.ravel()
