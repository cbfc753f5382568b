"""Builds the gateway's parts and connects them. No other module chooses a collaborator."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from litestar.types import ASGIApp

from kvgrove.api.app import create_app
from kvgrove.api.openai.chat import read_conversation
from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.admission.queue import Queue
from kvgrove.gateway.admission.shares import UploadBudget
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.cache_admin.purges import Changes, PurgeControl
from kvgrove.gateway.cache_admin.tiers import TierControl
from kvgrove.gateway.insight.explainer import Explainer
from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.gateway.insight.recent import RecentTraffic
from kvgrove.gateway.insight.records import RecordBook
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.insight.what_if.simulator import Simulator
from kvgrove.gateway.jobs.history import HistoryPrefill
from kvgrove.gateway.jobs.warmup.files import read_scripts
from kvgrove.gateway.jobs.warmup.manager import WarmupManager
from kvgrove.gateway.jobs.warmup.runner import Runner, operator_caller
from kvgrove.gateway.jobs.warmup.script import WarmupScript
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.peers import PeerQueries
from kvgrove.gateway.preparation.grammars import GrammarWriter
from kvgrove.gateway.preparation.validation import ServedNames
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import LoadedModel, ServerState
from kvgrove.gateway.tracker import RequestTracker
from kvgrove.settings import Secrets, Settings
from kvgrove_tenants.cache.reserves import Reserves
from kvgrove_tenants.crypto.master_key import check_form, unlock
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects.sqlite import SQLite
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.erasure import erasing
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.quotas.limiter import Quotas
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.sweeping import sweeping
from kvgrove_tenants.stored.warmups import WarmupStore
from kvgrove_tenants.usage.ledger import Ledger


@dataclass(frozen=True)
class Wiring:
    """The HTTP app, and the parts that the server drives from its start to its end."""

    app: ASGIApp
    gateway: Gateway
    store: TenantStore
    directory: TenantDirectory
    responses: ResponseStore
    warmups: WarmupManager

    def begin_warming(self, model: LoadedModel) -> None:
        """Put a loaded model's workers under the cache's rules, and have each of them warmed."""
        self.gateway.state.begin_warming(model)
        self.gateway.cache.start()
        model.fleet.supervise(self.warmups.repeat)


def limits_for(settings: Settings) -> Limits:
    return Limits(
        connections=settings.max_connections,
        queued_requests=settings.max_queued_requests,
        deadline_seconds=settings.request_deadline_seconds,
        stored_response_bytes=int(settings.max_stored_responses_gb * 2**30),
    )


def reserves_for(settings: Settings, state: ServerState) -> Reserves:
    """The store's check that tenants' reserves, dedicated workers and blending fit the model."""

    def dedicated_obstacle(dedicated: int, added: int) -> str:
        if dedicated + added > settings.max_dedicated_workers:
            return f"--max-dedicated-workers is {settings.max_dedicated_workers}"
        return state.fleet.obstacle(dedicated, added)

    def blending_obstacle() -> str:
        if not state.is_loaded or state.fleet.info.state is None:
            return ""
        return (
            "this model keeps a recurrent state or a sliding window, which cannot be put together "
            "from pieces of other prompts"
        )

    def margin_tokens() -> int:
        size = state.fleet.info.state
        return 0 if size is None else (size.largest_snapshot_pages - 1) * size.page_tokens

    def pool_tokens() -> int:
        return state.fleet.info.capacity_tokens

    return Reserves(pool_tokens, dedicated_obstacle, blending_obstacle, margin_tokens)


async def open_gateway(
    settings: Settings, secrets: Secrets, limits: Limits, opened: AsyncExitStack
) -> Wiring:
    """Open the database and start all that needs no model.

    However serving ends, `opened` writes out the ledger before it closes the database.
    """
    scripts = await asyncio.to_thread(read_scripts, [str(each) for each in settings.warmup])
    check_form(secrets.master_key, settings.master_key_file)
    database = await Database.connect(settings.database_url or SQLite(settings.database_file))
    opened.push_async_callback(database.close)
    print(f"Opening the database {database.location}")
    had_key = secrets.master_key or settings.master_key_file.exists()
    vault = await unlock(database, secrets.master_key, settings.master_key_file)
    if not had_key:
        print(
            f"Made the master key {settings.master_key_file}. Keep a copy elsewhere: no "
            "server starts on this database without it."
        )
    state = ServerState()
    store = TenantStore(database, vault, reserves=reserves_for(settings, state))
    peers = PeerGroup(database, vault.operator_key("gateway calls"))
    await opened.enter_async_context(peers.running())
    authenticator = Authenticator(store, secrets.admin_key, data_dir=settings.data_dir)
    has_tenant = authenticator.directory.has_tenant
    ledger = Ledger(database, settings.data_dir.absolute(), peers.id, tenant_exists=has_tenant)
    await ledger.start()
    opened.push_async_callback(ledger.close)
    await authenticator.start()
    opened.push_async_callback(authenticator.close)
    wiring = wire(settings, limits, state, store, authenticator, ledger, peers, scripts)
    wiring.warmups.check_files()
    await opened.enter_async_context(sweeping(wiring.responses, authenticator.directory))
    await opened.enter_async_context(erasing(database, store.tenants.deleted))
    await opened.enter_async_context(wiring.gateway.metering.quotas.running())
    return wiring


def wire(
    settings: Settings,
    limits: Limits,
    state: ServerState,
    store: TenantStore,
    authenticator: Authenticator,
    ledger: Ledger,
    peers: PeerGroup,
    scripts: Sequence[WarmupScript],
) -> Wiring:
    """Build everything above the tenant store. It does no I/O and starts no task."""
    directory = authenticator.directory

    def forget_tokens(tenant_id: str | None) -> None:
        if state.is_loaded:
            state.model.renderer.forget(tenant_id)

    def send_purges(changes: Changes) -> None:
        history.purged(changes)
        state.fleet.sync_purges(changes, directory.log_position)

    deployment = settings.ray_deployment if settings.ray_address else None
    metrics = Metrics(tenant_exists=directory.has_tenant, ray_deployment=deployment)
    explainer = Explainer(metrics.registry, settings.enable_prefix_caching, forget_tokens)
    trace_bytes = settings.trace_mb * 2**20 if settings.enable_prefix_caching else 0
    trace = TraceRecorder(trace_bytes, settings.block_size)
    observers = (explainer, trace)  # the explainer completes the record that others read
    records = RecordBook(limits.records_per_tenant)
    telemetry = Telemetry(metrics, RecentTraffic(), records, observers)

    tiers = TierControl(directory, has_disk=settings.disk_cache_gb > 0)
    purges = PurgeControl(store, directory, tiers, observers, forget_tokens, send_purges, settings)
    cache = CacheManager(state, directory, tiers, purges, settings)

    names = ServedNames(settings.model_names, limits.model_name_chars)
    tracker = RequestTracker(UploadBudget(limits), telemetry)
    threads = ThreadPools(limits.small_body_bytes)
    metering = Metering(Quotas(ledger, peers), ledger, state)
    prefills_history = settings.enable_history_prefill and settings.enable_prefix_caching
    history = HistoryPrefill(
        state, cache, threads, ledger, metrics, trace, is_enabled=prefills_history
    )
    gateway = Gateway(
        limits=limits,
        state=state,
        names=names,
        tracker=tracker,
        threads=threads,
        grammars=GrammarWriter(limits),
        cache=cache,
        metering=metering,
        queue=Queue(limits),
        telemetry=telemetry,
        history=history,
    )
    runner = Runner(
        gateway=gateway,
        limits=limits,
        state=state,
        directory=directory,
        threads=threads,
        cache=cache,
        ledger=ledger,
        telemetry=telemetry,
        trace=trace,
        model_name=names.listed[0],
        operator=operator_caller(store.vault),
        read_chat=partial(read_conversation, limits),
    )
    script_store = WarmupStore(store.log, store.vault)
    warmups = WarmupManager(runner, script_store, store.database, directory, metering, scripts)
    responses = ResponseStore(store.database, total_bytes=limits.stored_response_bytes)
    peer_queries = PeerQueries(peers, records, tracker, cache)

    peer_queries.register_handlers()
    directory.subscribe_to_deletions(tracker.cancel_tenant)
    directory.subscribe_to_deletions(telemetry.forget)

    for_inference = [gateway, state, names, threads, metering, responses]
    for_tenants = [store, authenticator, directory, ledger]
    for_the_cache = [cache, warmups, explainer, trace, Simulator()]
    for_monitoring = [telemetry, tracker, peer_queries]
    parts = [*for_inference, *for_tenants, *for_the_cache, *for_monitoring]
    app = create_app(limits, parts, settings.allowed_origins)
    return Wiring(app, gateway, store, directory, responses, warmups)
