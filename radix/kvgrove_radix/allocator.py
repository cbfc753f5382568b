"""The pool's page numbers, and which tenant is charged for each."""

from collections import Counter


class PageAllocator:
    def __init__(self, capacity_pages: int) -> None:
        self.capacity_pages = capacity_pages
        self.pages_by_tenant: Counter[str] = Counter()
        # A stack: memory that has been touched is used again before fresh memory is.
        self._free = list(range(capacity_pages - 1, -1, -1))
        self._owners: list[str | None] = [None] * capacity_pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, tenant_id: str, count: int) -> list[int]:
        """Take `count` pages, which the caller has made sure are free."""
        if count > len(self._free):
            raise ValueError(f"{count} pages wanted, {len(self._free)} free")
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._owners[page] = tenant_id
            self.pages_by_tenant[tenant_id] += 1
        return pages

    def free(self, pages: list[int]) -> None:
        for page in reversed(pages):
            owner = self._owners[page]
            if owner is None:
                raise ValueError(f"page {page} is already free")
            self._owners[page] = None
            self._free.append(page)
            self.pages_by_tenant[owner] -= 1
            if not self.pages_by_tenant[owner]:
                del self.pages_by_tenant[owner]
