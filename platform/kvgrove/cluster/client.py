"""The gateway's handle on one worker. Everything here runs on the event loop."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, TypeVar, cast

import msgspec

from kvgrove.cluster.framing import FrameSplitter, frame
from kvgrove.cluster.process import WorkerProcess
from kvgrove.errors import StartError
from kvgrove.protocol import (
    Answer,
    AnyQuery,
    CacheAnswer,
    CacheQuery,
    Caching,
    Cancel,
    Command,
    Configure,
    EngineSettings,
    Event,
    Failed,
    Finish,
    ModelInfo,
    Output,
    Purge,
    Purged,
    Ready,
    Sampling,
    SessionQuery,
    Sessions,
    SessionsQuery,
    Stats,
    StatsQuery,
    Submit,
    Unpin,
)
from kvgrove_radix.node import Namespace
from kvgrove_radix.report import SessionReport
from kvgrove_radix.rules import Rules

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Answer)

_STOPPED = "The model worker has stopped."
_READ_BYTES = 1 << 20


class WorkerUnavailable(Exception):
    """The worker has died or was closed. The message is fit for a tenant to read."""


@dataclass(slots=True)
class _OpenSequence:
    sink: Callable[[Output], None]
    output_tokens: int = 0


class _Channel:
    """Batches in both directions. Sending never blocks, so the gateway is always free to read."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._splitter = FrameSplitter()
        self._decoder = msgspec.msgpack.Decoder(list[Event])
        self._outbox: list[msgspec.Raw] = []

    def send(self, command: Command) -> None:
        """Commands sent in one turn of the loop travel together, and so reach the same step."""
        # Encoded now, a value that msgpack cannot hold fails its own caller and not the batch.
        self._outbox.append(msgspec.Raw(msgspec.msgpack.encode(command)))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        self.write(batch)

    def write(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> list[Event]:
        """The next events, or none once the worker is gone."""
        events: list[Event] = []
        while not events:
            try:
                data = await self._reader.read(_READ_BYTES)
            except ConnectionError:
                break
            if not data:
                break
            for body in self._splitter.feed(data):
                events += self._decoder.decode(body)
        return events

    def close(self) -> None:
        self._writer.transport.abort()


class WorkerClient:
    def __init__(self, process: WorkerProcess, channel: _Channel, info: ModelInfo) -> None:
        self.info = info
        self.alive = True
        self._process = process
        self._channel = channel
        self._failure = ""
        self._ids = itertools.count(1)
        self._sequences: dict[int, _OpenSequence] = {}
        self._queries: dict[int, asyncio.Future[Answer]] = {}
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(
        cls, process: WorkerProcess, settings: EngineSettings, checkpoint: Callable[[], str]
    ) -> Self:
        """Have `process` load a model, and refuse it unless that is the one expected.

        `checkpoint` returns the expected hash, and may block. On StartError or cancellation the
        process is ended.
        """
        channel = _Channel(*await asyncio.open_connection(sock=process.socket))
        try:
            channel.write(settings)
            match await channel.receive():
                case [Ready(info)]:
                    expected = await asyncio.to_thread(checkpoint)
                    if info.checkpoint != expected:
                        raise StartError(
                            f"The worker loaded the checkpoint {info.checkpoint} from "
                            f"{settings.model_folder}, but the gateway expects {expected}: their "
                            "weights, config or tokenizer differ. If the files were being "
                            "replaced, start again."
                        )
                    return cls(process, channel, info)
                case [*_, Failed(message)]:
                    raise StartError(message)
            cause = await asyncio.to_thread(process.cause_of_death)
            raise StartError(f"While loading the model, the worker {cause}.")
        except BaseException:
            channel.close()
            process.kill()
            raise

    def submit(
        self,
        *,
        tenant_id: str,
        caching: Caching,
        prompt: list[int],
        sampling: Sampling,
        continues_prompt: bool,
        sink: Callable[[Output], None],
        choice: int = 0,
    ) -> int:
        """Start a sequence and return its id.

        `sink` is never called before this returns. It gets exactly one Output with `finish`,
        whether the sequence ends, is cancelled or loses its worker.
        """
        sequence_id = self._next_id()
        self._channel.send(
            Submit(sequence_id, tenant_id, prompt, sampling, caching, continues_prompt, choice)
        )
        self._sequences[sequence_id] = _OpenSequence(sink)
        return sequence_id

    def cancel(self, sequence_id: int) -> None:
        """Does nothing when the sequence has ended."""
        if sequence_id in self._sequences:
            self._channel.send(Cancel(sequence_id))

    async def stats(self, tenant_id: str | None = None) -> Stats:
        return await self._ask(StatsQuery(self._next_id(), tenant_id), Stats)

    async def look_up(self, namespace: Namespace, prompt: list[int]) -> CacheAnswer:
        return await self._ask(CacheQuery(self._next_id(), namespace, prompt), CacheAnswer)

    def configure(self, rules: Rules) -> None:
        """The rules hold for all that is sent afterwards."""
        self._channel.send(Configure(self._next_id(), rules))

    async def unpin(self, tenant_id: str, names: list[str]) -> None:
        await self._ask(Unpin(self._next_id(), tenant_id, names), Answer)

    async def purge(self, tenant_id: str | None) -> int:
        """Remove all that is not pinned, of one tenant or of all. Returns the tokens."""
        return (await self._ask(Purge(self._next_id(), tenant_id), Purged)).tokens

    def forget(self, tenant_id: str) -> None:
        """Remove all that a deleted tenant has."""
        if self.alive:
            self._channel.send(Purge(self._next_id(), tenant_id, forget=True))

    async def sessions(self, tenant_id: str, after_id: str, limit: int) -> list[SessionReport]:
        query = SessionsQuery(self._next_id(), tenant_id, after_id, limit)
        return (await self._ask(query, Sessions)).sessions

    async def session(
        self,
        tenant_id: str,
        session_id: str,
        action: Literal["get", "extend", "close"],
        seconds: float | None = None,
    ) -> SessionReport | None:
        query = SessionQuery(self._next_id(), tenant_id, session_id, action, seconds)
        return next(iter((await self._ask(query, Sessions)).sessions), None)

    async def died(self) -> str:
        """Wait for the worker's end, and say for the operator what happened to it."""
        await asyncio.shield(self._listener)
        cause = await asyncio.to_thread(self._process.cause_of_death)
        return self._failure or f"The worker {cause}."

    async def close(self) -> None:
        """End the worker. Sequences that are still open finish with an error."""
        self._channel.close()
        self._process.kill()
        await self._listener

    async def _ask(self, query: AnyQuery, kind: type[Kind]) -> Kind:
        self._channel.send(query)
        answer = self._queries[query.query_id] = asyncio.Future[Answer]()
        try:
            return cast(Kind, await answer)
        finally:
            del self._queries[query.query_id]

    def _next_id(self) -> int:
        if not self.alive:
            raise WorkerUnavailable(_STOPPED)
        return next(self._ids)

    async def _listen(self) -> None:
        try:
            while events := await self._channel.receive():
                for event in events:
                    if isinstance(event, Output):
                        self._deliver(event)
                    elif isinstance(event, Answer):
                        answer = self._queries.get(event.query_id)
                        if answer is not None and not answer.done():
                            answer.set_result(event)
                    elif isinstance(event, Failed):
                        self._failure = event.message
        finally:
            self.alive = False
            self._channel.close()
            self._fail_open_work()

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

    def _fail_open_work(self) -> None:
        for sequence_id, sequence in list(self._sequences.items()):
            # The worker's account died with it; only the tokens that arrived are known.
            finish = Finish(
                reason="error",
                cached_tokens=0,
                computed_tokens=0,
                output_tokens=sequence.output_tokens,
                queue_ms=0.0,
                prefill_ms=0.0,
                output_ms=0.0,
                error=_STOPPED,
            )
            self._deliver(Output(sequence_id, finish=finish))
        for answer in self._queries.values():
            if not answer.done():
                answer.set_exception(WorkerUnavailable(_STOPPED))
