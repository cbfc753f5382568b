"""uvicorn, on a socket that already listens and under the service's own signals."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import uvicorn
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from kvgrove.api.http.context import speaks_anthropic, with_request_ids
from kvgrove.api.http.errors import anthropic_error_body, error_body
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.server.acceptor import Acceptor
from kvgrove.server.http_protocol import BoundedHttpProtocol

# After the drain, for last bytes to reach clients that are slow to read.
_FLUSH_SECONDS = 2


class StartupSwitch:
    """An ASGI app that answers probes until `switch_to` gives it the real one.

    Checking and migrating the database can take minutes, and a supervisor would kill a server
    whose /live did not answer.
    """

    def __init__(self) -> None:
        self._app: ASGIApp = _while_opening

    def switch_to(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


@with_request_ids
async def _while_opening(scope: Scope, receive: Receive, send: Send) -> None:
    await _answer(scope)(scope, receive, send)


def _answer(scope: Scope) -> ASGIApp:
    if scope["path"] == "/live":
        return ASGIResponse(body=b'{"status":"live"}')
    refusal = Refusal(Cause.LOADING, "The server is opening its database.")
    if speaks_anthropic(scope):
        body = anthropic_error_body(refusal, scope["state"]["request_id"])
    else:
        body = error_body(refusal)
    return ASGIResponse(body=body, status_code=503, headers={"retry-after": "1"})


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening on a signal, but probes need answers during the drain."""
        yield


@contextlib.asynccontextmanager
async def serving_http(
    listener: socket.socket, tls: dict[str, Any], limits: Limits
) -> AsyncIterator[StartupSwitch]:
    app = StartupSwitch()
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
