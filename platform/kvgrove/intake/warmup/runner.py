"""Takes one prompt to the replicas: through the tenant's meter, or at the operator's expense."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from kvgrove.cluster.client import WorkerClient
from kvgrove.cluster.dispatch import Route
from kvgrove.cluster.replica import Replica
from kvgrove.intake import records
from kvgrove.intake.gateway import Gateway
from kvgrove.intake.preparation import PreparedRequest, prepare
from kvgrove.intake.records import RequestRecord
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.request import InferenceRequest
from kvgrove.intake.standing import Standing
from kvgrove.intake.validation import check_request
from kvgrove.intake.warmup.prefix import ReadChat, common_prefix, continuations
from kvgrove.intake.warmup.script import MAX_TENANT_BYTES, WarmupPrompt
from kvgrove.intake.warmup.state import PromptState
from kvgrove.intake.watching import Watch, Watcher
from kvgrove.protocol import Finish, Output
from kvgrove_radix.node import OPERATOR
from kvgrove_radix.tokens import as_tokens
from kvgrove_tenants.callers import Caller
from kvgrove_tenants.terms import Quota, Terms
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.warmups import ScriptKey

Result = TypeVar("Result")

OPERATOR_NAME = "/operator"  # in usage and metrics; no tenant's name has a slash


@dataclass(frozen=True, slots=True)
class Run:
    """A prompt that is ready for the worker."""

    state: PromptState
    caller: Caller  # whose cache gets it
    prepared: PreparedRequest

    @property
    def pin(self) -> tuple[str, str]:
        """The tenant's id and the pin's name."""
        return self.caller.tenant_id, self.prepared.prompts[0].caching.pin


class Runner:
    """Its methods raise `Refusal`."""

    def __init__(self, gateway: Gateway, read_chat: ReadChat) -> None:
        self._gateway = gateway
        self._read_chat = read_chat
        key = gateway.store.vault.operator_key
        self._operator = Caller(
            tenant_id=OPERATOR.tenant_id,
            tenant_name=OPERATOR_NAME,
            terms=Terms(),
            key_id="",
            key_quota=Quota(),
            end_user_hash_key=b"",
            prompt_hash_key=key("prompt hashes"),
        )

    def caller(self, tenant_id: str) -> Caller:
        """The empty id is the operator's."""
        directory = self._gateway.authenticator.directory
        if (caller := directory.keyless_caller(tenant_id) if tenant_id else self._operator) is None:
            raise Refusal(Cause.CANCELLED, "The tenant was deleted.")
        return caller

    def check(self, prompt: WarmupPrompt) -> None:
        """What can be told without the model."""
        next(continuations(prompt, self._operator, self._read_chat))

    async def prepare(
        self, key: ScriptKey, tenant_id: str, prompt: WarmupPrompt, state: PromptState
    ) -> Run:
        gateway, caller = self._gateway, self.caller(tenant_id)
        fleet, renderer = gateway.fleet, gateway.renderer
        context = gateway.cache.context_limit(caller)
        if not gateway.caches_prompts:
            raise _conflict("Nothing can be warmed, because prefix caching is turned off.")
        if prompt.canonical_tools:
            caller = replace(caller, terms=Terms(canonical_tools=True))

        def work() -> Run:
            chat, prefix = common_prefix(prompt, caller, self._read_chat, renderer, context)
            if not (token_ids := prefix.token_ids):
                raise _conflict("The model's template puts none of it before the next turn.")
            request = InferenceRequest(
                model=gateway.names.listed[0],
                prompts=[token_ids],
                prompt_only=True,
                cache_salt=prompt.cache_salt,
                pin=_pin_name(key, caller, prompt.cache_salt, token_ids) if prompt.pin else "",
                spellings={"prompt": "messages"},
            )
            check_request(request, fleet.info, gateway.limits)
            prepared = prepare(request, renderer, fleet.info, gateway.limits, caller, context)
            # With its messages, a later miss can be traced to the one that differs.
            described = structs.replace(
                prepared.prompts[0], rendered=prefix, conversation=chat, route=Route(is_warmup=True)
            )
            return Run(state, caller, structs.replace(prepared, prompts=[described]))

        run = await self._in_a_thread(key.owner_id, work)
        state.tokens = run.prepared.prompt_tokens
        return run

    async def compute(self, run: Run, payer: Standing | None) -> None:
        """On every replica that its tenant uses. `payer` is the tenant that asked, if one did.

        The payer is billed for one replica, and the others are overhead.
        """
        fleet, tenant_id = self._gateway.fleet, run.caller.tenant_id
        if payer is None:
            await self._gateway.cache.check_room(run.caller, run.prepared)
        finish = await (self._as_request(run, payer) if payer else self._as_overhead(run))
        run.state.computed_tokens = finish.computed_tokens
        self._check(run, finish)
        first = run.prepared.prompts[0].route.replica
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
                if failure is not None:
                    raise failure

    async def copy(self, run: Run, replica: Replica) -> None:
        """Compute it on one more replica, unless that loses its worker or the tenant."""
        client, (prompt,) = replica.connected, run.prepared.prompts
        prepared = structs.replace(run.prepared, prompts=[structs.replace(prompt, route=Route())])
        finish = await self._as_overhead(replace(run, prepared=prepared), replica)
        if client is not None and client.alive and self.is_home(run, replica):
            self._check(run, finish)

    def is_home(self, run: Run, replica: Replica) -> bool:
        return self._gateway.fleet.is_home(replica, run.caller.tenant_id)

    def _check(self, run: Run, finish: Finish) -> None:
        if finish.reason == "no_room":
            bound, advice = "pins and other tenants' reserves leave", ""
            if run.caller.tenant_id == OPERATOR.tenant_id:
                bound = "`max_pinned_fraction`, pins and reserves leave published prompts"
                advice = (
                    " A prompt that was published earlier keeps its room while tenants' entries "
                    "continue it; DELETE /admin/cache frees those."
                )
            sizes = f"{run.state.tokens} tokens, and {bound} room for {finish.room_tokens}"
            raise Refusal(Cause.TOO_LONG, f"The prompt has {sizes}.{advice}")
        if not _completed(finish):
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
        self._gateway.trace.unpinned(tenant_id, [name])
        await self._gateway.fleet.unpin(tenant_id, [name])

    async def _as_request(self, run: Run, payer: Standing) -> Finish:
        gateway = self._gateway
        with gateway.open(payer, _request_id(), time.monotonic(), 0) as ticket:
            ticket.body_read = True
            async with ticket.interruptible():
                watches = await self._watches(run, gateway.watchers)
                generation = await gateway.start(ticket, run.prepared, watches, "")
            await generation.whole_choices()
            return generation.account.finishes[0]

    async def _as_overhead(self, run: Run, only: Replica | None = None) -> Finish:
        gateway, caller, (prompt,) = self._gateway, run.caller, run.prepared.prompts
        watches = await self._watches(run, gateway.watchers if only is None else [])
        self.caller(caller.tenant_id)  # the worker must not meet a tenant again that it forgot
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
            if not ended.done():
                ended.set_result(finish)
            entry = _overhead_entry(record.id, finish)
            record.status, record.output_tokens = "completed" if _completed(finish) else "failed", 0
            record.cache, record.timings = (
                records.cache_use([finish], 1),
                records.timings(0, [finish]),
            )
            gateway.ledger.record(entry)
            gateway.metrics.finished(entry, record.timings)
            for watch in watches:
                watch.settled([finish], [as_tokens()])

        gateway.fleet.submit(
            tenant_id=caller.tenant_id,
            caching=prompt.caching,
            prompt=prompt.token_ids,
            sampling=prompt.choices[0],
            continues_prompt=False,
            sink=settle,
            route=prompt.route,
            only=only,
        )
        for watch in watches:
            watch.admitted(record)
        return await ended

    async def _watches(self, run: Run, watchers: Sequence[Watcher]) -> list[Watch]:
        caller = run.caller
        return await self._in_a_thread(
            caller.tenant_id, lambda: [watcher.watch(caller, run.prepared) for watcher in watchers]
        )

    async def _in_a_thread(self, owner_id: str, work: Callable[[], Result]) -> Result:
        return await self._gateway.lanes.for_body(MAX_TENANT_BYTES).run(owner_id, work)


def _pin_name(key: ScriptKey, caller: Caller, salt: str, token_ids: list[int]) -> str:
    """Named by its content, so that a prompt stays pinned while its script is replaced."""
    content = repr((key, salt, caller.terms.tool_response_reuse, token_ids))
    return hashlib.sha256(content.encode()).hexdigest()


def _overhead_entry(request_id: str, finish: Finish) -> UsageEntry:
    return UsageEntry(
        request_id=request_id,
        ended_at=time.time(),
        tenant_id=OPERATOR.tenant_id,
        tenant_name=OPERATOR_NAME,
        key_id="",
        end_user="",
        outcome="completed" if _completed(finish) else "failed",
        prompt_tokens=0,
        cached_tokens=0,
        computed_tokens=0,
        output_tokens=0,
        overhead_tokens=finish.forward_tokens,
        sampled_choices=0,
        quota_tokens=0,
        input_price=0.0,
        cached_input_price=0.0,
        output_price=0.0,
    )


def _completed(finish: Finish) -> bool:
    return finish.reason in ("stop", "length")


def _request_id() -> str:
    return f"req_{secrets.token_hex(16)}"


def _conflict(problem: str) -> Refusal:
    return Refusal(Cause.CONFLICT, problem)
