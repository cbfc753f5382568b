"""One request's sequences in the worker, as the one event stream that every dialect reads."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from kvgrove.cluster.client import WorkerClient
from kvgrove.intake import records
from kvgrove.intake.preparation import PreparedPrompt
from kvgrove.intake.records import RequestRecord, Usage
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.request import InferenceRequest
from kvgrove.intake.validation import sampling_for
from kvgrove.protocol import Finish, Output, TokenLogprobs

_CLIENT_CAUSES = (Cause.DISCONNECTED, Cause.STALLED)


class Delta(Struct, gc=False):
    """What was added to one choice. A choice's last delta, and no other, has a `finish_reason`."""

    index: int
    text: str
    logprobs: list[TokenLogprobs]
    finish_reason: Literal["stop", "length"] | None = None


class Generation:
    """Lives on the event loop and has one reader. However it ends early, it ends by `abort`."""

    def __init__(self, worker: WorkerClient, *, caches_prompts: bool) -> None:
        self._worker = worker
        self._caches_prompts = caches_prompts
        self._sequence_ids: list[int] = []  # by choice index
        self._finishes: dict[int, Finish] = {}
        self._pending: list[Delta] = []
        self._failure: Refusal | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    def start(
        self,
        request: InferenceRequest,
        prompts: Sequence[PreparedPrompt],
        tenant_id: str,
        record: RequestRecord,
        received_at: float,
    ) -> None:
        """Submit every choice; `record` is completed when the worker has accounted for all."""
        if self._failure:
            raise self._failure
        self._record = record
        self._choices_per_prompt = request.n
        self._prepare_ms = (time.monotonic() - received_at) * 1000
        for prompt in prompts:
            for choice in range(request.n):
                index = len(self._sequence_ids)
                if prompt.echo:
                    self._pending.append(Delta(index, prompt.echo, []))
                sequence_id = self._worker.submit(
                    tenant_id=tenant_id,
                    cache_salt=request.cache_salt,
                    prompt=prompt.token_ids,
                    sampling=sampling_for(
                        request.options, choice, len(prompt.token_ids), self._worker.info
                    ),
                    continues_prompt=prompt.continued,
                    sink=partial(self._receive, index),
                )
                self._sequence_ids.append(sequence_id)

    async def next_deltas(self) -> list[Delta] | None:
        """All that is new, or nothing after a `wake`. None is the end; an abort is raised."""
        if not self._pending and not self._ended.is_set():
            self._changed.clear()
            await self._changed.wait()
        if self._pending:
            deltas, self._pending = self._pending, []
            return deltas
        if self._failure:
            raise self._failure
        return None if self._ended.is_set() else []

    async def whole_choices(self) -> list[Delta]:
        """Wait for the end, and return each choice as one delta. An abort is raised."""
        await self._ended.wait()
        if self._failure:
            raise self._failure
        parts: list[list[Delta]] = [[] for _ in self._sequence_ids]
        for delta in self._pending:
            parts[delta.index].append(delta)
        self._pending = []
        return [
            Delta(
                index,
                "".join(delta.text for delta in deltas),
                [entry for delta in deltas for entry in delta.logprobs],
                deltas[-1].finish_reason,
            )
            for index, deltas in enumerate(parts)
        ]

    def usage(self) -> Usage:
        """Valid once the reader has reached the end."""
        record = self._record
        assert record.cache is not None
        assert record.output_tokens is not None
        return Usage(
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cache.cached_tokens,
            cache_write_tokens=record.cache.computed_tokens if self._caches_prompts else 0,
            output_tokens=record.output_tokens,
        )

    def backlog_tokens(self) -> int:
        """About how many tokens the reader has not taken, alternatives in logprobs included."""
        alternatives = sum(len(entry.top) for delta in self._pending for entry in delta.logprobs)
        return len(self._pending) + alternatives

    def wake(self) -> None:
        self._changed.set()

    def abort(self, failure: Refusal) -> None:
        """Stop the work, which frees its pages, and fail the reader. After the end, do nothing."""
        if self._ended.is_set():
            return
        self._failure = failure
        if failure.cause in _CLIENT_CAUSES:
            self._pending = []
        self._end()
        for index, sequence_id in enumerate(self._sequence_ids):
            if index not in self._finishes:
                self._worker.cancel(sequence_id)

    def _receive(self, index: int, output: Output) -> None:
        finish = output.finish
        if finish is None:
            if self._failure is None:
                self._pending.append(Delta(index, output.text, output.logprobs))
                self._changed.set()
            return
        self._finishes[index] = finish
        if finish.reason != "stop" and finish.reason != "length":
            reason = finish.error or "it cancelled the request"
            self.abort(Refusal(Cause.ENGINE_FAILED, f"The engine failed: {reason}"))
        elif self._failure is None:
            self._pending.append(Delta(index, output.text, output.logprobs, finish.reason))
            self._changed.set()
        if len(self._finishes) == len(self._sequence_ids):
            self._settle()

    def _settle(self) -> None:
        finishes = [self._finishes[index] for index in range(len(self._finishes))]
        record = self._record
        record.output_tokens = sum(finish.output_tokens for finish in finishes)
        record.cache = records.cache_use(finishes, self._choices_per_prompt)
        record.timings = records.timings(self._prepare_ms, finishes)
        if self._failure is None:
            record.status = "completed"
        else:
            record.status = "cancelled" if self._failure.cause in _CLIENT_CAUSES else "failed"
            record.error_code = self._failure.cause.value
        self._end()

    def _end(self) -> None:
        self._ended.set()
        self._changed.set()
