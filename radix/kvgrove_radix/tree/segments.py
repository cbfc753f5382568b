"""Finds the KV of a run of tokens that was computed behind any prefix of the same namespace."""

from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.tree.hashes import PageHasher
from kvgrove_radix.tree.tokens import Tokens


class Source(NamedTuple):
    """Where the first `tokens` of a segment lie. Nothing holds the pages."""

    position: int  # of the segment's first token, which is in `pages[0]`
    tokens: int
    pages: list[int]


class _Entry(NamedTuple):
    position: int
    pages: list[int]
    hashes: list[int]  # a page that has another by now was removed


class SegmentIndex:
    """It keeps fingerprints and page numbers, and no tokens."""

    def __init__(self, pool: PagePool, hasher: PageHasher) -> None:
        self._pool = pool
        self._page_tokens = pool.tree.page_tokens
        self._hasher = hasher
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # least recently used first
        self._room_pages = 2 * pool.allocator.capacity_pages  # segments share their edge pages

    def find(self, handle: Handle, tokens: Tokens, start: int, stop: int) -> Source | None:
        fingerprint = self._hasher.fingerprint(handle.request.namespace, tokens[start:stop])
        return self._source(fingerprint, stop - start)

    def add(self, handle: Handle, tokens: Tokens, start: int, stop: int) -> None:
        """Note the published part of a segment, unless as much of an earlier copy is left.

        The earliest is the likeliest to have been computed in full.
        """
        if not handle.request.stores:
            return
        size = self._page_tokens
        last = -(-stop // size) if stop <= handle.tree_tokens else handle.tree_tokens // size
        page_hashes = self._pool.page_hashes
        pages = list(takewhile(page_hashes.__getitem__, handle.pages[start // size : last]))
        new_tokens = min(len(pages) * size - start % size, stop - start)
        fingerprint = self._hasher.fingerprint(handle.request.namespace, tokens[start:stop])
        old = self._source(fingerprint, stop - start)
        if new_tokens <= (old.tokens if old else 0):
            return
        if replaced := self._entries.pop(fingerprint, None):
            self._room_pages += len(replaced.pages)
        hashes = [page_hashes[page] for page in pages]
        self._entries[fingerprint] = _Entry(start, pages, hashes)
        self._room_pages -= len(pages)
        while self._room_pages < 0:
            self._room_pages += len(self._entries.popitem(last=False)[1].pages)

    def _source(self, fingerprint: int, segment_tokens: int) -> Source | None:
        if (entry := self._entries.get(fingerprint)) is None:
            return None
        self._entries.move_to_end(fingerprint)
        pages = entry.pages[: self._intact_pages(entry)]
        found_tokens = len(pages) * self._page_tokens - entry.position % self._page_tokens
        return Source(entry.position, min(found_tokens, segment_tokens), pages) if pages else None

    def _intact_pages(self, entry: _Entry) -> int:
        for count, (page, page_hash) in enumerate(zip(entry.pages, entry.hashes, strict=True)):
            if self._pool.page_hashes[page] != page_hash:
                return count
        return len(entry.pages)
