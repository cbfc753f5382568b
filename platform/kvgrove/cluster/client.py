"""The gateway's handle on one worker process. Everything here runs on the event loop."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import msgspec

from kvgrove.cluster.link import Link
from kvgrove.errors import StartError
from kvgrove.protocol import (
    Answer,
    AnyQuery,
    Cancel,
    Command,
    EngineSettings,
    Event,
    Failed,
    Finish,
    FinishReason,
    KVOffered,
    KVWanted,
    ModelInfo,
    Output,
    Pages,
    PagesQuery,
    PurgedQuery,
    Ready,
    ReceiveKV,
    ReleaseKV,
    Report,
    Submit,
    SyncPurges,
    TransferEvent,
    Vacate,
)

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Answer)
Sink = Callable[[Output], None]
TransferSink = Callable[[TransferEvent], None]
# Makes a query, given its id.
MakeQuery = Callable[[int], AnyQuery | PagesQuery | Vacate | SyncPurges | PurgedQuery | ReceiveKV]

STOPPED = "The model worker has stopped."
# Silence is counted in pings and not by the clock, so a gateway that was paused blames no worker.
_UNANSWERED_PINGS = 5
# Loading a library holds the interpreter's lock, for long if the disk is slow.
_LOADING_PATIENCE = 4


class WorkerUnavailable(Exception):
    """The worker has died or was closed. The message is fit for a tenant to read."""


@dataclass(slots=True)
class _OpenSequence:
    sink: Sink
    on_transfer: TransferSink | None
    output_tokens: int = 0


def unaccounted(reason: FinishReason, output_tokens: int = 0, error: str = "") -> Finish:
    """For a sequence that no worker will account for. Only the tokens that arrived are known."""
    return Finish(
        reason=reason,
        cached_tokens=0,
        computed_tokens=0,
        output_tokens=output_tokens,
        queue_ms=0.0,
        prefill_ms=0.0,
        output_ms=0.0,
        error=error,
    )


class WorkerClient:
    """Sends commands over a Link, delivers the events, and pings the worker."""

    # `start` sets these.
    info: ModelInfo
    _pinger: asyncio.Task[None]
    _listener: asyncio.Task[None]

    def __init__(self, link: Link, settings: EngineSettings, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called when the last open sequence has ended, and when the worker has."""
        self.alive = True
        self._on_report: Callable[[Report], None] = lambda report: None
        self._on_idle = on_idle
        self.link = link
        self._failure = ""
        self._query_ids = itertools.count(1)
        self._outbox: list[msgspec.Raw] = []
        self._sequences: dict[int, _OpenSequence] = {}
        self._queries: dict[int, asyncio.Future[Answer]] = {}
        self._asked_at: dict[int, float] = {}  # by query id, oldest first
        self._patience_seconds = settings.hang_seconds / _UNANSWERED_PINGS
        self._ready = asyncio.Future[ModelInfo | None]()
        self._unanswered_pings = 0

    @classmethod
    async def start(
        cls,
        link: Link,
        settings: EngineSettings,
        checkpoint: Callable[[], str],
        on_idle: Callable[[], None] = lambda: None,
    ) -> Self:
        """Wait until the worker has loaded a model, and refuse it unless that is the one expected.

        `checkpoint` returns the expected hash, and may block. On StartError the link is closed.
        """
        client = cls(link, settings, on_idle)
        link.send(msgspec.msgpack.encode(settings))
        client._pinger = asyncio.create_task(client._ping(settings.hang_seconds))
        client._listener = asyncio.create_task(client._listen())
        try:
            if (info := await asyncio.shield(client._ready)) is None:
                cause = await link.cause_of_death()
                raise StartError(client._failure or f"While loading the model, the worker {cause}.")
            if info.checkpoint != (expected := await asyncio.to_thread(checkpoint)):
                raise StartError(
                    f"The worker loaded the checkpoint {info.checkpoint} for "
                    f"{settings.model_folder}, but the gateway expects {expected}: their "
                    "weights, config or tokenizer differ. If the files were being "
                    "replaced, start again."
                )
        except StartError:
            link.close()  # other gateways may be right about the worker
            await client.died()
            raise
        except BaseException:
            await client.close()
            raise
        client.info = info
        return client

    @property
    def open_sequences(self) -> int:
        return len(self._sequences)

    @property
    def is_suspect(self) -> bool:
        """It has begun to miss pings, and may be hung."""
        return self._unanswered_pings > 1

    @property
    def due_seconds(self) -> float:
        """Until it is overdue: until a question has waited for as long as a ping may."""
        now = time.monotonic()
        return max(next(iter(self._asked_at.values()), now) + self._patience_seconds - now, 0)

    def submit(self, submit: Submit, sink: Sink, on_transfer: TransferSink | None = None) -> None:
        """Start a sequence. `sink` is never called before this returns.

        It gets exactly one Output with `finish`, whether the sequence ends, is cancelled or loses
        its worker. Only in the last case is `alive` false by then. Until that Output,
        `on_transfer` gets the sequence's transfer events.
        """
        self._send(submit)
        self._sequences[submit.sequence_id] = _OpenSequence(sink, on_transfer)

    def cancel(self, sequence_id: int) -> None:
        """Does nothing when the sequence has ended."""
        if self.alive and sequence_id in self._sequences:
            self._send(Cancel(sequence_id))

    def release(self, sequence_id: int, pieces: int) -> None:
        """Free the oldest pieces that a sequence has offered."""
        if self.alive:
            self._send(ReleaseKV(sequence_id, pieces))

    def tell(self, make: MakeQuery) -> None:
        """Send a query and ignore its answer. It holds for all that is sent afterwards."""
        if self.alive:
            self._send(make(next(self._query_ids)))

    def ask(self, make: MakeQuery, kind: type[Kind]) -> asyncio.Future[Kind]:
        """Send a query at once. Awaiting its answer may raise `WorkerUnavailable`."""
        query = make(next(self._query_ids))
        answer = asyncio.Future[Answer]()
        if self.alive:
            self._send(query)
            self._queries[query.query_id] = answer
            self._asked_at[query.query_id] = time.monotonic()
        else:
            answer.set_exception(WorkerUnavailable(STOPPED))
        return cast(asyncio.Future[Kind], answer)

    async def follow_pages(
        self, on_pages: Callable[[list[int]], None], on_report: Callable[[Report], None]
    ) -> None:
        """Give `on_pages` the hashes of all cached pages, and `on_report` each later change."""
        early: list[Report] = []
        self._on_report = early.append
        on_pages((await self.ask(PagesQuery, Pages)).hashes)
        self._on_report = on_report
        for report in early:
            on_report(report)

    async def died(self) -> str:
        """Wait for the worker's end, and say for the operator what happened to it."""
        await asyncio.shield(self._listener)
        cause = await self.link.cause_of_death()
        return self._failure or f"The worker {cause}."

    async def kill(self) -> None:
        """End the worker. Sequences that are still open finish with an error."""
        self.link.kill()
        await self.died()

    async def close(self) -> None:
        """As `kill`, but a worker that serves other gateways goes on."""
        self.link.close()
        await asyncio.shield(self._listener)

    def _send(self, command: Command) -> None:
        """Commands sent in one loop iteration travel together, and so reach the same step."""
        if not self.alive:
            raise WorkerUnavailable(STOPPED)
        # Encoded now, a value that msgpack cannot hold fails its own caller and not the batch.
        self._outbox.append(msgspec.Raw(msgspec.msgpack.encode(command)))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        self.link.send(msgspec.msgpack.encode(batch))

    async def _ping(self, hang_seconds: float) -> None:
        while True:
            await asyncio.sleep(hang_seconds / _UNANSWERED_PINGS)
            patience = 1 if self._ready.done() else _LOADING_PATIENCE
            if self._unanswered_pings >= _UNANSWERED_PINGS * patience:
                break
            self._unanswered_pings += 1
            self.link.send(msgspec.msgpack.encode([]))
        self._failure = (
            f"The worker gave no sign of life for {hang_seconds * patience:g} s (see "
            "--hang-seconds), and was killed."
        )
        self.link.kill()

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Event])
        try:
            while bodies := await self.link.receive():
                self._unanswered_pings = 0
                for body in bodies:
                    for event in decoder.decode(body):
                        self._handle(event)
        except Exception:
            logger.exception("Could not follow the worker")
            self.link.kill()
        finally:
            self.alive = False
            self._pinger.cancel()
            self._fail_open_work()

    def _handle(self, event: Event) -> None:
        if isinstance(event, Output):
            self._deliver(event)
        elif isinstance(event, Report):
            self._on_report(event)
        elif isinstance(event, Answer):
            self._asked_at.pop(event.query_id, None)
            answer = self._queries.pop(event.query_id, None)
            if answer is not None and not answer.done():
                answer.set_result(event)
        elif isinstance(event, KVWanted | KVOffered):
            sequence = self._sequences.get(event.sequence_id)
            if sequence is not None and sequence.on_transfer is not None:
                sequence.on_transfer(event)
        elif isinstance(event, Ready):
            self._ready.set_result(event.info)
        elif isinstance(event, Failed):
            self._failure = event.message

    def _deliver(self, output: Output) -> None:
        sequence = self._sequences[output.sequence_id]
        sequence.output_tokens += len(output.token_ids)
        if output.finish is not None:
            del self._sequences[output.sequence_id]
        try:
            sequence.sink(output)
        except Exception:
            # One request's fault must not cost the others their outputs.
            logger.exception("Could not deliver the output of sequence %d", output.sequence_id)
            self.cancel(output.sequence_id)
        if not self._sequences:
            self._on_idle()

    def _fail_open_work(self) -> None:
        if not self._ready.done():
            self._ready.set_result(None)
        for sequence_id, sequence in list(self._sequences.items()):
            finish = unaccounted("error", sequence.output_tokens, STOPPED)
            self._deliver(Output(sequence_id, finish=finish))
        for answer in self._queries.values():
            if not answer.done():
                answer.set_exception(WorkerUnavailable(STOPPED))
        self._queries.clear()
        self._on_idle()
