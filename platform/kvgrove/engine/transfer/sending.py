"""A prefill replica's side: it copies each prompt's KV out of the pool as that is computed.

The engine's thread only starts the copies. Other threads put them into files and announce those, so
a piece leaves while the next step runs.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.budgets import entry_pages
from kvgrove.engine.tiers.storage import HostPages, PageStorage
from kvgrove.protocol import KVOffered, KVPiece, MemoryFile, MissingKV, PageRun
from kvgrove.system.memory_files import close_file, write_file
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache, state_of

logger = logging.getLogger(__name__)

_WRITERS = 4
_MOST_FILES = 256  # each takes a descriptor


class _Sent(NamedTuple):
    pages: int
    file: Future[MemoryFile | None]  # None if it could not be written


@dataclass(slots=True, eq=False)
class _Outgoing:
    sequence: Sequence
    positions: deque[int]  # as in `PageRun`, of all that is yet to be sent
    next_page: int  # of the first of those
    was_cached: bool  # the whole prompt, when it came
    unreleased: deque[_Sent] = field(default_factory=deque)

    @property
    def cached_tokens(self) -> int:
        """An engine always computes a prompt's last token. That is overhead if it was cached."""
        tokens = self.sequence.cached_tokens or 0
        return tokens + (self.was_cached and tokens == self.sequence.prompt_tokens - 1)


class KVSender:
    """Pieces that have not been released take at most `limit_bytes`, and one piece more."""

    def __init__(
        self,
        cache: PrefixCache,
        storage: PageStorage,
        limit_bytes: int,
        announce: Callable[[KVOffered], None],
    ) -> None:
        """`announce` is called in another thread."""
        self._cache = cache
        self._storage = storage
        self._limit_bytes = limit_bytes
        self._announce = announce
        self._piece_pages = entry_pages(storage.page_bytes)
        self._writers = ThreadPoolExecutor(_WRITERS, "kv-writer")
        self._announcer = ThreadPoolExecutor(1, "kv-announcer")  # one, to keep the pieces in order
        self.outgoing: dict[int, _Outgoing] = {}  # by sequence id, oldest first
        self.unreleased_bytes = 0
        self._unreleased_files = 0

    def add(self, sequence: Sequence, missing: MissingKV) -> None:
        """Take on a sequence that has just been submitted."""
        sequence.sends_kv = True
        # The decode replica counts the request.
        sequence.counts_hits = False
        if (session := sequence.cache_request.session) is not None:
            session.requests -= 1
        if missing.page_format != self._storage.page_format:
            problem = "Cannot send KV in the format %s to a replica whose format is %s."
            logger.warning(problem, self._storage.page_format, missing.page_format)
            self._announcer.submit(self._announce, KVOffered(sequence.id, None))
            return
        positions = deque([0])
        if isinstance(self._cache, StatefulCache):
            positions += [*missing.snapshots, sequence.prompt_tokens]
        extended = sequence.tokens + sequence.tokens[-1:]  # a match leaves out the last token
        found_tokens = self._cache.reusable_tokens(sequence.cache_request, extended)
        was_cached = found_tokens == sequence.prompt_tokens
        self.outgoing[sequence.id] = _Outgoing(sequence, positions, missing.first_page, was_cached)

    def release(self, sequence_id: int, pieces: int) -> None:
        if (outgoing := self.outgoing.get(sequence_id)) is None:
            return
        for _ in range(pieces):
            sent = outgoing.unreleased.popleft()
            sent.file.add_done_callback(self._close)
            self.unreleased_bytes -= sent.pages * self._storage.page_bytes
            self._unreleased_files -= 1

    def work(self) -> None:
        """Forget the sequences that have ended, and start to copy what the others have ready."""
        for sequence_id, outgoing in list(self.outgoing.items()):
            if outgoing.sequence.ended:
                self.release(sequence_id, len(outgoing.unreleased))
                del self.outgoing[sequence_id]
        for outgoing in self.outgoing.values():
            while self._has_room and self._advance(outgoing):
                pass

    @property
    def _has_room(self) -> bool:
        return self.unreleased_bytes < self._limit_bytes and self._unreleased_files < _MOST_FILES

    def _advance(self, outgoing: _Outgoing) -> bool:
        """Send one piece, or go on to the next position. Returns false if it must wait."""
        sequence, handle = outgoing.sequence, outgoing.sequence.handle
        if handle is None or sequence.restoring or not outgoing.positions:
            return False
        position, first = outgoing.positions[0], outgoing.next_page
        pages = self._pages_at(sequence, handle, position)
        is_computed = sequence.computed_tokens == sequence.prompt_tokens
        if position and first and not pages:  # the snapshot was evicted halfway
            outgoing.positions.clear()
            self._announcer.submit(self._announce, KVOffered(sequence.id, None))
            return False
        if first >= len(pages):
            if is_computed:
                outgoing.positions.popleft()
                outgoing.next_page = 0
            return is_computed
        run = PageRun(position, first, min(first + self._piece_pages, len(pages)))
        if (export := self._storage.export_pages(pages[first : run.stop_page])) is None:
            return False
        outgoing.next_page = run.stop_page
        if is_computed and run.stop_page == len(pages):
            outgoing.positions.popleft()
            outgoing.next_page = 0
        self._send(outgoing, run, export)
        return True

    def _pages_at(self, sequence: Sequence, handle: Handle, position: int) -> list[int]:
        """The KV pages that are final so far, or a state's pages. Empty if it has no such state."""
        cache = self._cache
        if not position:
            if handle.state is None and sequence.computed_tokens == sequence.prompt_tokens:
                return handle.pages
            return handle.pages[: sequence.computed_tokens // cache.page_tokens]
        assert isinstance(cache, StatefulCache)
        if position == sequence.computed_tokens == sequence.prompt_tokens:
            return cache.pages_at(handle, position)
        kept = (each for each in state_of(handle).named if not each.detached)
        return next((each.pages for each in kept if each.position == position), [])

    def _send(self, outgoing: _Outgoing, run: PageRun, export: Future[HostPages]) -> None:
        sequence, pages = outgoing.sequence, run.stop_page - run.first_page
        file = self._writers.submit(_write, export)
        outgoing.unreleased.append(_Sent(pages, file))
        self.unreleased_bytes += pages * self._storage.page_bytes
        self._unreleased_files += 1
        piece = partial(
            KVPiece,
            run=run,
            cached_tokens=outgoing.cached_tokens,
            forward_tokens=sequence.forward_tokens,
        )
        self._announcer.submit(self._offer, sequence.id, piece, file)

    def _offer(
        self, sequence_id: int, piece: partial[KVPiece], file: Future[MemoryFile | None]
    ) -> None:
        written = file.result()
        self._announce(KVOffered(sequence_id, None if written is None else piece(file=written)))

    def _close(self, file: Future[MemoryFile | None]) -> None:
        """Freeing a file's memory takes milliseconds."""
        if (written := file.result()) is not None:
            self._writers.submit(close_file, written)


def _write(export: Future[HostPages]) -> MemoryFile | None:
    host = export.result()
    try:
        return write_file(host.buffers())
    except OSError as error:
        logger.warning("Cannot hold KV for a decode replica: %s.", error.strerror)
        return None
