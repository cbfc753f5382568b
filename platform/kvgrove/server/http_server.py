"""uvicorn, on a socket that already listens and under the service's own signals."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import uvicorn

from kvgrove.gateway.limits import Limits
from kvgrove.server.acceptor import Acceptor
from kvgrove.server.http_protocol import BoundedHttpProtocol
from kvgrove.server.startup_app import OpeningApp

# After the drain, for last bytes to reach clients that are slow to read.
_FLUSH_SECONDS = 2


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening on a signal, but probes need answers during the drain."""
        yield


@contextlib.asynccontextmanager
async def serving_http(
    listener: socket.socket, tls: dict[str, Any], limits: Limits
) -> AsyncIterator[OpeningApp]:
    app = OpeningApp()
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",  # anyone could fill the log with warnings of malformed requests
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.idle_seconds,
        timeout_graceful_shutdown=3 * _FLUSH_SECONDS,
        **tls,
    )
    config.load()
    server = _HttpServer(config)
    new_protocol = partial(BoundedHttpProtocol, config, server.server_state, limits)
    acceptor = Acceptor(listener, config.ssl, new_protocol, limits)
    serving = asyncio.create_task(server.serve(sockets=[]))
    acceptor.start()
    try:
        yield app
    finally:
        acceptor.close()
        server.should_exit = True
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, acceptor.drop_connections)
        await serving
