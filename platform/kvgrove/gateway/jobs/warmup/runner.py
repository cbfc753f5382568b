"""Computes one warmup prompt on the replicas, as its tenant's request or as overhead."""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from msgspec import structs

from kvgrove.cluster.client import WorkerClient
from kvgrove.cluster.dispatch import Route
from kvgrove.cluster.replica import Replica
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight import records
from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.jobs.overhead import OPERATOR_NAME, is_completed, overhead_entry
from kvgrove.gateway.jobs.warmup.prefix import ReadChat, common_prefix, continuations
from kvgrove.gateway.jobs.warmup.script import MAX_TENANT_BYTES, WarmupPrompt
from kvgrove.gateway.jobs.warmup.state import PromptState
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.prepare import PreparedRequest, prepare
from kvgrove.gateway.preparation.validation import check_request
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.request import InferenceRequest, WarmupPrefix
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import ServerState
from kvgrove.protocol import (
    Finish,
    Output,
    RetainWarmups,
    ShortenedPins,
    ShortenedPinsQuery,
    Urgency,
    WarmupsLost,
)
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_radix.tree.tokens import as_tokens
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import MAX_PRIORITY, Quota, TenantConfig
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.stored.warmups import ScriptKey
from kvgrove_tenants.usage.ledger import Ledger

Result = TypeVar("Result")

# How long a tenant's prompt waits for rate limits that the ones before it have used up.
_RATE_WAIT_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Run:
    """A prompt that is ready for the worker."""

    state: PromptState
    caller: Caller  # whose cache gets it
    request: InferenceRequest
    prepared: PreparedRequest  # of `request`, for running it as overhead
    name: str  # a hash of its script's key and its content

    @property
    def is_published(self) -> bool:
        return self.caller.tenant_id == OPERATOR.tenant_id

    @property
    def pin(self) -> tuple[str, str]:
        """The tenant's id and the pin's name."""
        return self.caller.tenant_id, self.request.pin

    def is_same(self, other: "Run") -> bool:
        return (self.name, self.pin) == (other.name, other.pin)


