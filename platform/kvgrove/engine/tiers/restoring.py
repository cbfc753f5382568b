"""The way up: a sequence leaves the queue while its prefix is loaded, if that beats computing it.

A restore holds no page between steps. Each entry goes into the tree as it arrives, as any idle
pages would, so caps, reserves and the scheduler's sums know nothing of it.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrove.engine.sequence import Sequence
from kvgrove.engine.tiers.entries import Entry, page_digests
from kvgrove.engine.tiers.rates import Rate
from kvgrove.engine.tiers.tier import Tier
from kvgrove_radix.cache import PrefixCache

Import = Callable[[list[int], memoryview], None]
# The time to compute, from a position, so many tokens. 0 if unknown.
Forecast = Callable[[int, int], float]

_READ_AHEAD_BYTES = 2**25  # of one restore
_MOST_RESTORES = 8  # that read at once
_READERS = 2
_MOST_ATTEMPTS = 3  # that one sequence owns, whose pages may be evicted again before it runs
# A restore ends, with what it has, when no entry has come for this long.
PATIENCE_SECONDS = 10.0
# A few small reads say more about the threads' luck than about the disk.
_TRUSTED_BYTES = 2**25


class _Piece(NamedTuple):
    tier: Tier
    entry: Entry
    stop_page: int  # of the prefix; the entry may go on with other tokens


@dataclass(slots=True, eq=False)
class _Restore:
    """The first sequence owns it. The others want its entries too, or the room that it takes."""

    sequences: list[Sequence]
    pieces: deque[_Piece]
    moved_at: float
    reads: deque[Future[tuple[memoryview | None, float]]] = field(default_factory=deque)


class Restorer:
    def __init__(
        self,
        cache: PrefixCache,
        tiers: list[Tier],
        fill: Import,
        page_bytes: int,
        compute_seconds: Forecast,
    ) -> None:
        """`tiers` has the fastest first."""
        self._cache = cache
        self._tiers = tiers
        self._fill = fill
        self._page_bytes = page_bytes
        self._readers = ThreadPoolExecutor(_READERS, "tier-reader")
        self._restores: list[_Restore] = []
        self._attempts: Counter[int] = Counter()  # by sequence id
        self._compute_seconds = compute_seconds
        trusted_tokens = _TRUSTED_BYTES * cache.page_tokens / page_bytes
        self.loading = {tier: Rate(trusted_tokens) for tier in tiers}
        self.restored_pages: Counter[str] = Counter()  # by tenant

    @property
    def waiting_sequences(self) -> int:
        return sum(len(restore.sequences) for restore in self._restores)

    def could_take(self, sequence: Sequence) -> bool:
        return self._has_any(sequence) and bool(self._pieces(sequence))

    def takes(self, sequence: Sequence, now: float) -> bool:
        """For one that is about to be admitted. If so, `work` gives it back."""
        if (
            not self._has_any(sequence)
            or self._attempts[sequence.id] >= _MOST_ATTEMPTS
            # Pages that came now would only be evicted again while it waits for room.
            or self._cache.shortage(sequence.claim, sequence.tokens)
            or not (pieces := self._pieces(sequence))
            or not self._is_worth_it(sequence, pieces)
        ):
            return False
        # Or the pages that make way for these would push them out of their tier first.
        for tier, entry, stop_page in pieces:
            if stop_page == entry.first_page + len(entry.digests):
                tier.renew(entry, entry.standing.joined(entry.standing._replace(kept_until=now)))
        if ahead := self._to_wait_for(sequence, pieces[0].entry):
            ahead.sequences.append(sequence)
        else:
            self._attempts[sequence.id] += 1
            self._restores.append(_Restore([sequence], pieces, self._cache.pool.clock.seconds))
        return True

    def forget(self, sequence: Sequence) -> None:
        del self._attempts[sequence.id]
        for restore in self._restores:
            if sequence in restore.sequences:
                if sequence is restore.sequences[0]:
                    restore.pieces.clear()
                restore.sequences.remove(sequence)
        self._restores = [restore for restore in self._restores if restore.sequences]

    def work(self) -> list[Sequence]:
        """Import what has been read, and return the sequences that wait no longer."""
        now, done = self._cache.pool.clock.seconds, []
        for place, restore in enumerate(list(self._restores)):
            while restore.pieces and restore.reads and restore.reads[0].done():
                restore.moved_at = now
                if not self._import(restore):
                    restore.pieces.clear()
            if place < _MOST_RESTORES:
                if not restore.reads:  # the time so far was not the disk's
                    restore.moved_at = now
                self._read_ahead(restore)
            if not restore.pieces or now - restore.moved_at > PATIENCE_SECONDS:
                for read in restore.reads:
                    read.cancel()
                if restore.pieces:
                    self._attempts.update({each.id: _MOST_ATTEMPTS for each in restore.sequences})
                self._restores.remove(restore)
                done += restore.sequences
        return done

    def wait(self, seconds: float) -> None:
        wait([each.reads[0] for each in self._restores if each.reads], seconds, FIRST_COMPLETED)

    def _has_any(self, sequence: Sequence) -> bool:
        tenant_id, is_on = sequence.namespace.tenant_id, self._cache.shares_prefixes
        return is_on and any(tenant_id in tier.shelves for tier in self._tiers)

    def _to_wait_for(self, sequence: Sequence, entry: Entry) -> _Restore | None:
        """One of its tenant's that loads the entry, or whose pages this one's would evict."""
        account = sequence.claim.account
        own = [each for each in self._restores if each.sequences[0].claim.account is account]
        for restore in own:
            if any(piece.entry is entry for piece in restore.pieces):
                return restore
        awaited_tokens = sum(len(each.sequences[0].tokens) for each in own)
        if own and self._cache.shortage(sequence.claim, sequence.tokens, awaited_tokens):
            return own[-1]
        return None

    def _pieces(self, sequence: Sequence) -> deque[_Piece]:
        namespace, tokens, size = sequence.namespace, sequence.tokens, self._cache.page_tokens
        cached_tokens = self._cache.lookup(namespace, tokens)
        pieces: deque[_Piece] = deque()
        if cached_tokens >= min(len(tokens) // size * size, len(tokens) - 1):
            return pieces
        digests = page_digests(namespace, tokens, size)
        for page in range(cached_tokens // size, len(digests)):
            found = ((tier, tier.find(namespace.tenant_id, digests[page])) for tier in self._tiers)
            if (piece := next((_Piece(t, e, page + 1) for t, e in found if e), None)) is None:
                break
            if pieces and pieces[-1].entry is piece.entry:
                pieces.pop()
            pieces.append(piece)
        return pieces

    def _is_worth_it(self, sequence: Sequence, pieces: deque[_Piece]) -> bool:
        """An entry is read whole, however little of it is wanted. What is unmeasured is tried."""
        size = self._cache.page_tokens
        start = self._cache.lookup(sequence.namespace, sequence.tokens)
        computing = self._compute_seconds(start, pieces[-1].stop_page * size - start)
        loading = [self.loading[tier].seconds(len(each.digests) * size) for tier, each, _ in pieces]
        if not computing or sum(loading) < computing:
            return True
        for tier in {piece.tier for piece in pieces}:
            self.loading[tier].age()
        return False

    def _read_ahead(self, restore: _Restore) -> None:
        pages = 0
        for index, (tier, entry, _) in enumerate(list(restore.pieces)):
            if pages * self._page_bytes >= _READ_AHEAD_BYTES:
                break
            pages += len(entry.digests)
            if index < len(restore.reads):
                continue
            if not entry.is_listed:
                while len(restore.pieces) > index:
                    restore.pieces.pop()
                break
            restore.reads.append(self._readers.submit(_timed, tier.reader(entry)))

    def _import(self, restore: _Restore) -> bool:
        tier, entry, stop_page = restore.pieces.popleft()
        data, seconds = restore.reads.popleft().result()
        if data is None:
            tier.remove([entry], "damaged")
        if data is None or not entry.is_listed:
            return False
        sequence, size = restore.sequences[0], self._cache.page_tokens

        def fill(first_page: int, pages: list[int]) -> None:
            start = (first_page - entry.first_page) * self._page_bytes
            self._fill(pages, data[start : start + len(pages) * self._page_bytes])
            tier.counted_pages["restored"] += len(pages)
            self.restored_pages[entry.tenant_id] += len(pages)

        started_at = time.perf_counter()
        tokens = sequence.tokens[: stop_page * size]
        fits = self._cache.restore(sequence.claim, tokens, entry.first_page, fill)
        seconds += time.perf_counter() - started_at
        self.loading[tier].add(len(entry.digests) * size, seconds)
        return fits


def _timed(read: Callable[[], memoryview | None]) -> tuple[memoryview | None, float]:
    started_at = time.perf_counter()
    return read(), time.perf_counter() - started_at
