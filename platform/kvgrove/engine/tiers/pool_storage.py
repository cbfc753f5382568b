"""The `PageStorage` of a real pool.

Tensor-parallel ranks share one mapping of host memory. Each copies its own part of a page between
its pool and that mapping, and the leader alone keeps the entries and reads and writes the disk.
"""

import mmap
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from heapq import heappop, heappush
from typing import NamedTuple

import torch

from kvgrove.engine.tiers.budgets import GIB
from kvgrove.engine.tiers.storage import HostPages
from kvgrove.errors import StartError
from kvgrove.kernels.kv_cache import KVCache


class PageTransfer(NamedTuple):
    """A copy that every rank makes, at the same place among the plans."""

    is_export: bool
    pages: list[int]
    slots: list[int]


class Ranks(NamedTuple):
    """How a worker's ranks share host memory."""

    size: int = 1
    host_file: int = -1  # the descriptor of a file in memory that each has open, if there are many
    # Has the followers make a copy, and returns a future of the seconds for each.
    broadcast: Callable[[PageTransfer], list[Future[float]]] = lambda copy: []


ONE_RANK = Ranks()


class RankStorage:
    """One rank's pool, and host memory in which each rank has uint8 [slots, its page's bytes]."""

    def __init__(self, pool: KVCache, slots: int, ranks: Ranks, rank: int) -> None:
        """Raises StartError."""
        self._part_bytes = pool.page_bytes
        used_bytes = slots * pool.page_bytes
        self._rank_bytes = used_bytes + -used_bytes % mmap.PAGESIZE
        self._region = _map(ranks.size * self._rank_bytes, ranks.host_file)
        own = torch.frombuffer(
            self._region, dtype=torch.uint8, count=used_bytes, offset=rank * self._rank_bytes
        )
        self._transfers = pool.open_transfers(own.view(slots, -1))

    def copy(self, copy: PageTransfer) -> Future[float]:
        start = self._transfers.download if copy.is_export else self._transfers.upload
        return start(copy.pages, copy.slots)

    def buffers(self, slots: list[int]) -> list[memoryview]:
        """Each rank's part of the first slot, then of the second, and so on. Neighbours are one."""
        spans: list[list[int]] = []
        for slot in slots:
            for start in range(slot * self._part_bytes, len(self._region), self._rank_bytes):
                if spans and spans[-1][1] == start:
                    spans[-1][1] += self._part_bytes
                else:
                    spans.append([start, start + self._part_bytes])
        whole = memoryview(self._region)
        return [whole[start:stop] for start, stop in spans]


class PoolStorage:
    """The leader's `PageStorage`."""

    def __init__(self, pool: KVCache, slots: int, ranks: Ranks) -> None:
        self.page_bytes = pool.page_bytes * ranks.size
        self.page_format = pool.page_format + ("" if ranks.size == 1 else f" x{ranks.size}")
        self._memory = pool.memory
        self._own = RankStorage(pool, slots, ranks, 0)
        self._broadcast = ranks.broadcast
        # A heap. The lowest go first, which keeps runs long and a CPU's resident memory small.
        self._free_slots = list(range(slots))
        self._returned: deque[list[int]] = deque()  # by any thread

    def allocate(self, pages: int) -> HostPages | None:
        while self._returned:
            for slot in self._returned.popleft():
                heappush(self._free_slots, slot)
        if pages > len(self._free_slots):
            return None
        slots = [heappop(self._free_slots) for _ in range(pages)]
        return HostPages(slots, self._own.buffers, self._returned.append)

    def export_pages(self, pages: list[int]) -> Future[HostPages] | None:
        if (target := self.allocate(len(pages))) is None:
            return None
        return _Joined(self._copy(PageTransfer(True, pages, target.slots)), target).pages

    def import_pages(self, pages: list[int], source: HostPages, first: int) -> Future[float]:
        slots = source.slots[first : first + len(pages)]
        return _Joined(self._copy(PageTransfer(False, pages, slots)), source).seconds

    def prepare(self, pages: int) -> None:
        while self._memory.prepare(pages):
            pass

    def _copy(self, copy: PageTransfer) -> list[Future[float]]:
        return [*self._broadcast(copy), self._own.copy(copy)]


class _Joined:
    """The ranks' parts of one copy. They refer to it, so its slots last until all are done."""

    def __init__(self, parts: list[Future[float]], host: HostPages) -> None:
        self.pages: Future[HostPages] = Future()
        self.seconds: Future[float] = Future()  # of the slowest rank
        for future in (self.pages, self.seconds):
            future.set_running_or_notify_cancel()  # nobody can cancel it now
        self._host = host
        self._left_parts = len(parts)
        self._longest_seconds = 0.0
        self._lock = threading.Lock()
        for part in parts:
            part.add_done_callback(self._finish)

    def _finish(self, part: Future[float]) -> None:
        """A part fails only with its device, and the worker's next launch then ends it."""
        with self._lock:
            self._longest_seconds = max(self._longest_seconds, part.result())
            self._left_parts -= 1
            if self._left_parts:
                return
        self.pages.set_result(self._host)
        self.seconds.set_result(self._longest_seconds)


def _map(size_bytes: int, file: int) -> mmap.mmap:
    """Resident only once touched. Private if there is no file."""
    flags = mmap.MAP_PRIVATE if file < 0 else mmap.MAP_SHARED
    try:
        if file >= 0:
            os.ftruncate(file, size_bytes)
        region = mmap.mmap(file, size_bytes, flags=flags)
    except (OSError, OverflowError) as error:
        raise StartError(
            f"Cannot map {size_bytes / GIB:,.2f} GiB of host memory for the tiers: {error}. "
            "Lower --host-cache-gb."
        ) from None
    with suppress(AttributeError, OSError):  # not Linux, or huge pages are off
        region.madvise(mmap.MADV_HUGEPAGE)
    return region
