"""Watches traffic, and keeps a bounded trace of it in which there is no text."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from threading import Semaphore
from weakref import WeakSet

from msgspec import structs

from kvgrove.cluster.dispatch import Route
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.insight.what_if.hashing import PublishedPrefixes, TraceHasher
from kvgrove.gateway.insight.what_if.ring import EventRing, in_blocks
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.protocol import Caching, Finish, Urgency
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import AnyEvent, Extend, Purge, Request, Trace, Unpin
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_radix.tree.tokens import Tokens, as_tokens
from kvgrove_tenants.directory.callers import Caller

# Hashing is far faster than inference, so this many wait only if the machine is overwhelmed.
_MAX_BACKLOG = 4096
# Work waits this long for the thread, which would otherwise take the GIL just as a reply is ending.
_BATCH_SECONDS = 0.05
_PUBLISHED_PART = 8  # of the trace's memory


@dataclass(eq=False)
class _TracedRequest:
    recorder: "TraceRecorder"
    tenant_id: str
    prompts: list[tuple[Tokens, Caching, Route]]
    urgency: Urgency
    admitted_at: float = 0.0

    def admitted(self, record: RequestRecord) -> None:
        self.recorder.begin(self)

    def settled(self, finishes: Sequence[Finish], outputs: Sequence[Tokens]) -> None:
        self.recorder.end(self, finishes, outputs)


class TraceRecorder:
    """A `TrafficObserver` that keeps the trace. Its own thread hashes, in call order."""

    def __init__(
        self,
        max_bytes: int,
        page_tokens: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """With no bytes it keeps nothing. Call its methods on the event loop."""
        self.is_on = max_bytes > 0
        self._page_tokens = page_tokens
        self._clock, self._started_at = clock, clock()
        self._hasher = TraceHasher()
        self._published = PublishedPrefixes(self._hasher, max_bytes // _PUBLISHED_PART)
        self._ring = EventRing(max_bytes - max_bytes // _PUBLISHED_PART, page_tokens)
        self._open: WeakSet[_TracedRequest] = WeakSet()
        self._thread = ThreadPoolExecutor(1, "trace")
        self._backlog = Semaphore(_MAX_BACKLOG)
        self._batch: list[Callable[[], None]] = []

    def watch(self, caller: Caller, prepared: PreparedRequest) -> _TracedRequest:
        prompts = prepared.prompts if self.is_on else []
        return _TracedRequest(
            self,
            caller.tenant_id,
            [(as_tokens(each.token_ids), each.caching, each.route) for each in prompts],
            Urgency(caller.config.priority, prepared.priority),
        )

    def watch_background(
        self, tenant_id: str, prompt: list[int], caching: Caching, replica: str
    ) -> Callable[[Finish], None]:
        """Note a history prefill that is sent now. Call the result with its end."""
        prompts = [(as_tokens(prompt), caching, Route(replica=replica))]
        traced = _TracedRequest(self, tenant_id, prompts, Urgency(is_background=True))
        self.begin(traced)
        return lambda finish: self.end(traced, [finish], [as_tokens()])

    def begin(self, traced: _TracedRequest) -> None:
        traced.admitted_at = self._now()
        self._open.add(traced)

    def end(
        self, traced: _TracedRequest, finishes: Sequence[Finish], outputs: Sequence[Tokens]
    ) -> None:
        if traced in self._open:
            self._open.remove(traced)
            self._later(partial(self._add_requests, traced, finishes, outputs, self._now()))

    def purged(self, tenant_id: str | None, session_id: str = "") -> None:
        session = self._hasher.name(tenant_id or "", session_id)
        self._note(Purge(at_seconds=self._now(), tenant=tenant_id, session=session))

    def extended(self, tenant_id: str, session_id: str, seconds: float | None) -> None:
        session = self._hasher.name(tenant_id, session_id)
        self._note(
            Extend(at_seconds=self._now(), tenant=tenant_id, session=session, seconds=seconds)
        )

    def unpinned(self, tenant_id: str, names: Iterable[str]) -> None:
        for name in names:
            pin = self._hasher.name(tenant_id, name)
            self._note(Unpin(at_seconds=self._now(), tenant=tenant_id, pin=pin))

    def published_only(self, prompts: Sequence[list[int]]) -> None:
        """All other published prefixes were removed, so later requests do not begin with them."""
        self._later(partial(self._published.keep_only, map(as_tokens, prompts)))

    def forget(self, tenant_id: str) -> None:
        self._open -= [traced for traced in self._open if traced.tenant_id == tenant_id]
        self._submit_batch()
        self._thread.submit(self._ring.forget, tenant_id).add_done_callback(_log_failure)

    async def snapshot(
        self,
        names: Mapping[str, str],
        rules: Rules,
        capacity_tokens: int,
        server: Server,
        replicas: Collection[str],
    ) -> Trace:
        """What these replicas have seen of the tenants in `names`, which replace their ids."""
        names = {**names, OPERATOR.tenant_id: OPERATOR.tenant_id}

        def named() -> Trace:
            events: list[AnyEvent] = []
            for event in self._ring.events():
                if isinstance(event, Request) and not (event.warmup or event.replica in replicas):
                    continue
                if event.tenant is None:
                    events.append(event)
                elif event.tenant in names:
                    events.append(structs.replace(event, tenant=names[event.tenant]))
            shares = {names[key]: share for key, share in rules.shares.items() if key in names}
            named_rules = replace(rules, shares=shares)
            return Trace(events, self._page_tokens, 1, capacity_tokens, named_rules, server)

        self._submit_batch()
        return await asyncio.wrap_future(self._thread.submit(named))

    def _now(self) -> float:
        return round(self._clock() - self._started_at, 6)

    def _note(self, event: AnyEvent) -> None:
        self._later(partial(self._ring.add, event))

    def _later(self, work: Callable[[], None]) -> None:
        if self.is_on and self._backlog.acquire(blocking=False):
            if not self._batch:
                asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._submit_batch)
            self._batch.append(work)

    def _submit_batch(self) -> None:
        batch, self._batch = self._batch, []
        for work in batch:
            future = self._thread.submit(work)
            future.add_done_callback(lambda _: self._backlog.release())
            future.add_done_callback(_log_failure)

    def _add_requests(
        self,
        traced: _TracedRequest,
        finishes: Sequence[Finish],
        outputs: Sequence[Tokens],
        ended_at: float,
    ) -> None:
        tenant_id, name = traced.tenant_id, partial(self._hasher.name, traced.tenant_id)
        is_background = traced.urgency.is_background
        for index, (finish, output) in enumerate(zip(finishes, outputs, strict=True)):
            prompt_index, choice = divmod(index, len(finishes) // len(traced.prompts))
            prompt, caching, route = traced.prompts[prompt_index]
            reached_tokens = min(finish.cached_tokens + finish.computed_tokens, len(prompt))
            if finish.reason == "no_room":
                reached_tokens = len(prompt)  # another setting may have room for it
            elif not reached_tokens:
                continue
            namespace = caching.namespace(tenant_id)
            # The last token that was sampled has no KV.
            symbols = self._published.symbols(namespace, prompt + output[:-1])
            # Choices reach the worker a moment apart, and none starts before its prompt's first.
            queue_ms = max(finish.queue_ms, finishes[index - choice].queue_ms)
            started_at = min(traced.admitted_at + queue_ms / 1000, ended_at)
            running_seconds = (finish.prefill_ms + finish.output_ms) / 1000
            # Rounding must not make it overlap a request that was sent after its end.
            running_seconds = max(min(running_seconds, ended_at - started_at - 2e-6), 0.0)
            request = Request(
                replica=route.replica or "",
                warmup=route.is_warmup,
                sent_at_seconds=traced.admitted_at,
                at_seconds=round(started_at, 6),
                running_seconds=round(running_seconds, 6),
                tenant=tenant_id,
                prompt_tokens=len(prompt),
                background=is_background,
                counted=choice == 0 and namespace != OPERATOR and not is_background,
                finish_reason=finish.reason,
                cached_tokens=finish.cached_tokens,
                uncomputed_tokens=len(prompt) - reached_tokens,
                salt=name(ascii(namespace[1:]) if any(namespace[1:]) else ""),
                session=name(caching.session_id),
                store=caching.store and (finish.stored or finish.reason == "no_room"),
                leases=tuple((lease.tokens, lease.seconds) for lease in caching.leases),
                pin=name(caching.pin),
                group=name(caching.group),
                snapshots=caching.snapshots,
                tenant_priority=traced.urgency.tenant_priority,
                priority=traced.urgency.priority,
                blocks=in_blocks(symbols),
            )
            self._ring.add(request)


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        logging.getLogger(__name__).error("The trace lost an event.", exc_info=error)
