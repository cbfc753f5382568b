"""The gateway's life on the event loop: answer probes, load, serve, drain."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from kvgrove.api.http.calls import CallObserver, log_call, observed
from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.link import Launcher
from kvgrove.errors import StartError
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import LoadedModel
from kvgrove.models.config import read_config
from kvgrove.models.folder.hub import locate_model
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.models.sharding import check_size
from kvgrove.prompts.renderer import Renderer
from kvgrove.server import banner
from kvgrove.server.http_server import serving_http
from kvgrove.server.listener import local_url
from kvgrove.server.wiring import Wiring, limits_for, open_gateway
from kvgrove.settings import Secrets, Settings
from kvgrove.system.cache_folders import erase_unlocked
from kvgrove_tenants.directory.store import FirstKeys, TenantStore
from kvgrove_tenants.errors import StoreError

T = TypeVar("T")


async def first_start(store: TenantStore, admin_key: str | None) -> FirstKeys:
    """Make the keys that a new server lacks, all or none, and return them for printing.

    An operator who supplies `admin_key` provisions tenants too, so then nothing is made.
    """
    if admin_key:
        return FirstKeys()
    return await store.ensure_admin_key(first_tenant="default")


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
        """Begin the drain. Call it once. Safe in a signal handler."""
        self._loop.call_soon_threadsafe(self._stop.set_result, None)

    async def run(self) -> None:
        """Returns after a requested stop. Raises StartError if the start fails or usage is lost."""
        limits = limits_for(self._settings)
        try:
            async with (
                contextlib.AsyncExitStack() as opened,
                serving_http(self._listener, self._tls, limits) as http,
            ):
                observers = self._open_observers(opened)
                opening = open_gateway(self._settings, self._secrets, limits, opened)
                if (wiring := await self._unless_stopped(opening)) is not None:
                    records = wiring.gateway.telemetry.records
                    http.switch_to(observed(wiring.app, records, observers))
                    await self._serve(wiring)
        except StoreError as error:
            raise StartError(str(error)) from error

    def _open_observers(self, opened: contextlib.AsyncExitStack) -> list[CallObserver]:
        settings = self._settings
        wanted = settings.enable_log_requests
        logs_calls = settings.log_format == "json" if wanted is None else wanted
        observers: list[CallObserver] = [log_call] if logs_calls else []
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

    async def _serve(self, wiring: Wiring) -> None:
        print(f"Loading {self._settings.model}")
        if (model := await self._unless_stopped(self._load(wiring.store))) is None:
            return
        try:
            # Keys are shown only once, so they are printed before anything can interrupt. They
            # come before the warmup, which may name the first tenant.
            keys = await first_start(wiring.store, self._secrets.admin_key)
            url = local_url(self._listener, secure=bool(self._tls))
            print(banner.loaded(self._settings, model.fleet.info, url, keys))
            if note := banner.tenants_without_limits(wiring.directory):
                print(note)
            wiring.begin_warming(model)
            await self._unless_stopped(self._warm(wiring, model.fleet))
            if not self._stop.done():
                wiring.gateway.state.begin_serving()
                print(banner.ready(url))
            gc.freeze()
            await self._serve_until_drained(wiring.gateway)
        finally:
            await wiring.warmups.close()
            await model.fleet.close()

    async def _warm(self, wiring: Wiring, fleet: Fleet) -> None:
        await fleet.ready()
        await wiring.warmups.start(print)
        # A slow worker is shown as it last answered, which must not be from before its warmup.
        await asyncio.gather(*(each.stats.refresh(each.connected) for each in fleet.replicas))

    async def _load(self, store: TenantStore) -> LoadedModel:
        ranks = self._settings.tensor_parallel_size
        folder = await asyncio.to_thread(locate_model, self._settings.model, ranks)
        # The worker would find the same faults, but only once it has imported torch.
        check_size(read_config(folder), ranks)
        hash_key = store.vault.operator_key("page hashes")
        expected = CheckpointHash(folder)
        renderer = await asyncio.to_thread(Renderer, folder, self._settings.chat_template)
        settings = self._settings.for_engine(folder)
        settings = replace(settings, hash_key=hash_key, end_token_ids=renderer.end_token_ids)
        fleet = Fleet(self._launcher, settings, expected.result, self._settings.routing_policy)
        try:
            await fleet.start()
            if not self._settings.disk_cache_gb:
                # No worker looks after an earlier run's files, so no purge would erase them.
                await asyncio.to_thread(erase_unlocked, self._settings.disk_cache_path)
        except BaseException:
            await fleet.close()
            raise
        return LoadedModel(fleet, renderer)

    async def _serve_until_drained(self, gateway: Gateway) -> None:
        await self._stop
        gateway.state.begin_drain()
        seconds = self._settings.drain_seconds
        print(f"Stopping: open requests have {seconds:g} s. A second signal exits at once.")
        await gateway.tracker.drain(seconds, gateway.limits.last_step_seconds)

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self._stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._stop.done():
            return task.result()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return None
