"""What the tiers see of memory: the KV pool, and slots for its pages on the host."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol


class HostPages:
    """Pages in slots of host memory, which are free again once nothing refers to this object.

    Whoever allocates them fills them whole, once. After that any thread may read them.
    """

    def __init__(
        self,
        slots: list[int],
        buffers_of: Callable[[list[int]], list[memoryview]],
        free: Callable[[list[int]], None],
    ) -> None:
        self.slots = slots
        self._buffers_of = buffers_of
        self._free = free

    def __del__(self) -> None:
        self._free(self.slots)

    def buffers(self) -> list[memoryview]:
        """Their bytes, page after page. The views are valid for as long as this object lives."""
        return self._buffers_of(self.slots)

    def fill(self, data: bytes | memoryview) -> None:
        """Raises ValueError unless the data has exactly their size."""
        buffers, rest = self.buffers(), memoryview(data)
        if len(rest) != (size := sum(map(len, buffers))):
            raise ValueError(f"{len(self.slots)} pages have {size} bytes, not {len(rest)}")
        for buffer in buffers:
            buffer[:] = rest[: len(buffer)]
            rest = rest[len(buffer) :]


class PageStorage(Protocol):
    """The KV pool, as bytes. A page has the parts of all tensor-parallel ranks, in their order.

    Only the engine's thread calls it, and no call waits for a GPU.
    """

    @property
    def page_bytes(self) -> int: ...

    @property
    def page_format(self) -> str:
        """Pools can take each other's pages only if this is equal."""

    def allocate(self, pages: int) -> HostPages | None:
        """Slots that hold anything. None if too few are free."""

    def export_pages(self, pages: list[int]) -> Future[HostPages] | None:
        """Start to copy pages to the host. They may be freed at once. None if slots are lacking."""

    def import_pages(self, pages: list[int], source: HostPages, first: int) -> Future[float]:
        """Start to fill pages with those of `source` from `first` on. The future gives the seconds.

        No step may read the pages before it is done, but they may be freed at once.
        """

    def prepare(self, pages: int) -> None:
        """Do now what would slow the first use of so many of the pool's pages."""
