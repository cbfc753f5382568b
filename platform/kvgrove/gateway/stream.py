"""One admitted request's outputs, as the stream of deltas that every dialect reads."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.deltas import ChoiceReader, Delta, ReplyMessage
from kvgrove.gateway.insight.records import RequestRecord, Usage
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal, TooLong
from kvgrove.gateway.usage import UsageCounter
from kvgrove.protocol import Finish, Output, Urgency

_READER_GONE = (Cause.DISCONNECTED, Cause.STALLED)


class OutputStream:
    """A request's sequences on the workers, one for each choice.

    It lives on the event loop and has one reader. However it ends early, it ends by `abort`.
    """

    def __init__(
        self,
        fleet: Fleet,
        prepared: PreparedRequest,
        counter: UsageCounter,
        record: RequestRecord,
        *,
        caches_prompts: bool,
        on_token_gap: Callable[[float], None],
        on_started: Callable[[], None],
        on_finished: Callable[["OutputStream"], None],
    ) -> None:
        """`on_started`: every choice has a token. `on_finished`: the workers have ended all."""
        self.counter = counter
        self.record = record
        self.failure: Refusal | None = None
        self.is_queued = True
        self.prepared = prepared
        self.reply: ReplyMessage | None = None  # of a chat that has one choice
        self._fleet = fleet
        self._caches_prompts = caches_prompts
        self._on_token_gap = on_token_gap
        self._on_started = on_started
        self._on_finished = on_finished
        self._stored = True
        self._is_read_whole = False
        self._sequence_ids: list[int] = []  # by choice index
        self._readers: dict[int, ChoiceReader] = {}
        self._sampled_at: dict[int, float] = {}
        self._begun: set[int] = set()  # the choices that have had a delta
        self._open_choices: set[int] = set()  # those that may get more
        self._pending: list[Delta] = []
        # Outputs that wait while the gateway leases more of a budget from the database.
        self._held: deque[tuple[int, Output]] = deque()
        self._leasing: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    def start(self, urgency: Urgency) -> None:
        self.counter.journal()
        for prompt in self.prepared.prompts:
            for choice, sampling in enumerate(prompt.choices):
                index = len(self._sequence_ids)
                self._open(index)
                sequence_id = self._fleet.submit(
                    tenant_id=self.counter.caller.tenant_id,
                    caching=prompt.caching,
                    prompt=prompt.token_ids,
                    sampling=sampling,
                    continues_prompt=prompt.conversation is None,
                    choice=choice,
                    urgency=urgency,
                    route=prompt.route,
                    sink=partial(self._on_output, index),
                    take_back=partial(self._restart, index),
                )
                self._sequence_ids.append(sequence_id)
        self._open_choices.update(range(len(self._sequence_ids)))
        self.record.replica = self.prepared.prompts[0].route.replica

    @property
    def ended(self) -> bool:
        """Whether it is too late to abort."""
        return self._ended.is_set()

    async def next_deltas(self) -> list[Delta] | None:
        """All that is new, or nothing after a `wake`. None is the end; an abort is raised."""
        self.counter.note_sent()
        if not self._pending and not self._ended.is_set():
            self._changed.clear()
            await self._changed.wait()
        if self._pending:
            deltas, self._pending = self._pending, []
            self.counter.note_sending()
            return deltas
        if self.failure:
            raise self.failure
        return None if self._ended.is_set() else []

    async def whole_choices(self) -> list[Delta]:
        """Wait for the end, and return each choice as one delta. An abort is raised."""
        self._is_read_whole = True
        await self._ended.wait()
        if self.failure:
            raise self.failure
        parts: list[list[Delta]] = [[] for _ in self._sequence_ids]
        for delta in self._pending:
            parts[delta.index].append(delta)
        self._pending = []
        return [self._readers[index].whole(deltas) for index, deltas in enumerate(parts)]

    def usage(self) -> Usage:
        """The token counts for the reply. Valid once the reader has reached the end."""
        record = self.record
        assert record.cache is not None
        assert record.output_tokens is not None
        usage = self._prompt_usage(record.prompt_tokens, record.cache.cached_tokens, self._stored)
        reasoning_tokens = sum(reader.reasoning_tokens for reader in self._readers.values())
        return replace(usage, output_tokens=record.output_tokens, reasoning_tokens=reasoning_tokens)

    def backlog_tokens(self) -> int:
        """About how many tokens the reader has not taken, alternatives in logprobs included."""
        alternatives = sum(len(entry.top) for delta in self._pending for entry in delta.logprobs)
        return len(self._pending) + alternatives

    def wake(self) -> None:
        self._changed.set()

    def abort(self, failure: Refusal) -> None:
        """Stop the work, which frees its pages, and fail the reader.

        After the end, all that is left to do is to drop what a reader that is gone has not taken.
        """
        if failure.cause in _READER_GONE and self._pending:
            self._pending = []
            self.failure = self.failure or failure
        if self._ended.is_set():
            return
        self.failure = failure
        self._end()
        self._cancel_open_choices()

    def finish(self) -> None:
        """Settle the request. A drain calls it when a worker no longer answers."""
        self._on_finished(self)
        self._end()

    def _open(self, index: int) -> None:
        prompt = self._prompt_of(index)
        self._readers[index] = ChoiceReader(index, prompt.shape)
        if prompt.plan is not None and len(prompt.choices) == 1:
            self.reply = ReplyMessage()
        if prompt.echo:
            self._pending.append(Delta(index, prompt.echo, []))

    def _restart(self, index: int) -> bool:
        """A choice has lost its worker. It can start again if the client has seen none of it."""
        if not self._is_read_whole or self.ended:
            return False
        self._pending = [delta for delta in self._pending if delta.index != index]
        self._begun.discard(index)
        self._sampled_at.pop(index, None)
        self._held = deque(held for held in self._held if held[0] != index)
        self._open(index)
        self.counter.restart(index)
        return True

    def _on_output(self, index: int, output: Output) -> None:
        """Take outputs in order, each once it is known whether a budget pays for it."""
        if self._leasing is None and self.counter.shortfall(index, output) is None:
            self._receive(index, output)
            return
        self._held.append((index, output))
        if self._leasing is None:
            self._leasing = asyncio.create_task(self._lease_for_held())

    async def _lease_for_held(self) -> None:
        leased_for = None
        while self._held:
            index, output = self._held[0]
            shortfall = self.counter.shortfall(index, output)
            if shortfall is None or output is leased_for:
                self._held.popleft()
                self._receive(index, output)
            else:
                leased_for = output
                await self.counter.lease(shortfall)
        self._leasing = None

    def _receive(self, index: int, output: Output) -> None:
        if self.counter.is_settled:
            return
        self.record.replica = self.prepared.prompts[0].route.replica
        within_budget = self.counter.count(index, output)
        if output.token_ids:
            now = time.monotonic()
            if index in self._sampled_at:
                self._on_token_gap((now - self._sampled_at[index]) / len(output.token_ids))
            self._sampled_at[index] = now
        if self.is_queued and not self.counter.unstarted_choices:
            self.is_queued = False
            self._on_started()
        if output.finish is not None:
            self._stored &= output.finish.stored
        if index in self._open_choices:
            if within_budget:
                self._deliver(index, output)
            else:
                for each in sorted(self._open_choices):
                    deltas = self._readers[each].read(Output(self._sequence_ids[each]), "length")
                    self._add(deltas, output.cached_tokens or 0)
                self._cancel_open_choices()
            self._changed.set()
        if not self.counter.unfinished_choices:
            self.finish()

    def _deliver(self, index: int, output: Output) -> None:
        finish = output.finish
        if finish is None:
            self._add(self._readers[index].read(output, None), output.cached_tokens or 0)
        elif finish.reason == "stop" or finish.reason == "length":
            self._open_choices.remove(index)
            self._add(self._readers[index].read(output, finish.reason), finish.cached_tokens)
        else:
            self.abort(self._refusal(index, finish))

    def _add(self, deltas: list[Delta], cached_tokens: int) -> None:
        if (delta := deltas[0]).index not in self._begun:
            self._begun.add(delta.index)
            prompt = self._prompt_of(delta.index)
            stores = prompt.caching.store and self._stored
            delta.prompt_usage = self._prompt_usage(len(prompt.token_ids), cached_tokens, stores)
        if self.reply is not None:
            self.reply.add(deltas)
        self._pending += deltas

    def _prompt_of(self, index: int) -> PreparedPrompt:
        return self.prepared.prompts[index // self.prepared.choices_per_prompt]

    def _prompt_usage(self, tokens: int, cached_tokens: int, stores: bool) -> Usage:
        written_tokens = tokens - cached_tokens if stores and self._caches_prompts else 0
        # Only a conversation has markers, and it is its request's only prompt.
        leases = self.prepared.prompts[0].caching.leases
        marked_tokens = max((lease.tokens for lease in leases), default=0)
        marked_written = min(max(marked_tokens - cached_tokens, 0), written_tokens)
        return Usage(tokens, cached_tokens, written_tokens, 0, marked_write_tokens=marked_written)

    def _refusal(self, index: int, finish: Finish) -> Refusal:
        if finish.reason == "no_room":
            tokens, param = len(self._prompt_of(index).token_ids), self.prepared.prompt_param
            most_tokens = max(min(finish.room_tokens, tokens) - 1, 0)
            return TooLong(
                f"The prompt has {tokens} tokens, and pins and other tenants' reserves leave room "
                f"in the cache for {most_tokens}. Shorten `{param}`.",
                param,
                tokens,
                most_tokens,
            )
        if finish.reason == "too_late":
            return Refusal(
                Cause.DEADLINE,
                f"The request cannot meet its deadline: its first token would take {finish.error}. "
                "Allow more time, or try again when the server is less busy.",
            )
        if finish.reason == "too_complex":
            problem = f"The schema is too complex to enforce: {finish.error}. Simplify it."
            return Refusal(Cause.INVALID_VALUE, problem)
        reason = finish.error or "it cancelled the request"
        return Refusal(Cause.ENGINE_FAILED, f"The engine failed: {reason}")

    def _cancel_open_choices(self) -> None:
        # The worker confirms only after its step, and the client may send again before that.
        self.counter.reservation.stop()
        for index in self._open_choices:
            self._fleet.cancel(self._sequence_ids[index])
        self._open_choices.clear()

    def _end(self) -> None:
        self._ended.set()
        self._changed.set()