def operator_caller(vault: Vault) -> Caller:
    """The owner of published prompts."""
    return Caller(
        tenant_id=OPERATOR.tenant_id,
        tenant_name=OPERATOR_NAME,
        config=TenantConfig(),
        key_id="",
        key_quota=Quota(),
        end_user_hash_key=b"",
        prompt_hash_key=vault.operator_key("prompt hashes"),
    )


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Renders and computes warmup prompts. Its methods raise `Refusal`.

    A prompt that a tenant asks for goes through `Gateway.submit`, like any of its requests. The
    operator's prompts, and copies for further replicas, are overhead: they have no quota and no
    queue entry, so they go straight to the fleet.
    """

    gateway: Gateway
    limits: Limits
    state: ServerState
    directory: TenantDirectory
    threads: ThreadPools
    cache: CacheManager
    ledger: Ledger
    telemetry: Telemetry
    trace: TraceRecorder
    model_name: str
    operator: Caller
    read_chat: ReadChat
    _unbilled: dict[int, str] = field(default_factory=dict)  # each open sequence's tenant id

    def active_caller(self, tenant_id: str) -> Caller:
        """Refuses a tenant that is deleted or suspended. The empty id is the operator's."""
        caller = self.directory.keyless_caller(tenant_id) if tenant_id else self.operator
        if caller is None:
            raise Refusal(Cause.CANCELLED, "The tenant was deleted.")
        if caller.config.suspended:
            raise _suspended()
        return caller

    def cancel_inactive(self) -> None:
        """Cancel the unbilled prompts of tenants that have been deleted or suspended."""
        for sequence_id, tenant_id in self._unbilled.items():
            try:
                self.active_caller(tenant_id)
            except Refusal:
                self.state.fleet.cancel(sequence_id)

    def check(self, prompt: WarmupPrompt) -> None:
        """Refuse a prompt for the faults that show without the model."""
        next(continuations(prompt, self.operator, self.read_chat))

    async def prepare(
        self, key: ScriptKey, tenant_id: str, prompt: WarmupPrompt, state: PromptState
    ) -> Run:
        caller = self.active_caller(tenant_id)
        fleet, renderer = self.state.model
        context = self.cache.context_limit(caller)
        if not self.cache.is_enabled:
            raise _conflict("Nothing can be warmed, because prefix caching is turned off.")
        if prompt.canonical_tools:
            caller = replace(caller, config=TenantConfig(canonical_tools=True))

        def work() -> Run:
            chat, prefix = common_prefix(prompt, caller, self.read_chat, renderer, context)
            if not (token_ids := prefix.token_ids):
                raise _conflict("The model's template puts none of it before the next turn.")
            name = _name(key, caller, prompt.cache_salt, token_ids)
            request = InferenceRequest(
                model=self.model_name,
                prompts=[WarmupPrefix(chat, prefix)],
                prompt_only=True,
                cache_salt=prompt.cache_salt,
                pin=name if prompt.pin else "",
                spellings={"prompt": "messages"},
            )
            check_request(request, fleet.info, self.limits)
            prepared = prepare(request, renderer, fleet.info, self.limits, caller, context)
            return Run(state, caller, request, prepared, name)

        run = await self._in_a_thread(key.owner_id, work)
        state.tokens = run.prepared.prompt_tokens
        return run

    async def compute(self, run: Run, payer: CallerRef | None, may_wait: bool = False) -> None:
        """Compute a prompt on every replica that its tenant uses.

        `payer` is the tenant that asked, if one did. It is billed for one replica, and the others
        are overhead. With `may_wait`, a rate limit is waited for.
        """
        fleet, tenant_id = self.state.fleet, run.caller.tenant_id
        if payer is None:
            await self.cache.check_room(run.caller, run.prepared)
            finish = await self._as_overhead(run)
            first = run.prepared.prompts[0].route.replica
        else:
            wait_seconds = _RATE_WAIT_SECONDS if may_wait else 0
            finish, first = await self._as_paced_request(run, payer, wait_seconds)
        run.state.computed_tokens = finish.computed_tokens
        self._check(run, finish)
        reached: set[WorkerClient | None] = {r.client for r in fleet.replicas if r.name == first}
        # A worker that has loaded meanwhile does not yet find this prompt among the warm ones.
        while others := [
            each
            for each in fleet.replicas
            if each.connected and each.client not in reached and fleet.is_home(each, tenant_id)
        ]:
            reached.update(each.client for each in others)
            copies = (self.copy(run, each) for each in others)
            for failure in await asyncio.gather(*copies, return_exceptions=True):
                if isinstance(failure, BaseException):
                    raise failure

    async def restore(self, run: Run, payer: CallerRef | None) -> None:
        """Warm a prompt again after its replacement failed. It is free only if it is cached."""
        (prompt,) = run.prepared.prompts
        found = await self.state.fleet.look_up(
            run.caller.tenant_id, prompt.caching, prompt.token_ids, prompt.route
        )
        is_cached = found.cached_tokens >= len(prompt.token_ids) - 1
        await self.compute(run, None if is_cached else payer, may_wait=True)

    async def copy(self, run: Run, replica: Replica) -> int:
        """Compute it on one more replica, unless that loses its worker or the tenant.

        Returns the tokens that were computed.
        """
        client, (prompt,) = replica.connected, run.prepared.prompts
        prepared = structs.replace(run.prepared, prompts=[structs.replace(prompt, route=Route())])
        finish = await self._as_overhead(replace(run, prepared=prepared), replica)
        if client is not None and client.alive and self.is_home(run, replica):
            self._check(run, finish)
        return finish.computed_tokens

    def is_home(self, run: Run, replica: Replica) -> bool:
        return self.state.fleet.is_home(replica, run.caller.tenant_id)

    def _check(self, run: Run, finish: Finish) -> None:
        if finish.reason == "no_room":
            bound = "pins and other tenants' reserves leave"
            if run.caller.tenant_id == OPERATOR.tenant_id:
                bound = "`max_pinned_fraction`, pins and reserves leave published prompts"
            sizes = f"{run.state.tokens} tokens, and {bound} room for {finish.room_tokens}"
            raise Refusal(Cause.TOO_LONG, f"The prompt has {sizes}.")
        if finish.reason == "cancelled":
            self.active_caller(run.caller.tenant_id)  # it may have been deleted instead
            raise _suspended()
        if not is_completed(finish):
            raise Refusal(Cause.ENGINE_FAILED, f"The engine failed: {finish.error}")
        if not finish.stored:
            raise _conflict("The cache was purged while it was computed. Run it again.")
        if refusal := finish.pin_refusal:
            raise _conflict(
                f"Pinning it takes {refusal.wanted_tokens} more tokens, and {refusal.left_tokens} "
                "may still be pinned. Pin less, or have the operator raise `max_pinned_fraction` "
                "or the tenant's `cache_max_pinned_tokens`."
            )

    async def unpin(self, pin: tuple[str, str]) -> None:
        tenant_id, name = pin
        self.trace.unpinned(tenant_id, [name])
        await self.state.fleet.unpin(tenant_id, [name])

    async def shortened_pins(self, tenant_ids: list[str]) -> set[tuple[str, str]]:
        """The pins of these tenants that have lost pages on any replica."""
        answers = await self.state.fleet.ask(
            lambda id_: ShortenedPinsQuery(id_, tenant_ids), ShortenedPins
        )
        return {pin for answer in answers for pin in answer.pins}

    async def retain(self, runs: Sequence[Run], *, with_pins: bool) -> set[tuple[str, str]]:
        """Have the workers remove all other published prefixes and, `with_pins`, all other pins.

        Returns the tenant id and name of each prompt that lost pages by that.
        """
        published = {
            run.name: run.prepared.prompts[0].token_ids for run in runs if run.is_published
        }
        pins: defaultdict[str, list[str]] = defaultdict(list)
        for run in runs:
            if run.state.pin:
                pins[run.caller.tenant_id].append(run.name)
        self.trace.published_only(list(published.values()))
        answers = await self.state.fleet.ask(
            lambda id_: RetainWarmups(id_, published, dict(pins) if with_pins else None),
            WarmupsLost,
        )
        return {each for answer in answers for each in answer.prompts}

    async def _as_paced_request(
        self, run: Run, payer: CallerRef, wait_seconds: float
    ) -> tuple[Finish, str | None]:
        give_up_at = time.monotonic() + wait_seconds
        while True:
            try:
                return await self._as_request(run, payer)
            except Refusal as refusal:
                seconds = refusal.retry_seconds if refusal.cause is Cause.RATE_LIMITED else None
                if seconds is None or time.monotonic() + seconds >= give_up_at:
                    raise
                await asyncio.sleep(max(seconds, 0.1))

    async def _as_request(self, run: Run, payer: CallerRef) -> tuple[Finish, str | None]:
        """Returns how it ended, and the name of the replica that ran it."""
        async with self.gateway.open(payer, _request_id(), time.monotonic()) as caller:
            caller.has_body = True
            stream = await self.gateway.submit(caller, run.request)
            await stream.whole_choices()
            return stream.counter.finishes[0], stream.record.replica

    async def _as_overhead(self, run: Run, only: Replica | None = None) -> Finish:
        caller, purges = run.caller, self.cache.purges
        observers = []
        if only is None:
            watch = partial(self.telemetry.watch, caller, run.prepared)
            observers = await self._in_a_thread(caller.tenant_id, watch)
        config = self.active_caller(caller.tenant_id).config
        generation = purges.current(caller.tenant_id)
        (prompt,) = purges.stamped(run.prepared, caller.tenant_id, generation).prompts
        record = RequestRecord(
            id=_request_id(),
            created=int(time.time()),
            model=run.prepared.model,
            prompt_tokens=len(prompt.token_ids),
        )
        ended = asyncio.Future[Finish]()

        def settle(output: Output) -> None:
            """Also after a cancellation, since the work was done."""
            if (finish := output.finish) is None:
                return
            del self._unbilled[output.sequence_id]
            if not ended.done():
                ended.set_result(finish)
            entry = overhead_entry(record.id, finish)
            record.status = "completed" if is_completed(finish) else "failed"
            record.output_tokens = 0
            record.cache = records.cache_use([finish], 1)
            record.timings = records.timings(0, [finish])
            self.ledger.record(entry)
            self.telemetry.metrics.finished(entry, record.timings)
            for observer in observers:
                observer.settled([finish], [as_tokens()])

        sequence_id = self.state.fleet.submit(
            tenant_id=caller.tenant_id,
            caching=prompt.caching,
            prompt=prompt.token_ids,
            sampling=prompt.choices[0],
            continues_prompt=False,
            sink=settle,
            urgency=Urgency(config.priority, -MAX_PRIORITY),  # the tenant's requests go first
            route=prompt.route,
            only=only,
        )
        self._unbilled[sequence_id] = caller.tenant_id
        for observer in observers:
            observer.admitted(record)
        return await ended

    async def _in_a_thread(self, owner_id: str, work: Callable[[], Result]) -> Result:
        return await self.threads.for_body(MAX_TENANT_BYTES).run(owner_id, work)


def _name(key: ScriptKey, caller: Caller, salt: str, token_ids: list[int]) -> str:
    """Named by its content, so that a prompt stays pinned while its script is replaced."""
    content = repr((key, salt, caller.config.tool_response_reuse, token_ids))
    return hashlib.sha256(content.encode()).hexdigest()


def _request_id() -> str:
    return f"req_{secrets.token_hex(16)}"


def _suspended() -> Refusal:
    return Refusal(Cause.SUSPENDED, "The tenant is suspended. The prompt runs once that has ended.")


def _conflict(problem: str) -> Refusal:
    return Refusal(Cause.CONFLICT, problem)
