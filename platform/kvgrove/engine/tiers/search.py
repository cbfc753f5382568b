"""Finds how much further into a sequence the tiers' entries reach than the pool does."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.entries import TierEntry, page_digests, snapshot_digests
from kvgrove.engine.tiers.tier import Tier
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache


class Piece(NamedTuple):
    tier: Tier
    entry: TierEntry
    stop_page: int  # of the prefix; the entry may go on with other tokens


class Found(NamedTuple):
    pieces: deque[Piece]  # in order. Empty if the tiers add nothing
    first_page: int  # that they are needed for
    position: int  # where the sequence can go on once it has them all


def search(cache: PrefixCache, tiers: list[Tier], sequence: Sequence, start: int) -> Found:
    """The entries that take it past `start`. `tiers` has the fastest first."""
    if isinstance(cache, StatefulCache):
        return _search_snapshots(cache, tiers, sequence, start)
    tokens, size = sequence.tokens, cache.page_tokens
    stop = min(len(tokens) // size * size, len(tokens) - 1)  # the last token gives the logits
    if start < stop:
        digests = page_digests(sequence.namespace, tokens, size)
        if pieces := _pieces(tiers, sequence, digests, start // size):
            return Found(pieces, start // size, min(pieces[-1].stop_page * size, stop))
    return Found(deque(), 0, start)


def is_current(cache: PrefixCache, sequence: Sequence, found: Found) -> bool:
    """Whether what was found before a sequence got its pages can still be restored.

    Evictions for it may have removed an entry, or KV in the pool that a snapshot needs.
    """
    if not all(piece.entry.is_listed for piece in found.pieces):
        return False
    if not (found.pieces and isinstance(cache, StatefulCache)):
        return True
    pooled_pages = cache.pooled_pages(sequence.cache_request, sequence.tokens, sequence.handle)
    return found.first_page == min(pooled_pages, found.position // cache.page_tokens)


def _search_snapshots(
    cache: StatefulCache, tiers: list[Tier], sequence: Sequence, start: int
) -> Found:
    """The last snapshot that is whole, and before which each page is in the pool or in a tier."""
    namespace, tokens, size = sequence.namespace, sequence.tokens, cache.page_tokens
    digests = page_digests(namespace, tokens, size)
    pooled_pages = cache.pooled_pages(sequence.cache_request, tokens, sequence.handle)
    kv_pieces = _pieces(tiers, sequence, digests, pooled_pages)
    kv_pages = kv_pieces[-1].stop_page if kv_pieces else pooled_pages
    stop = min((kv_pages + 1) * size, len(tokens))
    for position in _candidates(tiers, namespace.tenant_id, size, start, stop):
        page = position // size
        before = namespace, digests[page - 1] if page else b"", tokens[page * size : position]
        (first,) = snapshot_digests(*before, 1)
        if not any(tier.find(namespace.tenant_id, first) for tier in tiers):
            continue
        wanted = digests[:page] + snapshot_digests(*before, cache.size.snapshot_pages(position))
        first_page = min(pooled_pages, page)
        pieces = _pieces(tiers, sequence, wanted, first_page)
        if pieces[-1].stop_page == len(wanted):
            return Found(pieces, first_page, position)
    return Found(deque(), 0, start)


def _candidates(
    tiers: list[Tier], tenant_id: str, page_tokens: int, start: int, stop: int
) -> Iterator[int]:
    """The positions in (start, stop) at which a tier may have a snapshot, last first.

    Trying a position costs a digest, and all tenants' decoding waits for the search.
    """
    pages = {page for tier in tiers for page in tier.pages_with_snapshots(tenant_id)}
    for page in sorted(pages, reverse=True):
        edge = page * page_tokens
        yield from reversed(range(max(edge, start + 1), min(edge + page_tokens, stop)))


def _pieces(
    tiers: list[Tier], sequence: Sequence, digests: list[bytes], first_page: int
) -> deque[Piece]:
    """The entries for the pages from `first_page` on, as far as the tiers have them all."""
    pieces: deque[Piece] = deque()
    for page in range(first_page, len(digests)):
        found = ((tier, tier.find(sequence.namespace.tenant_id, digests[page])) for tier in tiers)
        if (piece := next((Piece(t, e, page + 1) for t, e in found if e), None)) is None:
            break
        if pieces and pieces[-1].entry is piece.entry:
            pieces.pop()
        pieces.append(piece)
    return pieces
