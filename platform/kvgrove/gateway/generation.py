"""One request's sequences in the worker, as the one event stream that every dialect reads."""

import asyncio
from functools import partial

from msgspec.structs import replace

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.account import Account
from kvgrove.gateway.admission.output_gate import OutputGate
from kvgrove.gateway.deltas import ChoiceReader, Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal, TooLong
from kvgrove.protocol import Finish, Output, Urgency
from kvgrove.reply_parser.pieces import CallDelta

__all__ = ["CallDelta", "Delta", "Generation"]

_READER_GONE = (Cause.DISCONNECTED, Cause.STALLED)


class Generation:
    """Lives on the event loop and has one reader. However it ends early, it ends by `abort`."""

    def __init__(
        self,
        fleet: Fleet,
        prepared: PreparedRequest,
        account: Account,
        urgency: Urgency,
        *,
        caches_prompts: bool,
    ) -> None:
        """Submit every choice. `account` is settled when the worker has accounted for all."""
        self.account = account
        self._fleet = fleet
        self._caches_prompts = caches_prompts
        self._prepared = prepared
        self._stored = True
        self._is_read_whole = False
        self._begun: set[int] = set()
        self._sequence_ids: list[int] = []  # by choice index
        self._readers: dict[int, ChoiceReader] = {}
        self._pending: list[Delta] = []
        self._failure: Refusal | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()
        self._gate = OutputGate(account, self._receive)
        for prompt in prepared.prompts:
            for choice, sampling in enumerate(prompt.choices):
                index = len(self._sequence_ids)
                self._open(index)
                sequence_id = fleet.submit(
                    tenant_id=account.caller.tenant_id,
                    caching=prompt.caching,
                    prompt=prompt.token_ids,
                    sampling=sampling,
                    continues_prompt=prompt.conversation is None,
                    choice=choice,
                    urgency=urgency,
                    route=prompt.route,
                    sink=partial(self._gate.put, index),
                    take_back=partial(self._take_back, index),
                )
                self._sequence_ids.append(sequence_id)
        self._open_choices = set(range(len(self._sequence_ids)))  # those that may get more deltas
        account.record.replica = prepared.prompts[0].route.replica

    @property
    def stopped(self) -> bool:
        """Whether it is too late to abort."""
        return self._ended.is_set()

    async def next_deltas(self) -> list[Delta] | None:
        """All that is new, or nothing after a `wake`. None is the end; an abort is raised."""
        self.account.note_sent()
        if not self._pending and not self._ended.is_set():
            self._changed.clear()
            await self._changed.wait()
        if self._pending:
            deltas, self._pending = self._pending, []
            self.account.note_sending()
            return deltas
        if self._failure:
            raise self._failure
        return None if self._ended.is_set() else []

    async def whole_choices(self) -> list[Delta]:
        """Wait for the end, and return each choice as one delta. An abort is raised."""
        self._is_read_whole = True
        await self._ended.wait()
        if self._failure:
            raise self._failure
        parts: list[list[Delta]] = [[] for _ in self._sequence_ids]
        for delta in self._pending:
            parts[delta.index].append(delta)
        self._pending = []
        return [self._readers[index].whole(deltas) for index, deltas in enumerate(parts)]

    def usage(self) -> Usage:
        """Valid once the reader has reached the end."""
        record = self.account.record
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
            self._pending, self._failure = [], self._failure or failure
        if self._ended.is_set():
            return
        self._failure = failure
        self._end()
        self._cancel_open_choices()

    def settle(self) -> None:
        """Close the account. Called from outside only for a worker that no longer answers."""
        self.account.settle(self._failure)
        self._end()

    def _open(self, index: int) -> None:
        prompt = self._prompt_of(index)
        self._readers[index] = ChoiceReader(index, prompt.shape)
        if prompt.echo:
            self._pending.append(Delta(index, prompt.echo, []))

    def _take_back(self, index: int) -> bool:
        """A choice has lost its worker. It can start again if the client has seen none of it."""
        if not self._is_read_whole or self.stopped:
            return False
        self._pending = [delta for delta in self._pending if delta.index != index]
        self._begun.discard(index)
        self._gate.discard(index)
        self._open(index)
        self.account.take_back(index)
        return True

    def _receive(self, index: int, output: Output) -> None:
        if self.account.settled:
            return
        self.account.record.replica = self._prepared.prompts[0].route.replica
        within_budget = self.account.count(index, output)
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
        if self.account.complete:
            self.settle()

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
        self._pending += deltas

    def _prompt_of(self, index: int) -> PreparedPrompt:
        return self._prepared.prompts[index // self._prepared.choices_per_prompt]

    def _prompt_usage(self, tokens: int, cached_tokens: int, stores: bool) -> Usage:
        written_tokens = tokens - cached_tokens if stores and self._caches_prompts else 0
        # Only a conversation has markers, and it is its request's only prompt.
        leases = self._prepared.prompts[0].caching.leases
        marked_tokens = max((lease.tokens for lease in leases), default=0)
        marked_written = min(max(marked_tokens - cached_tokens, 0), written_tokens)
        return Usage(tokens, cached_tokens, written_tokens, 0, marked_write_tokens=marked_written)

    def _refusal(self, index: int, finish: Finish) -> Refusal:
        if finish.reason == "no_room":
            tokens, param = len(self._prompt_of(index).token_ids), self._prepared.prompt_param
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
        self.account.reservation.stop()
        for index in self._open_choices:
            self._fleet.cancel(self._sequence_ids[index])
        self._open_choices.clear()

    def _end(self) -> None:
        self._ended.set()
        self._changed.set()
