"""Restores a sequence's prefix from the tiers, if that is faster than computing it.

The sequence has been admitted, so it holds a slot and pages for its whole prompt under the rules
that share those among tenants. It gets no tokens in a step while its pages are filled, and nothing
can evict them before it runs.

Each entry is read into host memory, unless it is there, and then copied into the pool. The engine's
thread only starts those two and notes their ends.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.budgets import read_ahead_pages
from kvgrove.engine.tiers.fair_queue import FairQueue
from kvgrove.engine.tiers.interface import Forecast
from kvgrove.engine.tiers.search import Found, Piece, is_current, search
from kvgrove.engine.tiers.storage import HostPages, PageStorage
from kvgrove.engine.tiers.tier import Tier
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache, state_of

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


class _Loaded(NamedTuple):
    """The end of a read from a file."""

    pages: HostPages | None  # None if it is damaged
    started_at: float
    ended_at: float


class _Read(NamedTuple):
    piece: Piece
    result: Future[HostPages] | Future[_Loaded]


class _Copy(NamedTuple):
    piece: Piece
    pages: int
    read_seconds: float
    seconds: Future[float]


@dataclass(slots=True, eq=False)
class _Restore:
    """Its pieces go from `unread` through `reads` to `copies`, in order."""

    sequence: Sequence
    handle: Handle
    unread: deque[Piece]
    targets: list[int]  # the sequence's pages, in the order in which the tiers number them
    next_page: int  # the first whose copy has yet to start
    position: int  # where the sequence goes on, if all of them are filled
    reads: deque[_Read] = field(default_factory=deque)
    copies: deque[_Copy] = field(default_factory=deque)
    is_whole: bool = False

    @property
    def is_abandoned(self) -> bool:
        """Whether its sequence has ended or been preempted."""
        return self.sequence.handle is not self.handle

    @property
    def started_pages(self) -> int:
        pieces = [read.piece for read in self.reads] + [copy.piece for copy in self.copies]
        return sum(len(piece.entry.digests) for piece in pieces)

    def stop_reading(self) -> None:
        for read in self.reads:
            read.result.cancel()
        self.reads.clear()
        self.unread.clear()

    def stop(self) -> None:
        self.stop_reading()
        self.copies.clear()


class _Search(NamedTuple):
    sequence: Sequence
    start: int
    found: Found


class Restorer:
    def __init__(
        self, cache: PrefixCache, tiers: list[Tier], storage: PageStorage, reader_threads: int
    ) -> None:
        """`tiers` has the fastest first."""
        self._cache = cache
        self._tiers = tiers
        self._storage = storage
        self._read_ahead_pages = read_ahead_pages(storage.page_bytes, cache.page_tokens)
        self._readers = ThreadPoolExecutor(reader_threads, "tier-reader")
        self._fair_queue = FairQueue(cache.accounts)
        self._restores: list[_Restore] = []  # oldest first
        self._failures: list[_Restore] = []
        self._protected: _Search | None = None  # for the sequence that is being admitted
        self._progress_at = 0.0  # when an entry last came, or none was awaited
        self._lacks_slots = False  # for the next read
        self._read_until = 0.0  # the end of the last read that has been measured
        trusted_tokens = _TRUSTED_BYTES * cache.page_tokens / storage.page_bytes
        self.loading = {tier: LoadRate(trusted_tokens) for tier in tiers}
        self.restored_pages: Counter[str] = Counter()  # by tenant

    @property
    def is_busy(self) -> bool:
        return bool(self._restores)

    def could_restore(self, sequence: Sequence) -> bool:
        return self._has_entries(sequence) and bool(self._beyond_pool(sequence).found.pieces)

    def protect(self, sequence: Sequence, now: float) -> None:
        """Renew the entries that a sequence is about to load.

        The pages that are evicted to admit it would otherwise push those out of their tier first.
        """
        self._protected = None
        if not self._has_entries(sequence):
            return
        if self._cache.shortage(sequence.cache_request, sequence.tokens):
            return
        self._protected = self._beyond_pool(sequence)
        for tier, entry, stop_page in self._protected.found.pieces:
            if stop_page == entry.first_page + len(entry.digests):
                tier.renew(entry, entry.retention.joined(entry.retention._replace(kept_until=now)))

    def begin(self, sequence: Sequence, compute_seconds: Forecast) -> bool:
        """Called on admission. Returns true if the sequence must wait for a restore."""
        if not self._has_entries(sequence):
            return False
        cache, handle = self._cache, sequence.handle
        assert handle is not None
        start = handle.matched_tokens
        pieces, first_page, position = self._found_for(sequence, start)
        if not (pieces and self._is_faster(pieces, compute_seconds(start, position - start))):
            return False
        sequence.restoring = True
        if isinstance(cache, StatefulCache):
            cache.begin_restore(handle, sequence.tokens, position)
            sequence.update_page_table(handle.pages, 0)
            whole_pages = handle.pages[: position // cache.page_tokens]
            targets = whole_pages + cache.pages_at(handle, position)
        else:
            _set_restored(sequence, handle.tree_tokens)  # a page that matched in part is read whole
            targets = handle.pages[:]
        self._restores.append(_Restore(sequence, handle, pieces, targets, first_page, position))
        return True

    def take_failures(self) -> list[Sequence]:
        """The sequences that got only a part of their state."""
        failures, self._failures = self._failures, []
        return [each.sequence for each in failures if not each.is_abandoned]

    def work(self) -> None:
        """Start reads and copies, note those that are done, and let finished sequences run.

        Call it before a plan, when all the work of the earlier plans has been launched.
        """
        self._protected = None
        if not self._restores:
            return
        now = self._cache.pool.clock.seconds
        if not (self._lacks_slots or self._awaited()):
            self._progress_at = now
        self._note_copies(now)
        self._read_ahead()
        for restore in self._restores:
            while restore.reads and restore.reads[0].result.done():
                self._progress_at = now
                self._start_copy(restore, restore.reads.popleft())
        self._note_copies(now)  # a CPU's are done at once
        if now - self._progress_at > PATIENCE_SECONDS:
            for restore in self._restores:
                restore.stop()
        self._read_ahead()
        for restore in self._restores[:]:
            if not (restore.unread or restore.reads or restore.copies):
                self._finish(restore)

    def wait(self, seconds: float) -> None:
        """Until a read or a copy is done, or for this long."""
        if awaited := self._awaited():
            wait(awaited, seconds, FIRST_COMPLETED)
        elif self._lacks_slots:
            time.sleep(seconds)

    def _awaited(self) -> list[Future[Any]]:
        live = [each for each in self._restores if not each.is_abandoned]
        reads: list[Future[Any]] = [each.reads[0].result for each in live if each.reads]
        return reads + [each.copies[0].seconds for each in live if each.copies]

    def _has_entries(self, sequence: Sequence) -> bool:
        if not self._cache.shares_prefixes or sequence.has_failed_restore:
            return False
        return any(sequence.namespace.tenant_id in tier.by_tenant for tier in self._tiers)

    def _beyond_pool(self, sequence: Sequence) -> _Search:
        start = self._cache.reusable_tokens(sequence.cache_request, sequence.tokens)
        return _Search(sequence, start, search(self._cache, self._tiers, sequence, start))

    def _found_for(self, sequence: Sequence, start: int) -> Found:
        """What `protect` found, unless the evictions since then have changed it."""
        protected, self._protected = self._protected, None
        if (
            protected is not None
            and protected.sequence is sequence
            and protected.start == start
            and is_current(self._cache, sequence, protected.found)
        ):
            return protected.found
        return search(self._cache, self._tiers, sequence, start)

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
        for restore in self._restores:
            if restore.unread:
                queues[restore.sequence.namespace.tenant_id].append(restore)
        pages = sum(restore.started_pages for restore in self._restores)
        self._lacks_slots = False
        while queues and pages < self._read_ahead_pages:
            tenant_id = self._fair_queue.pick(queues)
            restore = queues[tenant_id][0]
            entry = restore.unread[0].entry
            if not entry.is_listed:
                restore.unread.clear()
            elif (read := self._start_read(restore.unread[0])) is not None:
                restore.unread.popleft()
                restore.reads.append(read)
                self._fair_queue.charge(tenant_id, len(entry.digests))
                pages += len(entry.digests)
            else:
                self._lacks_slots = True
                queues[tenant_id].clear()
            if queues[tenant_id] and not restore.unread:
                queues[tenant_id].popleft()
            if not queues[tenant_id]:
                del queues[tenant_id]

    def _start_read(self, piece: Piece) -> _Read | None:
        """None if host memory has no room for it now."""
        tier, entry, _ = piece
        if entry.data is not None:
            return _Read(piece, entry.data)
        if (target := self._storage.allocate(len(entry.digests))) is None:
            return None
        return _Read(piece, self._readers.submit(_load, tier.reader(entry), target))

    def _start_copy(self, restore: _Restore, read: _Read) -> None:
        """The restore reads no further if the entry is damaged, or has been removed."""
        tier, entry, stop_page = read.piece
        source: HostPages | _Loaded | None = read.result.result()
        read_seconds = 0.0
        if isinstance(source, _Loaded):
            read_seconds = self._unshared_seconds(source)
            source = source.pages
        if source is None:
            tier.remove([entry], "damaged")
        if source is None or not entry.is_listed:
            restore.stop_reading()
            return
        pages = restore.targets[restore.next_page : stop_page]
        seconds = self._storage.import_pages(pages, source, restore.next_page - entry.first_page)
        restore.copies.append(_Copy(read.piece, len(pages), read_seconds, seconds))
        restore.next_page = stop_page

    def _unshared_seconds(self, loaded: _Loaded) -> float:
        """Several threads read at once, and the time that they overlap counts once."""
        started_at = max(loaded.started_at, self._read_until)
        self._read_until = max(loaded.ended_at, self._read_until)
        return self._read_until - started_at

    def _note_copies(self, now: float) -> None:
        """Publish the pages that have arrived."""
        size = self._cache.page_tokens
        for restore in self._restores:
            if restore.is_abandoned:
                restore.stop()
            filled_pages = 0
            while restore.copies and restore.copies[0].seconds.done():
                (tier, entry, filled_pages), pages, read_seconds, seconds = restore.copies.popleft()
                self._progress_at = now
                tier.counted_pages["restored"] += pages
                self.restored_pages[entry.tenant_id] += pages
                self.loading[tier].add(len(entry.digests) * size, read_seconds + seconds.result())
            if filled_pages:
                self._publish(restore, filled_pages)

    def _publish(self, restore: _Restore, filled_pages: int) -> None:
        sequence, handle, size = restore.sequence, restore.handle, self._cache.page_tokens
        restore.is_whole = filled_pages == len(restore.targets)
        filled_tokens = min(filled_pages * size, restore.position)
        if handle.state is None:
            _set_restored(sequence, filled_tokens)
        settled_pages = handle.tree_tokens // size
        self._cache.publish(handle, sequence.tokens, filled_tokens)
        sequence.update_page_table(handle.pages, settled_pages)

    def _finish(self, restore: _Restore) -> None:
        self._restores.remove(restore)
        if restore.is_abandoned:
            return
        sequence, handle = restore.sequence, restore.handle
        if handle.state is not None:
            if not restore.is_whole:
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


def _load(read: Callable[[HostPages], bool], target: HostPages) -> _Loaded:
    started_at = time.perf_counter()
    is_intact = read(target)
    return _Loaded(target if is_intact else None, started_at, time.perf_counter())
