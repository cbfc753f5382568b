"""Restores a sequence's prefix from the tiers, if that is faster than computing it.

The sequence has been admitted, so it holds a slot and pages for its whole prompt under the rules
that share those among tenants. It gets no tokens in a step while its pages are filled, and nothing
can evict them before it runs.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.fair_queue import FairQueue
from kvgrove.engine.tiers.interface import Forecast
from kvgrove.engine.tiers.search import Piece, search
from kvgrove.engine.tiers.tier import Tier
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache, state_of

Import = Callable[[list[int], memoryview], None]

# Of all restores together: what is being read, or waits to be copied into the pool.
READ_AHEAD_BYTES = 2**27
_READERS = 2
# A restore ends, with what it has, when no entry has come for this long.
PATIENCE_SECONDS = 10.0
# A few small reads say more about the threads' luck than about the disk.
_TRUSTED_BYTES = 2**25
_DECAY = 0.95


class LoadRate:
    """How long a token has lately taken to load from a tier."""

    def __init__(self, trusted_tokens: float) -> None:
        self._trusted_tokens = trusted_tokens
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        if self._tokens > 4 * self._trusted_tokens:
            self.age()
        self._tokens += tokens
        self._seconds += seconds

    def age(self) -> None:
        """Weigh the past less. In the end the rate is unknown, so a slow disk gets another try."""
        self._tokens *= _DECAY
        self._seconds *= _DECAY

    def seconds(self, tokens: int) -> float:
        """0 while too little has been measured."""
        if self._tokens < self._trusted_tokens:
            return 0.0
        return tokens * self._seconds / self._tokens


class _Read(NamedTuple):
    piece: Piece
    result: Future[tuple[memoryview | None, float]]  # the KV, and the seconds that it took


@dataclass(slots=True, eq=False)
class _Restore:
    sequence: Sequence
    handle: Handle
    unread: deque[Piece]
    next_page: int  # the first that has yet to be filled
    position: int  # where the sequence goes on, if all of them are
    reads: deque[_Read] = field(default_factory=deque)

    @property
    def is_abandoned(self) -> bool:
        """Whether its sequence has ended or been preempted."""
        return self.sequence.handle is not self.handle


class Restorer:
    def __init__(
        self,
        cache: PrefixCache,
        tiers: list[Tier],
        fill: Import,
        page_bytes: int,
    ) -> None:
        """`tiers` has the fastest first."""
        self._cache = cache
        self._tiers = tiers
        self._fill = fill
        self._page_bytes = page_bytes
        self._readers: Executor = ThreadPoolExecutor(_READERS, "tier-reader")
        self._fair_queue = FairQueue(cache.accounts)
        self._restores: list[_Restore] = []  # oldest first
        self._failures: list[_Restore] = []
        self._progress_at = 0.0  # when an entry last came, or none was being read
        trusted_tokens = _TRUSTED_BYTES * cache.page_tokens / page_bytes
        self.loading = {tier: LoadRate(trusted_tokens) for tier in tiers}
        self.restored_pages: Counter[str] = Counter()  # by tenant

    @property
    def is_busy(self) -> bool:
        return bool(self._restores)

    def could_restore(self, sequence: Sequence) -> bool:
        return self._has_entries(sequence) and bool(self._beyond_pool(sequence))

    def protect(self, sequence: Sequence, now: float) -> None:
        """Renew the entries that a sequence is about to load.

        The pages that are evicted to admit it would otherwise push those out of their tier first.
        """
        if not self._has_entries(sequence):
            return
        if self._cache.shortage(sequence.cache_request, sequence.tokens):
            return
        for tier, entry, stop_page in self._beyond_pool(sequence):
            if stop_page == entry.first_page + len(entry.digests):
                tier.renew(entry, entry.retention.joined(entry.retention._replace(kept_until=now)))

    def begin(self, sequence: Sequence, compute_seconds: Forecast) -> bool:
        """Called on admission. Returns true if the sequence must wait for a restore."""
        if not self._has_entries(sequence):
            return False
        handle = sequence.handle
        assert handle is not None
        start = handle.matched_tokens
        pieces, first_page, position = search(self._cache, self._tiers, sequence, start)
        if not (pieces and self._is_faster(pieces, compute_seconds(start, position - start))):
            return False
        sequence.restoring = True
        if isinstance(self._cache, StatefulCache):
            self._cache.begin_restore(handle, sequence.tokens, position)
            sequence.update_page_table(handle.pages, 0)
        else:
            _set_restored(sequence, handle.tree_tokens)  # a page that matched in part is read whole
        self._restores.append(_Restore(sequence, handle, pieces, first_page, position))
        return True

    def take_failures(self) -> list[Sequence]:
        """The sequences that got only a part of their state."""
        failures, self._failures = self._failures, []
        return [each.sequence for each in failures if not each.is_abandoned]

    def work(self) -> None:
        """Copy what has been read into the pool, let finished sequences run, and read on."""
        if not self._restores:
            return
        now = self._cache.pool.clock.seconds
        if not any(each.reads and not each.is_abandoned for each in self._restores):
            self._progress_at = now
        for restore in self._restores:
            while not restore.is_abandoned and restore.reads and restore.reads[0].result.done():
                self._progress_at = now
                if not self._import(restore, restore.reads.popleft()):
                    _drop_pieces(restore)
        is_stuck = now - self._progress_at > PATIENCE_SECONDS
        for restore in self._restores:
            if is_stuck or restore.is_abandoned:
                _drop_pieces(restore)
        self._read_ahead()
        for restore in [each for each in self._restores if not (each.reads or each.unread)]:
            self._finish(restore)

    def wait(self, seconds: float) -> None:
        """Until an entry has been read, or for this long."""
        results = [each.reads[0].result for each in self._restores if each.reads]
        wait(results, seconds, FIRST_COMPLETED)

    def _has_entries(self, sequence: Sequence) -> bool:
        if not self._cache.shares_prefixes or sequence.has_failed_restore:
            return False
        return any(sequence.namespace.tenant_id in tier.by_tenant for tier in self._tiers)

    def _beyond_pool(self, sequence: Sequence) -> deque[Piece]:
        start = self._cache.reusable_tokens(sequence.cache_request, sequence.tokens)
        return search(self._cache, self._tiers, sequence, start).pieces

    def _is_faster(self, pieces: deque[Piece], computing_seconds: float) -> bool:
        """An entry is read whole, however little of it is wanted. What is unmeasured is tried."""
        size = self._cache.page_tokens
        loading = [self.loading[tier].seconds(len(each.digests) * size) for tier, each, _ in pieces]
        if not computing_seconds or sum(loading) < computing_seconds:
            return True
        for tier in {piece.tier for piece in pieces}:
            self.loading[tier].age()
        return False

    def _read_ahead(self) -> None:
        """Tenants share the reads by weight. Of one tenant's restores, the oldest goes first."""
        queues: defaultdict[str, deque[_Restore]] = defaultdict(deque)
        pages = 0
        for restore in self._restores:
            pages += sum(len(read.piece.entry.digests) for read in restore.reads)
            if restore.unread:
                queues[restore.sequence.namespace.tenant_id].append(restore)
        while queues and pages * self._page_bytes < READ_AHEAD_BYTES:
            tenant_id = self._fair_queue.pick(queues)
            restore = queues[tenant_id][0]
            tier, entry, _ = piece = restore.unread.popleft()
            if entry.is_listed:
                restore.reads.append(_Read(piece, self._readers.submit(_timed, tier.reader(entry))))
                self._fair_queue.charge(tenant_id, len(entry.digests))
                pages += len(entry.digests)
            else:
                restore.unread.clear()
            if not restore.unread:
                queues[tenant_id].popleft()
            if not queues[tenant_id]:
                del queues[tenant_id]

    def _import(self, restore: _Restore, read: _Read) -> bool:
        """Returns false if the entry is damaged, or has been removed since it was found."""
        tier, entry, stop_page = read.piece
        data, seconds = read.result.result()
        if data is None:
            tier.remove([entry], "damaged")
        if data is None or not entry.is_listed:
            return False
        sequence, handle, size = restore.sequence, restore.handle, self._cache.page_tokens
        started_at = time.perf_counter()
        pages = self._targets(restore)[restore.next_page : stop_page]
        start = (restore.next_page - entry.first_page) * self._page_bytes
        restore.next_page = stop_page
        self._fill(pages, data[start : start + len(pages) * self._page_bytes])
        tier.counted_pages["restored"] += len(pages)
        self.restored_pages[entry.tenant_id] += len(pages)

        filled_tokens = min(stop_page * size, restore.position)
        if handle.state is None:
            _set_restored(sequence, filled_tokens)
        settled_pages = handle.tree_tokens // size
        self._cache.publish(handle, sequence.tokens, filled_tokens)
        sequence.update_page_table(handle.pages, settled_pages)
        seconds += time.perf_counter() - started_at
        self.loading[tier].add(len(entry.digests) * size, seconds)
        return True

    def _targets(self, restore: _Restore) -> list[int]:
        """The sequence's pages, in the order in which the tiers number them."""
        cache, handle = self._cache, restore.handle
        if not isinstance(cache, StatefulCache):
            return handle.pages
        whole_pages = handle.pages[: restore.position // cache.page_tokens]
        return whole_pages + cache.pages_at(handle, restore.position)

    def _finish(self, restore: _Restore) -> None:
        self._restores.remove(restore)
        if restore.is_abandoned:
            return
        sequence, handle = restore.sequence, restore.handle
        if handle.state is not None:
            if restore.next_page < len(self._targets(restore)):
                sequence.has_failed_restore = True
                self._failures.append(restore)
                return
            handle.state.is_filled = True
            _set_restored(sequence, restore.position)
        sequence.restoring = False
        if not sequence.forward_tokens:
            self._explain_again(sequence, handle)

    def _explain_again(self, sequence: Sequence, handle: Handle) -> None:
        """Report as missed only what the restore did not bring back."""
        tokens = sequence.computed_tokens
        if not isinstance(self._cache, StatefulCache):
            restored = replace(handle, matched_tokens=tokens)
            sequence.loss = self._cache.loss(restored, sequence.tokens)
            return
        self._cache.explain(handle, sequence.tokens)
        sequence.loss, sequence.snapshot_miss = state_of(handle).loss, state_of(handle).miss


def _set_restored(sequence: Sequence, tokens: int) -> None:
    """Note that its first `tokens` have KV. They count as cached, unless it has run before."""
    sequence.computed_tokens = sequence.scheduled_tokens = tokens
    if not sequence.forward_tokens:
        if sequence.counts_hits:
            sequence.account.hit_tokens += tokens - (sequence.cached_tokens or 0)
        sequence.cached_tokens = tokens


def _drop_pieces(restore: _Restore) -> None:
    for read in restore.reads:
        read.result.cancel()
    restore.reads.clear()
    restore.unread.clear()


def _timed(read: Callable[[], memoryview | None]) -> tuple[memoryview | None, float]:
    started_at = time.perf_counter()
    return read(), time.perf_counter() - started_at
