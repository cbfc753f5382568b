"""Why pages left the tree, remembered for a while so that a later miss can be explained."""

from typing import Literal, NamedTuple

Cause = Literal["evicted", "expired", "purged"]


class Loss(NamedTuple):
    """Tokens after a match that were once cached, and what removed the first of them."""

    cause: Cause
    tokens: int


class SnapshotMiss(NamedTuple):
    """More of a prompt was in the tree than it could resume from, for lack of a snapshot."""

    matched_tokens: int
    cause: Cause | None  # what removed a later snapshot than the one used. None if none was made


class Removals:
    """Causes by page hash. At least the last `pages` are known, and at most twice as many."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._newer: dict[int, Cause] = {}
        self._older: dict[int, Cause] = {}

    def add(self, hashes: list[int], cause: Cause) -> None:
        if len(self._newer) >= self._pages:
            self._newer, self._older = {}, self._newer
        for page_hash in hashes:
            self._newer[page_hash] = cause

    def cause_of(self, page_hash: int) -> Cause | None:
        return self._newer.get(page_hash) or self._older.get(page_hash)
