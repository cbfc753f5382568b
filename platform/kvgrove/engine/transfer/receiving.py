"""A decode replica's side: it reads each piece in another thread, and copies it into the pool."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kvgrove.engine.scheduling.remote_prefill import RemotePrefill, RemotePrefills
from kvgrove.engine.tiers.storage import HostPages, PageStorage
from kvgrove.protocol import KVPiece, KVWanted, MemoryFile, MissingKV, Received, ReceiveKV
from kvgrove.system.memory_files import read_file

_READERS = 4


@dataclass(slots=True, eq=False)
class _Arrival:
    query_id: int
    piece: KVPiece
    reading: Future[HostPages | None] | None = None  # gives None if the file is gone
    copying: Future[float] | None = None


@dataclass(slots=True, eq=False)
class _Incoming:
    prefill: RemotePrefill
    arrivals: deque[_Arrival] = field(default_factory=deque)  # that have had no answer, in order


class KVReceiver:
    """Every `ReceiveKV` gets one answer, from `receive` or later from `work`."""

    def __init__(self, prefills: RemotePrefills, storage: PageStorage) -> None:
        self._prefills = prefills
        self._storage = storage
        self._readers = ThreadPoolExecutor(_READERS, "kv-reader")
        self.incoming: dict[int, _Incoming] = {}  # by sequence id, oldest first

    def take_wanted(self) -> list[KVWanted]:
        """What the sequences that the last plan held back are waiting for."""
        wanted = []
        for prefill in self._prefills.take_begun():
            self.incoming[prefill.sequence.id] = _Incoming(prefill)
            missing = MissingKV(
                cached_tokens=prefill.start,
                first_page=prefill.first_page,
                snapshots=prefill.snapshots,
                page_format=self._storage.page_format,
            )
            wanted.append(KVWanted(prefill.sequence.id, missing))
        return wanted

    def receive(self, query: ReceiveKV) -> list[Received]:
        if (incoming := self.incoming.get(query.sequence_id)) is None:
            return [Received(query.query_id, 0, 0, wants_more=False)]
        if query.piece is None:
            self._prefills.give_up(incoming.prefill)
            return [_answer(query.query_id, incoming.prefill)]
        incoming.arrivals.append(_Arrival(query.query_id, query.piece))
        return []

    def work(self) -> list[Received]:
        """Between two steps: take each piece as far as it can go without waiting."""
        answers = []
        for sequence_id, incoming in list(self.incoming.items()):
            prefill, arrivals = incoming.prefill, incoming.arrivals
            if prefill.is_waiting:
                self._read(incoming)
                self._copy(incoming)
            while prefill.is_waiting and arrivals and _is_copied(arrivals[0]):
                arrival = arrivals.popleft()
                self._prefills.filled(prefill, arrival.piece.run, arrival.piece.cached_tokens)
                answers.append(_answer(arrival.query_id, prefill))
            if not prefill.is_waiting:
                answers += [_answer(arrival.query_id, prefill) for arrival in arrivals]
                del self.incoming[sequence_id]
        return answers

    def _read(self, incoming: _Incoming) -> None:
        for arrival in incoming.arrivals:
            if arrival.reading is None:
                run = arrival.piece.run
                if (host := self._storage.allocate(run.stop_page - run.first_page)) is None:
                    return
                arrival.reading = self._readers.submit(_read, arrival.piece.file, host)

    def _copy(self, incoming: _Incoming) -> None:
        """One position at a time, or the pages before a snapshot would publish it unfilled."""
        for arrival in incoming.arrivals:
            run = arrival.piece.run
            if run.position != incoming.arrivals[0].piece.run.position:
                return
            if arrival.reading is None or not arrival.reading.done():
                return
            if (host := arrival.reading.result()) is None:
                self._prefills.give_up(incoming.prefill)
                return
            if arrival.copying is not None:
                continue
            if pages := self._prefills.targets(incoming.prefill, run):
                arrival.copying = self._storage.import_pages(pages, host, 0)
            else:
                arrival.copying = Future()
                arrival.copying.set_result(0.0)


def _read(file: MemoryFile, host: HostPages) -> HostPages | None:
    return host if read_file(file, host.buffers()) else None


def _is_copied(arrival: _Arrival) -> bool:
    return arrival.copying is not None and arrival.copying.done()


def _answer(query_id: int, prefill: RemotePrefill) -> Received:
    return Received(
        query_id,
        prefill.moved_tokens,
        prefill.computed_tokens,
        prefill.is_waiting,
        prefill.has_failed,
    )
