"""Notes which pages enter and leave the tree, for a router that follows it from afar."""

from collections import Counter
from collections.abc import Iterable

from kvgrove_radix.accounting.pool import PagePool


class HashJournal(list[int]):
    """A pool's `page_hashes`, with the net changes since they were last taken."""

    def __init__(self, hashes: Iterable[int]) -> None:
        super().__init__(hashes)
        self.copies = Counter(filter(None, self))  # as of the last `changes`
        self._changes: dict[int, int] = {}

    def __setitem__(self, page: int, page_hash: int) -> None:  # type: ignore[override]
        changes = self._changes
        changes[self[page]] = changes.get(self[page], 0) - 1
        changes[page_hash] = changes.get(page_hash, 0) + 1
        super().__setitem__(page, page_hash)

    def note(self, hashes: Iterable[int], change: int) -> None:
        """Count copies that are kept outside the pool."""
        for page_hash in hashes:
            self._changes[page_hash] = self._changes.get(page_hash, 0) + change

    def changes(self) -> tuple[list[int], list[int]]:
        """The hashes that have got their first copy, and those that have lost their last."""
        changes, self._changes = self._changes, {}
        changes.pop(0, None)
        stored, removed = [], []
        for page_hash, change in changes.items():
            before = self.copies.pop(page_hash, 0)
            if after := before + change:
                self.copies[page_hash] = after
            if after and not before:
                stored.append(page_hash)
            elif before and not after:
                removed.append(page_hash)
        return stored, removed


def journal_of(pool: PagePool) -> HashJournal:
    """The pool keeps one from the first call on."""
    if not isinstance(pool.page_hashes, HashJournal):
        pool.page_hashes = HashJournal(pool.page_hashes)
    return pool.page_hashes
