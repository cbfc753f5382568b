"""Copies between the host and the device that never make the host wait.

A copy from or to ordinary memory waits for all that the device has yet to do, and so does an index
that is a Python list. These go through pinned buffers from torch's host allocator, which gives a
buffer out again only after the copies that name it have ended.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU the result shares the array's memory."""
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """Fill a contiguous tensor of the array's shape and type."""
    target.copy_(_staged(values, target.device), non_blocking=True)


def upload_joined(parts: Sequence[bytes | memoryview], device: torch.device) -> Tensor:
    """The parts end to end, as bytes. The host copies each of them once."""
    size = sum(map(len, parts))
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, start = staged.numpy().data, 0
    for part in parts:
        target[start : start + len(part)] = part
        start += len(part)
    return staged.to(device, non_blocking=True)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.contiguous().pin_memory() if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host, behind the work that has been launched so far."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._arrival = None
        if values.is_cuda:
            self._values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
            self._values.copy_(values, non_blocking=True)
            self._arrival = torch.cuda.current_stream(values.device).record_event()

    def result(self) -> NDArray[Any]:
        """Waits for the copy, and for nothing that was launched after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values.numpy()
