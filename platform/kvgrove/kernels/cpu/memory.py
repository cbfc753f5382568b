"""Memory for weights and KV: zeroed, resident only once touched, and on huge pages where offered.

Decoding streams through all the weights, and with small pages it also misses the TLB every 4 KiB.
"""

import contextlib
import math
import mmap
import threading

import numpy as np
import torch
from torch import Tensor

from kvgrove.kernels.page_memory import PageMemory, Pages

HUGE_PAGE_BYTES = 2**21
BLOCK_BYTES = 2**28
LINE_BYTES = 64
_SMALL_PAGE_BYTES = 2**12
_LEAST_PADDED_BYTES = 2**17


def map_bytes(size: int) -> Tensor:
    region = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or huge pages are off
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE_BYTES
    return whole[start : start + size]


class MappedPages(PageMemory):
    """The page pool in host memory. It becomes resident from its first page on, as it is used."""

    def __init__(self, pages: int, page_bytes: int) -> None:
        # Attention reads the same few KiB of many pages. A stride with a large power of two in it
        # would put all those in the same few sets of the CPU's cache.
        stride = page_bytes
        if page_bytes >= _LEAST_PADDED_BYTES and page_bytes % (2 * _SMALL_PAGE_BYTES) == 0:
            stride += _SMALL_PAGE_BYTES
        memory = map_bytes(pages * stride)
        super().__init__(memory.view(pages, stride)[:, :page_bytes])
        self._bytes = memory.numpy()
        self._rows = self.pages.numpy()  # numpy copies whole rows, and on one thread
        self._resident_bytes = 0

    def gather(self, pages: Pages) -> Tensor:
        return torch.from_numpy(self._rows[np.asarray(pages)])

    def scatter(self, pages: Pages, values: Tensor) -> None:
        self._rows[np.asarray(pages)] = values.numpy()

    def copy(self, sources: Pages, targets: Pages) -> None:
        if set(sources).isdisjoint(targets):
            for source, target in zip(sources, targets, strict=True):
                self.pages[target].copy_(self.pages[source])
        else:
            super().copy(sources, targets)

    def clear(self, pages: Pages, start_word: int = 0, stop_word: int | None = None) -> None:
        self._rows.view(np.int32)[np.asarray(pages), start_word:stop_word] = 0

    def prepare(self, pages: int) -> bool:
        """Touches one more huge page."""
        if self._resident_bytes >= min(pages, len(self.pages)) * self.pages.stride(0):
            return False
        self._bytes[self._resident_bytes] |= 0
        self._resident_bytes += HUGE_PAGE_BYTES
        return True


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
