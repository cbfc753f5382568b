"""The gateway's life on the event loop: answer probes, load, serve, drain."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import uvicorn
from sqlalchemy import URL

from kvgrove import banner
from kvgrove.api.app import create_app
from kvgrove.cluster.client import WorkerClient
from kvgrove.cluster.process import WorkerProcess
from kvgrove.errors import StartError
from kvgrove.hub import locate_model
from kvgrove.intake.bootstrap import first_start
from kvgrove.intake.gateway import Gateway
from kvgrove.listener import BACKLOG, local_url
from kvgrove.models.config import read_config
from kvgrove.prompts.renderer import Renderer
from kvgrove.settings import Settings
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.store import TenantStore

# Longer than clients and load balancers keep an idle connection, so that they close it first and
# never send a request into one that is closing.
_KEEP_ALIVE_SECONDS = 75
# After the drain, for last bytes to reach clients that are slow to read.
_FLUSH_SECONDS = 2


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening on a signal, but probes need answers during the drain."""
        yield

    def drop_connections(self) -> None:
        """Handlers then end as for any disconnect. Cancelling them would log tracebacks."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Service:
    def __init__(
        self,
        settings: Settings,
        admin_key: str | None,
        listener: socket.socket,
        process: WorkerProcess,
    ) -> None:
        self._settings = settings
        self._admin_key = admin_key
        self._listener = listener
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[None] = self._loop.create_future()

    def request_stop(self) -> None:
        """Call it once. Safe in a signal handler."""
        self._loop.call_soon_threadsafe(self._stop.set_result, None)

    async def run(self, database: Path) -> None:
        """Returns after a requested stop. Raises StartError if the start or the worker fails."""
        url = URL.create("sqlite+aiosqlite", database=str(database)).render_as_string()
        try:
            store = await TenantStore.open(url)
            try:
                gateway = Gateway(
                    store,
                    self._settings.model_names,
                    self._admin_key,
                    caches_prompts=self._settings.enable_prefix_caching,
                )
                async with self._http(gateway):
                    await self._serve(gateway, store)
            finally:
                await store.close()
        except StoreError as error:
            raise StartError(str(error)) from error

    @contextlib.asynccontextmanager
    async def _http(self, gateway: Gateway) -> AsyncIterator[None]:
        config = uvicorn.Config(
            create_app(gateway),
            http="httptools",
            ws="none",
            backlog=BACKLOG,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3 * _FLUSH_SECONDS,
        )
        server = _HttpServer(config)
        serving = asyncio.create_task(server.serve([self._listener]))
        try:
            yield
        finally:
            server.should_exit = True
            self._loop.call_later(_FLUSH_SECONDS, server.drop_connections)
            await serving

    async def _serve(self, gateway: Gateway, store: TenantStore) -> None:
        print(f"Loading {self._settings.model}")
        loading = asyncio.create_task(self._load())
        await self._until_stopped_or(loading)
        if self._stop.done():
            loading.cancel()
            await asyncio.gather(loading, return_exceptions=True)
            return
        worker, renderer = loading.result()
        try:
            # Keys are shown only once, so they are made when nothing else can fail, and printed
            # before anything can interrupt.
            keys = await first_start(store, self._admin_key)
            gateway.attach(worker, renderer)
            print(banner.ready(self._settings, worker.info, local_url(self._listener), keys))
            gc.freeze()
            await self._serve_until_drained(gateway, worker)
        finally:
            await worker.close()

    async def _load(self) -> tuple[WorkerClient, Renderer]:
        folder = await asyncio.to_thread(locate_model, self._settings.model)
        # The worker would find the same faults, but only once it has imported torch.
        read_config(folder)
        starting = asyncio.create_task(
            WorkerClient.start(self._process, self._settings.for_engine(folder))
        )
        try:
            renderer = await asyncio.to_thread(Renderer, folder, self._settings.chat_template)
            return await starting, renderer
        except BaseException:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
            raise

    async def _serve_until_drained(self, gateway: Gateway, worker: WorkerClient) -> None:
        death = asyncio.create_task(worker.died())
        await self._until_stopped_or(death)
        gateway.begin_drain()
        seconds = self._settings.drain_seconds
        if worker.alive:
            print(f"Stopping: open requests have {seconds:g} s. A second signal exits at once.")
        await gateway.drained(seconds if worker.alive else _FLUSH_SECONDS)
        if not worker.alive:
            raise StartError(await death)
        death.cancel()

    async def _until_stopped_or(self, task: asyncio.Future[Any]) -> None:
        await asyncio.wait([task, self._stop], return_when=asyncio.FIRST_COMPLETED)
