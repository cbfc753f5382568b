"""Disaggregated prefill: a prompt is computed on a prefill replica, for its decode replica.

    decode replica                    gateway                    prefill replica
    admits it, holds its pages  --- KVWanted --->  --- Submit --->  computes all but the last token
    fills its pages            <--- ReceiveKV ---  <-- KVOffered --  a piece for each run of pages
                                --- Received --->  -- ReleaseKV -->
    computes the last token                        --- Cancel --->  lets go of its pages

The gateway passes on only the names of the pieces, and never their bytes. Whatever goes wrong, the
decode replica is told that no more will come, and computes the rest itself.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from kvgrove.cluster.client import WorkerClient
from kvgrove.protocol import (
    KVOffered,
    KVPiece,
    KVWanted,
    MissingKV,
    Output,
    Received,
    ReceiveKV,
    Sampling,
    Submit,
    TransferEvent,
)

logger = logging.getLogger(__name__)

# `abandoned`: the sequence ended or was preempted on its decode replica first.
HandoffOutcome = Literal["completed", "failed", "abandoned"]

_PIECES_AT_ONCE = 16


@dataclass(slots=True)
class HandoffCounts:
    """Of all handoffs that have ended."""

    outcomes: Counter[HandoffOutcome] = field(default_factory=Counter)
    moved_tokens: int = 0


class Handoff:
    """One sequence's dealings with a prefill replica. It lives on the event loop."""

    def __init__(
        self,
        submit: Submit,
        decode: WorkerClient,
        prefill: Callable[[], WorkerClient | None],
        prefill_id: int,
        counts: HandoffCounts,
        on_end: Callable[[], None],
    ) -> None:
        """`submit` is what `decode` has just got. `prefill` gives the worker, if that still serves.

        `prefill_id` is a sequence id that has not been used. `on_end` is called once.
        """
        self._submit = submit
        self._submitted_at = time.monotonic()
        self._decode = decode
        self._prefill = prefill
        self._prefill_id = prefill_id
        self._counts = counts
        self._on_end = on_end
        self._task: asyncio.Task[None] | None = None
        self._pieces = asyncio.Queue[KVPiece | None]()
        self._closed = asyncio.Future[None]()
        self._prefill_ended = asyncio.Future[None]()
        self._wanted_tokens = self._moved_tokens = 0
        self._computed_tokens = 0  # the moved ones that the decode replica counts as its own work
        self._forward_tokens = 0  # of the prefill replica, as it last said

    @property
    def overhead_tokens(self) -> int:
        """What the prefill replica computed beyond what the decode replica counts as its own.

        It is negative if a preempted prompt resumed past tokens that another request computed.
        """
        return self._forward_tokens - self._computed_tokens

    def on_event(self, event: TransferEvent) -> None:
        """Takes the transfer events of both workers."""
        match event:
            case KVWanted(_, missing):
                self._task = asyncio.create_task(self._run(missing))
            case KVOffered(_, piece):
                self._pieces.put_nowait(piece)
                if piece is not None:
                    self._forward_tokens = piece.forward_tokens

    def close(self) -> None:
        """The sequence has a token or has ended, so it waits for nothing. Safe twice."""
        if not self._closed.done():
            self._closed.set_result(None)
            if self._task is None:
                self._on_end()

    def when_settled(self, call: Callable[[], None]) -> None:
        """After `close`: call it as soon as `overhead_tokens` is final."""
        if self._task is None or self._task.done():
            call()
        else:
            self._task.add_done_callback(lambda task: call())

    async def _run(self, missing: MissingKV) -> None:
        self._wanted_tokens = len(self._submit.prompt) - 1 - missing.cached_tokens
        outcome: HandoffOutcome = "failed"
        try:
            if (source := self._prefill()) is not None:
                outcome = await self._prefill_on(source, missing)
            else:
                self._give_up()
        finally:
            self._counts.outcomes[outcome] += 1
            self._counts.moved_tokens += self._moved_tokens
            self._on_end()

    async def _prefill_on(self, source: WorkerClient, missing: MissingKV) -> HandoffOutcome:
        source.submit(self._prefill_submit(missing), self._on_output, self.on_event)
        moving = asyncio.create_task(self._move(source))
        ends: list[asyncio.Future[Any]] = [moving, self._closed, self._prefill_ended]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        is_abandoned = moving.result() if moving.done() else self._closed.done()
        moving.cancel()
        source.cancel(self._prefill_id)
        if self._moved_tokens == self._wanted_tokens:
            return "completed"
        self._give_up()
        await asyncio.wait([self._prefill_ended], timeout=source.due_seconds)
        return "abandoned" if is_abandoned else "failed"

    def _prefill_submit(self, missing: MissingKV) -> Submit:
        """The prompt keeps its namespace, session and purge generation, so purges reach it."""
        submit, prompt = self._submit, self._submit.prompt[:-1]
        snapshots = {*missing.snapshots, *(submit.caching.snapshots or [len(prompt)])}
        caching = replace(submit.caching, leases=(), snapshots=tuple(sorted(snapshots)))
        left_seconds = submit.urgency.deadline_seconds - (time.monotonic() - self._submitted_at)
        return Submit(
            self._prefill_id,
            submit.tenant_id,
            prompt,
            Sampling(max_tokens=0),
            caching,
            urgency=replace(submit.urgency, deadline_seconds=left_seconds),
            sends=missing,
        )

    async def _move(self, source: WorkerClient) -> bool:
        """Pass pieces on until no more are offered or wanted. Returns whether it was the latter."""
        while True:
            offered = [await self._pieces.get()]
            while len(offered) < _PIECES_AT_ONCE and not self._pieces.empty():
                offered.append(self._pieces.get_nowait())
            pieces = [piece for piece in offered if piece is not None]
            if len(pieces) < len(offered):
                return False
            try:
                answers = await self._deliver(source, pieces)
            except OSError as error:
                logger.warning("Could not move KV between replicas: %s", error)
                return False
            if not self._decode.alive:
                return True
            if not all(answer.result().wants_more for answer in answers):
                return not any(answer.result().has_failed for answer in answers)
            source.release(self._prefill_id, len(pieces))

    async def _deliver(
        self, source: WorkerClient, pieces: list[KVPiece]
    ) -> list[asyncio.Future[Received]]:
        """Returns once the decode replica has answered for each."""
        sequence_id, answers = self._submit.sequence_id, []
        async with self._decode.link.reaching(source.link, [each.file for each in pieces]) as files:
            for piece, file in zip(pieces, files, strict=True):
                query = partial(ReceiveKV, sequence_id=sequence_id, piece=replace(piece, file=file))
                answers.append(answer := self._decode.ask(query, Received))
                answer.add_done_callback(self._on_answer)
            await asyncio.wait(answers)
        return answers

    def _on_answer(self, answer: asyncio.Future[Received]) -> None:
        if answer.exception() is None and answer.result().moved_tokens > self._moved_tokens:
            self._moved_tokens = answer.result().moved_tokens
            self._computed_tokens = answer.result().computed_tokens

    def _on_output(self, output: Output) -> None:
        if (finish := output.finish) is not None:
            self._forward_tokens = max(self._forward_tokens, finish.forward_tokens)
            self._prefill_ended.set_result(None)

    def _give_up(self) -> None:
        self._decode.tell(lambda query_id: ReceiveKV(query_id, self._submit.sequence_id, None))
