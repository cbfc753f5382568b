"""Notes which pages enter and leave the tree, for a router that follows it from afar."""

from collections.abc import Iterable

from kvgrove_radix.pool import Pool


class HashJournal(list[int]):
    """A pool's `page_hashes`, with the net changes since they were last taken."""

    def __init__(self, hashes: Iterable[int]) -> None:
        super().__init__(hashes)
        self._changes: dict[int, int] = {}

    def __setitem__(self, page: int, page_hash: int) -> None:  # type: ignore[override]
        changes = self._changes
        changes[self[page]] = changes.get(self[page], 0) - 1
        changes[page_hash] = changes.get(page_hash, 0) + 1
        super().__setitem__(page, page_hash)

    def changes(self) -> tuple[list[int], list[int]]:
        """The hashes that were stored, and those that were removed."""
        changes, self._changes = self._changes, {}
        changes.pop(0, None)
        return [h for h, n in changes.items() if n > 0], [h for h, n in changes.items() if n < 0]


def journal_of(pool: Pool) -> HashJournal:
    """The pool keeps one from the first call on."""
    if not isinstance(pool.page_hashes, HashJournal):
        pool.page_hashes = HashJournal(pool.page_hashes)
    return pool.page_hashes
