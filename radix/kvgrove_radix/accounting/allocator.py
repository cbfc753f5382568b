"""The pool's page numbers."""


class PageAllocator:
    def __init__(self, capacity_pages: int) -> None:
        self.capacity_pages = capacity_pages
        # A stack: memory that has been touched is used again before fresh memory is.
        self._free = list(range(capacity_pages - 1, -1, -1))
        self._taken = bytearray(capacity_pages)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        """Take `count` pages, which the caller has made sure are free."""
        if count > len(self._free):
            raise ValueError(f"{count} pages wanted, {len(self._free)} free")
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._taken[page] = True
        return pages

    def free(self, pages: list[int]) -> None:
        for page in reversed(pages):
            if not self._taken[page]:
                raise ValueError(f"page {page} is already free")
            self._taken[page] = False
            self._free.append(page)
