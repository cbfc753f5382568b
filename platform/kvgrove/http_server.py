"""uvicorn, on a socket that already listens and under the service's own signals."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn

from kvgrove.listener import BACKLOG
from kvgrove.opening import OpeningApp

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


@contextlib.asynccontextmanager
async def serving_http(listener: socket.socket, tls: dict[str, Any]) -> AsyncIterator[OpeningApp]:
    app = OpeningApp()
    config = uvicorn.Config(
        app,
        lifespan="off",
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
        **tls,
    )
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield app
    finally:
        server.should_exit = True
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, server.drop_connections)
        await serving
