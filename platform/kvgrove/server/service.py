"""The gateway's life on the event loop: answer probes, load, serve, drain."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from kvgrove.api.app import create_app
from kvgrove.api.http.calls import Observer, log_call, observed
from kvgrove.api.tenant.warmups import read_chat
from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.link import Launcher
from kvgrove.errors import StartError
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.bootstrap import first_start
from kvgrove.gateway.jobs.warmup.files import read_scripts
from kvgrove.gateway.jobs.warmup.keeper import Warmups
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.service import Gateway
from kvgrove.models.config import read_config
from kvgrove.models.folder.hub import locate_model
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.models.sharding import check_size
from kvgrove.prompts.renderer import Renderer
from kvgrove.server import banner
from kvgrove.server.http_server import serving_http
from kvgrove.server.listener import local_url
from kvgrove.settings import Secrets, Settings
from kvgrove_tenants.crypto.master_key import check_form, unlock
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects.sqlite import SQLite
from kvgrove_tenants.directory.erasure import erasing
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.sweeping import sweeping
from kvgrove_tenants.usage.ledger import Ledger

T = TypeVar("T")


class Service:
    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        listener: socket.socket,
        launcher: Launcher,
        tls: dict[str, Any],
    ) -> None:
        self._tls = tls
        self._settings = settings
        self._secrets = secrets
        self._listener = listener
        self._launcher = launcher
        self._loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[None] = self._loop.create_future()

    def request_stop(self) -> None:
        """Call it once. Safe in a signal handler."""
        self._loop.call_soon_threadsafe(self._stop.set_result, None)

    async def run(self) -> None:
        """Returns after a requested stop. Raises StartError if the start fails or usage is lost."""
        limits = Limits(connections=self._settings.max_connections)
        try:
            async with (
                contextlib.AsyncExitStack() as opened,
                serving_http(self._listener, self._tls, limits) as http,
            ):
                observers = self._open_observers(opened)
                gateway = await self._unless_stopped(self._open_gateway(opened))
                if gateway is not None:
                    http.app = observed(create_app(gateway), gateway.records, observers)
                    await self._serve(gateway)
        except StoreError as error:
            raise StartError(str(error)) from error

    def _open_observers(self, opened: contextlib.AsyncExitStack) -> list[Observer]:
        settings = self._settings
        wanted = settings.enable_log_requests
        logs_calls = settings.log_format == "json" if wanted is None else wanted
        observers: list[Observer] = [log_call] if logs_calls else []
        if settings.otlp_traces_endpoint is not None:
            try:
                from kvgrove.api.http.spans import Spans
            except ModuleNotFoundError:
                raise StartError(
                    '--otlp-traces-endpoint needs the otel extra: pip install ".[otel]"'
                ) from None
            observers.append(spans := Spans(settings.otlp_traces_endpoint))
            opened.push_async_callback(asyncio.to_thread, spans.close)
        return observers

    async def _open_gateway(self, opened: contextlib.AsyncExitStack) -> Gateway:
        """However serving ends, `opened` writes out the ledger before it closes the database."""
        settings = self._settings
        scripts = await asyncio.to_thread(read_scripts, [str(each) for each in settings.warmup])
        check_form(self._secrets.master_key, settings.master_key_file)
        database = await Database.connect(settings.database_url or SQLite(settings.database_file))
        opened.push_async_callback(database.close)
        print(f"Opening the database {database.location}")
        had_key = self._secrets.master_key or settings.master_key_file.exists()
        vault = await unlock(database, self._secrets.master_key, settings.master_key_file)
        if not had_key:
            print(
                f"Made the master key {settings.master_key_file}. Keep a copy elsewhere: no "
                "server starts on this database without it."
            )
        store = TenantStore(database, vault)
        peers = PeerGroup(database, vault.operator_key("gateway calls"))
        await opened.enter_async_context(peers.running())
        authenticator = Authenticator(store, self._secrets.admin_key, data_dir=settings.data_dir)
        has_tenant = authenticator.directory.has_tenant
        ledger = Ledger(database, settings.data_dir.absolute(), peers.id, tenant_exists=has_tenant)
        await ledger.start()
        opened.push_async_callback(ledger.close)
        await authenticator.start()
        opened.push_async_callback(authenticator.close)
        responses = ResponseStore(database, total_bytes=settings.max_stored_responses_gb * 2**30)
        await opened.enter_async_context(sweeping(responses, authenticator.directory))
        await opened.enter_async_context(erasing(database, store.tenants.deleted))
        gateway = Gateway(store, authenticator, ledger, settings, peers=peers)
        gateway.warmups = Warmups(gateway, partial(read_chat, gateway.limits), scripts)
        await opened.enter_async_context(gateway.quotas.running())
        return gateway

    async def _serve(self, gateway: Gateway) -> None:
        print(f"Loading {self._settings.model}")
        if (loaded := await self._unless_stopped(self._load(gateway))) is None:
            return
        fleet, renderer = loaded
        try:
            # Keys are shown only once, so they are printed before anything can interrupt. They
            # come before the warmup, which may name the first tenant.
            keys = await first_start(gateway.store, self._secrets.admin_key)
            url = local_url(self._listener, secure=bool(self._tls))
            print(banner.loaded(self._settings, fleet.info, url, keys))
            gateway.warming = True
            fleet.warm = gateway.warmups.repeat
            gateway.attach(fleet, renderer)
            await self._unless_stopped(self._warm(gateway, fleet))
            if not self._stop.done():
                gateway.warming = False
                print(banner.ready(url))
            gc.freeze()
            await self._serve_until_drained(gateway)
        finally:
            await gateway.warmups.close()
            await fleet.close()

    async def _warm(self, gateway: Gateway, fleet: Fleet) -> None:
        await fleet.ready()
        await gateway.warmups.start(print)
        # A slow worker is shown as it last answered, which must not be from before its warmup.
        await asyncio.gather(*(each.tally.refresh(each.connected) for each in fleet.replicas))

    async def _load(self, gateway: Gateway) -> tuple[Fleet, Renderer]:
        ranks = self._settings.tensor_parallel_size
        folder = await asyncio.to_thread(locate_model, self._settings.model, ranks)
        # The worker would find the same faults, but only once it has imported torch.
        check_size(read_config(folder), ranks)
        hash_key = gateway.store.vault.operator_key("page hashes")
        expected = CheckpointHash(folder)
        renderer = await asyncio.to_thread(Renderer, folder, self._settings.chat_template)
        settings = self._settings.for_engine(folder)
        settings = replace(settings, hash_key=hash_key, end_token_ids=renderer.end_token_ids)
        fleet = Fleet(self._launcher, settings, expected.result, self._settings.routing_policy)
        try:
            await fleet.start()
        except BaseException:
            await fleet.close()
            raise
        return fleet, renderer

    async def _serve_until_drained(self, gateway: Gateway) -> None:
        await self._stop
        gateway.begin_drain()
        seconds = self._settings.drain_seconds
        print(f"Stopping: open requests have {seconds:g} s. A second signal exits at once.")
        await gateway.drained(seconds)

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self._stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._stop.done():
            return task.result()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return None
