"""The door to the workers: checks, prepares and admits requests, and closes for a drain."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.account import Account
from kvgrove.gateway.admission.lanes import Lanes
from kvgrove.gateway.admission.queue import Place, Queue
from kvgrove.gateway.admission.request_metering import metered_refusal
from kvgrove.gateway.admission.reserving import reserve
from kvgrove.gateway.admission.uploads import Upload, UploadBudget
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.cache_admin.control import CacheControl
from kvgrove.gateway.caller_ref import Standing
from kvgrove.gateway.generation import Generation
from kvgrove.gateway.insight.explainer import Explainer
from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.gateway.insight.recent import RecentTraffic
from kvgrove.gateway.insight.records import RecordBook, RequestRecord
from kvgrove.gateway.insight.rejections import Rejections
from kvgrove.gateway.insight.watching import Watch, Watcher
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.insight.what_if.simulator import Simulator
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.open_requests import Everywhere
from kvgrove.gateway.preparation.grammars import GrammarWriter, needs_grammar
from kvgrove.gateway.preparation.prepare import PreparedRequest, prepare
from kvgrove.gateway.preparation.served_names import ServedNames
from kvgrove.gateway.preparation.validation import check_request
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.ticket import Ticket
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Urgency
from kvgrove.settings import Settings
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.directory.terms import MAX_PRIORITY
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.claim import end_user_hash
from kvgrove_tenants.usage.ledger import Ledger

if TYPE_CHECKING:
    from kvgrove.gateway.jobs.warmup.keeper import Warmups

Extra = TypeVar("Extra")
_HELD_BYTES_PER_TOKEN = 8


class Gateway:
    warmups: "Warmups"  # they go through this door themselves, so the service adds them

    def __init__(
        self,
        store: TenantStore,
        authenticator: Authenticator,
        ledger: Ledger,
        settings: Settings,
        limits: Limits | None = None,
        *,
        peers: PeerGroup | None = None,
    ) -> None:
        """`limits` stand in for the defaults, and for those that `settings` give.

        Without `peers`, the gateway has a group of its own, which is alone until it runs.
        """
        self.caches_prompts = caches_prompts = settings.enable_prefix_caching
        self.store = store
        self.authenticator = authenticator
        self.ledger = ledger
        self.metrics = Metrics(
            tenant_exists=authenticator.directory.has_tenant,
            ray_deployment=settings.ray_deployment if settings.ray_address else None,
        )
        self.recent = RecentTraffic()
        self.rejections = Rejections(self.metrics, self.recent)
        self.limits = limits or Limits(
            queued_requests=settings.max_queued_requests,
            deadline_seconds=settings.request_deadline_seconds,
            stored_response_bytes=int(settings.max_stored_responses_gb * 2**30),
        )
        self.names = ServedNames(settings.model_names, self.limits.model_name_chars)
        self.records = RecordBook(self.limits.records_per_tenant)
        self.tickets: dict[str, Ticket] = {}  # by request id, oldest first
        self.explainer = Explainer(self.metrics.registry, caches_prompts, self._forget_tokens)
        self.trace = TraceRecorder(settings.trace_mb * 2**20 * caches_prompts, settings.block_size)
        self.simulator = Simulator()
        # The explainer is first, since it completes the record that others read.
        self.watchers: list[Watcher] = [self.explainer, self.trace]
        self.cache = CacheControl(
            store, authenticator.directory, self.watchers, self._forget_tokens, settings
        )
        self.peers = peers or PeerGroup(store.database, store.vault.operator_key("gateway calls"))
        self.quotas = Quotas(ledger, self.peers)
        self.everywhere = Everywhere(self.peers.rpc, self.records, self.tickets, self.cache)
        self.warming = False  # while it is set, requests are refused as loading
        self.started_at = int(time.time())
        self._uploads = UploadBudget(self.limits)
        self.lanes = Lanes(self.limits.small_body_bytes)
        self._grammars = GrammarWriter(self.limits)
        self._queue = Queue(self.limits)
        self._renderer: Renderer | None = None  # it comes with the fleet
        self._draining = False
        self._unsettled: dict[str, Generation] = {}  # these may outlive their tickets
        self._request_ended = asyncio.Event()
        authenticator.directory.on_tenant_deleted = self._forget_tenant

    @property
    def fleet(self) -> Fleet:
        return self.cache.fleet

    @property
    def renderer(self) -> Renderer:
        self.cache.require_worker()
        assert self._renderer is not None
        return self._renderer

    def attach(self, fleet: Fleet, renderer: Renderer) -> None:
        """Begin to serve. Until now, all that needs the model is refused as loading."""
        self.cache.attach(fleet)
        self._renderer = renderer
        fleet.supervise()

    def begin_drain(self) -> None:
        """Take no new requests. Those that are open carry on."""
        self._draining = True

    async def drained(self, timeout_seconds: float) -> None:
        """Wait for open requests, then fail those that are left. All usage is then recorded."""
        await self._until(lambda: not self.tickets and not self._unsettled, timeout_seconds)
        for ticket in list(self.tickets.values()):
            problem = "The server shut down before the reply was complete."
            ticket.abort(Refusal(Cause.DRAINING, problem))
        await self._until(lambda: not self._unsettled, self.limits.last_step_seconds)
        for generation in list(self._unsettled.values()):
            generation.settle()

    def _forget_tenant(self, tenant_id: str) -> None:
        """Cancel a deleted tenant's work, and drop its records. What ran is billed."""
        for ticket in list(self.tickets.values()):
            if ticket.caller.tenant_id == tenant_id:
                ticket.abort(Refusal(Cause.CANCELLED, "The tenant was deleted."))
        self.records.forget(tenant_id)
        self.metrics.forget(tenant_id)
        for watcher in self.watchers:
            watcher.forget(tenant_id)

    def check_health(self) -> None:
        """Raise the `Refusal` that a new request would get for the server's state."""
        self.check_running()
        if (problem := self.ledger.problem) is not None:
            raise Refusal(Cause.STORE_FAILED, problem)

    def check_running(self) -> None:
        """`check_health` for a call that records no usage."""
        if self._draining:
            raise Refusal(Cause.DRAINING, "The server is shutting down and takes no new requests.")
        self.cache.require_worker()
        if self.warming:
            raise Refusal(Cause.LOADING, "The cache is being warmed. Try again shortly.")

    def check_ready(self) -> None:
        """For load balancers. A request that comes all the same waits for a replica."""
        self.check_health()
        if not self.fleet.serving:
            problem = "No model worker is running. The server's log has the cause."
            raise Refusal(Cause.ENGINE_FAILED, problem)

    @contextmanager
    def open(
        self, standing: Standing, request_id: str, received_at: float, declared_bytes: int
    ) -> Iterator[Ticket]:
        """Take a request whose body is still to come. Leaving the block cancels what still runs."""
        self.check_health()
        caller = standing.require()
        if declared_bytes > self.limits.small_body_bytes:
            # A small body is cheap to check, and so hears first of its own faults and its quota.
            best = Urgency(caller.terms.priority, MAX_PRIORITY)
            self._queue.check_room(Place(caller.tenant_id, best, 1, 1, lambda refusal: None))
        upload = Upload(self._uploads, caller.tenant_id, declared_bytes)
        on_abort = partial(self.rejections.count, caller.tenant_id)
        ticket = self.tickets[request_id] = Ticket(
            request_id,
            standing,
            received_at,
            upload,
            on_abort,
            self.cache.purges.current(caller.tenant_id),
        )
        try:
            ticket.shorten_deadline(self.limits.deadline_seconds)
            yield ticket
        finally:
            ticket.close()
            del self.tickets[request_id]
            self._request_ended.set()

    async def admit(
        self,
        ticket: Ticket,
        body_bytes: int,
        translate: Callable[[], tuple[InferenceRequest, Extra]],
    ) -> tuple[Generation, Extra]:
        """Validate, check the context, reserve quota and enter the queue, or raise `Refusal`.

        `translate` decodes the body, and is called in a thread. A large body and a grammar are
        costly, so work on them needs a request left in the quotas, and a refusal takes it.
        """
        fleet, renderer = self.fleet, self.renderer
        caller, loop = ticket.standing.require(), asyncio.get_running_loop()
        context = self.cache.context_limit(caller)

        def check_and_prepare() -> tuple[PreparedRequest, list[Watch], str, Extra]:
            request, extra = translate()
            self.names.check(request.model)
            check_request(request, fleet.info, self.limits)
            if request.deadline_seconds is not None:
                loop.call_soon_threadsafe(ticket.shorten_deadline, request.deadline_seconds)
            prepared = prepare(request, renderer, fleet.info, self.limits, caller, context)
            for each in prepared.prompts:
                fleet.plan_route(each.route, caller.tenant_id, each.caching, each.token_ids)
            watches = [watcher.watch(caller, prepared) for watcher in self.watchers]
            return prepared, watches, end_user_hash(caller, request.end_user), extra

        is_small = body_bytes <= self.limits.small_body_bytes
        meter = partial(metered_refusal, self.quotas, ticket.standing)
        lane = self.lanes.for_body(body_bytes)
        try:
            async with AsyncExitStack() as metering:
                async with ticket.interruptible():
                    if not is_small:
                        await metering.enter_async_context(meter())
                    prepared, watches, end_user, extra = await lane.run(
                        caller.tenant_id, check_and_prepare
                    )
                    if is_small and needs_grammar(prepared):
                        await metering.enter_async_context(meter())
                    prepared = await self._grammars.add_to(prepared, caller)
                if body_bytes <= self.limits.large_body_bytes:
                    # An end user who is past its own quota must not use up its tenant's.
                    await metering.aclose()
                async with ticket.interruptible():
                    return await self.start(ticket, prepared, watches, end_user, body_bytes), extra
        finally:
            ticket.upload.release()

    async def start(
        self,
        ticket: Ticket,
        prepared: PreparedRequest,
        watches: list[Watch],
        end_user: str,
        body_bytes: int = 0,
    ) -> Generation:
        """The rest of `admit`, once a request is prepared."""
        fleet = self.fleet
        await self.cache.check_room(ticket.caller, prepared)
        caller, reservation, cached_tokens = await reserve(
            self.quotas, fleet, ticket.standing, end_user, prepared
        )
        try:
            ticket.raise_if_aborted()
            choices = len(prepared.prompts) * prepared.choices_per_prompt
            # Text that the template does not print, such as old reasoning, is held too.
            tokens = max(prepared.submitted_tokens, body_bytes // _HELD_BYTES_PER_TOKEN)
            urgency = Urgency(caller.terms.priority, prepared.priority, ticket.left_seconds)
            self._queue.enter(
                place := Place(caller.tenant_id, urgency, choices, tokens, ticket.abort)
            )
        except Refusal:
            reservation.withdraw()
            raise
        prepared = self.cache.purges.stamped(prepared, caller.tenant_id, ticket.purge_generation)
        record = RequestRecord(
            id=ticket.id,
            created=int(time.time()),
            model=prepared.model,
            prompt_tokens=prepared.prompt_tokens,
            max_tokens_clamped_to=prepared.clamped_to_tokens,
        )
        account = Account(
            caller=caller,
            standing=ticket.standing,
            end_user=end_user,
            record=record,
            prompt_tokens=[len(prompt.token_ids) for prompt in prepared.prompts],
            expected_cached_tokens=cached_tokens,
            choices_per_prompt=prepared.choices_per_prompt,
            prepare_ms=(time.monotonic() - ticket.received_at) * 1000,
            reservation=reservation,
            rates=self.quotas.rates(caller, end_user),
            leave_queue=partial(self._queue.leave, place),
            quotas=self.quotas,
            ledger=self.ledger,
            metrics=self.metrics,
            recent=self.recent,
            watches=watches,
            on_settled=partial(self._settled, ticket.id),
        )
        self.records.add(caller.tenant_id, record)
        for watch in watches:
            watch.admitted(record)
        generation = Generation(
            fleet, prepared, account, urgency, caches_prompts=self.caches_prompts
        )
        ticket.generation = self._unsettled[ticket.id] = generation
        return generation

    def _forget_tokens(self, tenant_id: str | None) -> None:
        if self._renderer is not None:
            self._renderer.forget(tenant_id)

    def _settled(self, request_id: str) -> None:
        del self._unsettled[request_id]
        self._request_ended.set()

    async def _until(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not condition():
                    self._request_ended.clear()
                    await self._request_ended.wait()
