"""Memory for weights and KV: zeroed, resident only once touched, and on huge pages where offered.

Decoding streams through all the weights, and with small pages it also misses the TLB every 4 KiB.
"""

import contextlib
import math
import mmap
import threading

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21
BLOCK_BYTES = 2**28
LINE_BYTES = 64


def map_bytes(size: int) -> Tensor:
    region = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or huge pages are off
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE_BYTES
    return whole[start : start + size]


class Frontier:
    """Makes rows that all fill from the left resident ahead of their use, a huge page at a time.

    Otherwise every row would cross into a new huge page in one step, which can take a second.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows.view(torch.uint8).numpy()
        self._touched = 0  # huge pages, down each column of them in turn

    def advance(self, column_bytes: int, most_bytes: int) -> bool:
        """Go toward this place in each row. Returns whether there was anything to touch."""
        height, width = self._rows.shape
        wanted = int(height * (min(column_bytes, width) / HUGE_PAGE_BYTES + 1))
        stop = min(wanted, self._touched + math.ceil(most_bytes / HUGE_PAGE_BYTES))
        due = range(self._touched, stop)
        for index in due:
            column, row = divmod(index, height)
            self._rows[row, min(column * HUGE_PAGE_BYTES, width - 1)] |= 0
        self._touched += len(due)
        return bool(due)


class Arena:
    """Packs tensors end to end, so that matrices smaller than a huge page share one."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()  # the loader fills matrices on several threads

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._rest):
                self._rest = map_bytes(max(size, BLOCK_BYTES))
            taken = self._rest[:size]
            self._rest = self._rest[size + -size % LINE_BYTES :]
        return taken.view(dtype).view(shape)
