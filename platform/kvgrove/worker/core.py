"""The worker's main loop: take the gateway's commands, step the engine, and send back events.

The first frame holds EngineSettings and is answered with Ready or Failed. After that, frames of
commands come in and frames of events go out.
"""

import queue
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import msgspec

from kvgrove.engine.engine import Engine
from kvgrove.protocol import (
    Answer,
    Cancel,
    Command,
    EngineSettings,
    Event,
    Pages,
    PagesQuery,
    Purged,
    PurgedQuery,
    Ready,
    ReceiveKV,
    ReleaseKV,
    Report,
    Submit,
    SyncPurges,
    Vacate,
)
from kvgrove.system.child_process import ParentLink
from kvgrove.worker.loading import freeze_heap, load_engine
from kvgrove.worker.purge_follower import PurgeFollower
from kvgrove.worker.ranks import check_ranks, replica_device
from kvgrove.worker.tensor_parallel import Followers, outliving_a_lost_rank
from kvgrove.worker.transfers import NoTransfers, open_transfers
from kvgrove.worker.watchdog import Watchdog
from kvgrove_radix.tree.journal import HashJournal, journal_of

# How late an idle worker may be in erasing what has expired.
_IDLE_SECONDS = 5
# How often a worker that only waits for KV to move looks at the copies.
_TRANSFER_SECONDS = 0.002


class WorkerCore:
    """The worker's side of the protocol, without I/O.

    Call `handle` and `step` alternately, and send the events that each returns.
    """

    def __init__(self, engine: Engine, transfers: NoTransfers | None = None) -> None:
        self.engine = engine
        self.transfers = transfers or NoTransfers()
        self._waits_for_transfers = False  # the last step had nothing else to do
        self._purges = PurgeFollower(engine)
        self._journal: HashJournal | None = None  # kept only once a router has asked
        self._prompt_tokens: dict[int, int] = {}  # by open sequence
        self._reported_load = (0, 0)  # sequences and resident sessions

    @property
    def longest_prompt_tokens(self) -> int:
        return max(self._prompt_tokens.values(), default=0)

    @property
    def rest_seconds(self) -> float:
        """How long a step would have nothing to do, unless a command comes."""
        return _TRANSFER_SECONDS if self._waits_for_transfers else self.engine.rest_seconds

    def handle(self, commands: Iterable[Command]) -> list[Event]:
        answers: list[Event] = []
        for command in commands:
            match command:
                case Submit():
                    self._prompt_tokens[command.sequence_id] = len(command.prompt)
                    self._purges.submit(command)
                    self.transfers.submitted(command)
                case Cancel(sequence_id):
                    self.engine.cancel(sequence_id)
                case ReceiveKV() | ReleaseKV():
                    answers += self.transfers.handle(command)
                case PagesQuery(query_id):
                    answers += self._report()
                    answers.append(Pages(query_id, self._page_hashes()))
                case SyncPurges(query_id):
                    self._purges.sync(command)
                    answers.append(Answer(query_id))
                case PurgedQuery(query_id, tenant_id, session_id):
                    tokens = self._purges.take_result(tenant_id, session_id)
                    answers.append(Purged(query_id, tokens))
                case Vacate(query_id):
                    answers.append(Answer(query_id))
                case _:
                    answers.append(self.engine.answer(command))
        if any(isinstance(each, Report | Pages) for each in answers):
            return answers + self._report()  # reports keep their order
        return self._report() + answers

    def step(self) -> list[Event]:
        engine, transfers = self.engine, self.transfers
        if not engine.has_work:
            engine.expire()
            return self._report()
        steps, was_in_flight = engine.steps, bool(engine.scheduler.in_flight)
        before = transfers.work()
        outputs = engine.step()
        after = transfers.work()
        has_worked = was_in_flight or engine.steps > steps or bool(outputs or after)
        self._waits_for_transfers = transfers.is_open and not has_worked
        for output in outputs:
            if output.finish is not None:
                del self._prompt_tokens[output.sequence_id]
        return [*before, *outputs, *after, *self._report()]

    def _page_hashes(self) -> list[int]:
        """The hashes of all cached pages. From the first call on, changes are reported."""
        if self._journal is None:
            self._journal = journal_of(self.engine.cache.pool)
            self.engine.tiers.report_to(self._journal.note)
            self._journal.changes()
        return list(self._journal.copies)

    def _report(self) -> list[Event]:
        if self._journal is None:
            return []
        stored, removed = self._journal.changes()
        sequences = len(self._prompt_tokens)
        sessions = self.engine.scheduler.sessions.resident_sessions
        if not (stored or removed) and (sequences, sessions) == self._reported_load:
            return []
        self._reported_load = sequences, sessions
        return [Report(sequences, stored, removed, sessions)]


@outliving_a_lost_rank()
def run_worker(link: ParentLink, load: Callable[..., Engine] = load_engine) -> NoReturn:
    """Load the model and serve the gateway. `load` takes the arguments of `load_engine`."""
    settings = replica_device(msgspec.msgpack.decode(link.inbox.get(), type=EngineSettings))
    if settings.tensor_parallel_size == 1:
        engine = load(settings)
    else:
        check_ranks(settings)
        followers = Followers(link.fail)
        engine = load(settings, followers.start(settings), followers.broadcast, followers.ranks)
        followers.wait_until_loaded()
    freeze_heap()
    link.send([Ready(engine.info)])
    transfers = open_transfers(settings, engine, lambda event: link.send([event]))
    _serve(WorkerCore(engine, transfers), settings, link)


def _serve(core: WorkerCore, settings: EngineSettings, link: ParentLink) -> NoReturn:
    engine = core.engine
    decoder = msgspec.msgpack.Decoder(list[Command])
    watchdog = Watchdog(settings.hang_seconds, link.fail)
    watchdog.start()
    while True:
        commands: list[Command] = []
        if core.rest_seconds:
            while link.inbox.empty() and engine.rest_seconds and engine.prepare():
                pass
            rest_seconds = min(core.rest_seconds, _IDLE_SECONDS)
            with suppress(queue.Empty):
                commands = decoder.decode(link.inbox.get(timeout=rest_seconds))
        while not link.inbox.empty():
            commands += decoder.decode(link.inbox.get())
        with watchdog.watching():
            answers = core.handle(commands)
        if answers:
            link.send(answers)
        if engine.scheduler.in_flight and engine.rest_seconds:
            continue  # what else arrives until the next plan is due gets into that step too
        unchunked_tokens = 0 if settings.enable_chunked_prefill else core.longest_prompt_tokens
        with watchdog.watching(max(unchunked_tokens / engine.info.max_num_batched_tokens, 1)):
            events = core.step()
        if events:
            link.send(events)
