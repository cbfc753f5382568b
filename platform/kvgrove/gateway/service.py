"""A request's way from top to bottom: check, render, reserve, queue, stream, settle."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.admission.queue import Queue, QueueEntry
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.insight.telemetry import RequestObserver, Telemetry
from kvgrove.gateway.jobs.history import HistoryPrefill
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.grammars import GrammarWriter, needs_grammar
from kvgrove.gateway.preparation.prepare import PreparedRequest, count_tokens, prepare
from kvgrove.gateway.preparation.validation import ServedNames, check_request
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.stream import OutputStream
from kvgrove.gateway.tracker import CallerContext, RequestTracker
from kvgrove.gateway.usage import UsageCounter
from kvgrove.protocol import Urgency
from kvgrove_tenants.directory.config import MAX_PRIORITY

_BODY_BYTES_PER_TOKEN = 8


@dataclass(frozen=True, kw_only=True)
class Gateway:
    """The entry point for inference. Every dialect and warmups call `open`, and then `submit`.

    It lives on the event loop, and its methods raise `Refusal`.
    """

    limits: Limits
    state: ServerState
    names: ServedNames
    tracker: RequestTracker
    threads: ThreadPools
    grammars: GrammarWriter
    cache: CacheManager
    metering: Metering
    queue: Queue
    telemetry: Telemetry
    history: HistoryPrefill

    @asynccontextmanager
    async def open(
        self, ref: CallerRef, request_id: str, received_at: float, declared_bytes: int = 0
    ) -> AsyncIterator[CallerContext]:
        """Track a request from before its body is read. Leaving the block cancels what runs."""
        self.check_health()
        tenant = ref.require()
        # A small body is cheap to check, so it hears first of its own faults and of its quota.
        if declared_bytes > self.limits.small_body_bytes:
            highest = Urgency(tenant.config.priority, MAX_PRIORITY)
            self.queue.check_room(QueueEntry(request_id, tenant.tenant_id, highest, 1, 1))
        generation = self.cache.purges.current(tenant.tenant_id)
        caller = self.tracker.add(ref, request_id, received_at, declared_bytes, generation)
        try:
            caller.shorten_deadline(self.limits.deadline_seconds)
            yield caller
        except Refusal as refusal:
            if caller.pays_for_refusal:
                await self.metering.charge_refusal(ref, refusal)
            raise
        finally:
            self.tracker.remove(caller)

    async def submit(self, caller: CallerContext, request: InferenceRequest) -> OutputStream:
        """Admit a request and start it on the workers. It settles itself when they have ended."""
        try:
            async with caller.interruptible():
                self._check(caller, request)
                prepared, observers = await self._render(caller, request)
                counter = await self._reserve(caller, prepared)
                urgency = self._enqueue(caller, prepared, counter)
                return self._stream(caller, prepared, counter, urgency, observers)
        finally:
            caller.release_body()

    def _check(self, caller: CallerContext, request: InferenceRequest) -> None:
        self.names.check(request.model)
        check_request(request, self.state.fleet.info, self.limits)
        if request.deadline_seconds is not None:
            caller.shorten_deadline(request.deadline_seconds)

    async def _render(
        self, caller: CallerContext, request: InferenceRequest
    ) -> tuple[PreparedRequest, list[RequestObserver]]:
        """Apply the template, tokenise and hash, in a thread. Then write the grammar, if any."""
        fleet, renderer = self.state.model
        tenant = caller.ref.require()
        context = self.cache.context_limit(tenant)

        def render() -> tuple[PreparedRequest, list[RequestObserver]]:
            prepared = prepare(request, renderer, fleet.info, self.limits, tenant, context)
            for prompt in prepared.prompts:
                if not prompt.route.is_warmup:  # that goes to all of its tenant's replicas
                    fleet.plan_route(
                        prompt.route, tenant.tenant_id, prompt.caching, prompt.token_ids
                    )
            return prepared, self.telemetry.watch(tenant, prepared)

        pool = self.threads.for_body(caller.body_bytes)
        prepared, observers = await pool.run(tenant.tenant_id, render)
        if needs_grammar(prepared):
            await self.begin_costly_work(caller)
            prepared = await self.grammars.add_to(prepared, tenant)
        return prepared, observers

    async def _reserve(self, caller: CallerContext, prepared: PreparedRequest) -> UsageCounter:
        """Make sure that the prompts can fit the KV cache, and reserve their quota."""
        await self.cache.check_room(caller.on_arrival, prepared)
        try:
            return await self.metering.reserve(caller.request_id, caller.ref, prepared)
        except Refusal as refusal:
            # An end user who is past its own quota must not use up its tenant's.
            is_past_quota = refusal.cause in (Cause.RATE_LIMITED, Cause.BUDGET_SPENT)
            if is_past_quota and caller.body_bytes <= self.limits.large_body_bytes:
                caller.pays_for_refusal = False
            raise

    def _enqueue(
        self, caller: CallerContext, prepared: PreparedRequest, counter: UsageCounter
    ) -> Urgency:
        """Enter the queue, at the cost of requests of lower priority if it is full."""
        urgency = Urgency(counter.caller.config.priority, prepared.priority, caller.left_seconds)
        choices = len(prepared.prompts) * prepared.choices_per_prompt
        # Text that the template does not print, such as old reasoning, takes memory too.
        tokens = max(prepared.submitted_tokens, caller.body_bytes // _BODY_BYTES_PER_TOKEN)
        entry = QueueEntry(caller.request_id, caller.tenant_id, urgency, choices, tokens)
        try:
            caller.raise_if_aborted()
            shed = self.queue.enter(entry)
        except Refusal:
            counter.reservation.withdraw()
            raise
        caller.pays_for_refusal = False
        for victim in shed:
            problem = "The queue is full, and a request of higher priority took this one's place."
            refusal = Refusal(Cause.QUEUE_FULL, f"{problem} Try again shortly.")
            self.tracker.abort(victim.request_id, refusal)
        return urgency

    def _stream(
        self,
        caller: CallerContext,
        prepared: PreparedRequest,
        counter: UsageCounter,
        urgency: Urgency,
        observers: list[RequestObserver],
    ) -> OutputStream:
        """Send every choice to a worker."""
        prepared = self.cache.purges.stamped(prepared, caller.tenant_id, caller.purge_generation)
        record = RequestRecord(
            id=caller.request_id,
            created=int(time.time()),
            model=prepared.model,
            prompt_tokens=prepared.prompt_tokens,
            max_tokens_clamped_to=prepared.clamped_to_tokens,
        )
        prepare_ms = (time.monotonic() - caller.received_at) * 1000
        self.telemetry.admitted(caller.tenant_id, record, observers)
        self.history.admitted(caller.tenant_id, prepared)
        stream = OutputStream(
            self.state.fleet,
            prepared,
            counter,
            record,
            caches_prompts=self.cache.is_enabled,
            on_token_gap=self.telemetry.metrics.token_gap,
            on_started=partial(self.queue.leave, caller.request_id),
            on_finished=partial(self._settle, prepare_ms, caller.body_bytes, observers),
        )
        stream.start(urgency)
        self.tracker.admitted(caller, stream)
        return stream

    def _settle(
        self,
        prepare_ms: float,
        body_bytes: int,
        observers: list[RequestObserver],
        stream: OutputStream,
    ) -> None:
        """The one way out: release all that the request holds, bill it, and report it.

        The bill is in the journal before the client hears of the end.
        """
        counter, record = stream.counter, stream.record
        self.queue.leave(record.id)
        entry = counter.settle(stream.failure)
        finishes = counter.finishes
        record.complete(entry, finishes, prepare_ms, stream.failure)
        record.cut_by_budget = counter.is_cut_by_budget
        self.tracker.settled(record.id)
        self.telemetry.settled(entry, record, observers, finishes, counter.outputs)
        self.history.settled(stream, body_bytes)

    async def count_tokens(self, caller: CallerContext, request: InferenceRequest) -> int:
        """The prompt tokens that `submit` would find. Call it inside `Metering.one_request`."""
        self.names.check(request.model)
        tenant = caller.ref.require()
        context = self.cache.context_limit(tenant)
        renderer = self.state.model.renderer
        count = partial(count_tokens, request, renderer, self.limits, tenant, context)
        async with caller.interruptible():
            return await self.threads.for_body(caller.body_bytes).run(tenant.tenant_id, count)

    async def begin_costly_work(self, caller: CallerContext) -> None:
        """Meter the parsing of a large body or the compiling of a schema, before it begins.

        The quotas must have a request left, and a refusal before admission then takes it.
        """
        if not caller.pays_for_refusal:
            await self.metering.require_request(caller.ref)
            caller.pays_for_refusal = True

    def check_health(self) -> None:
        """Raise what a new request would get because of the server's state."""
        self.state.check_serving()
        if (problem := self.metering.ledger.problem) is not None:
            raise Refusal(Cause.STORE_FAILED, problem)
