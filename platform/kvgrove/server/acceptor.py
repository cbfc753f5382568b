"""Accepts connections, and keeps their number under a limit.

A full server goes on accepting, and closes connections of whoever has the most. If it refused
newcomers instead, one client could lock out the rest. The event loop's own server is not used,
because it does not show a connection until its TLS handshake is over.
"""

import asyncio
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from kvgrove.gateway.limits import Limits
from kvgrove.server.http_protocol import BoundedHttpProtocol
from kvgrove.server.listener import connection_capacity

# Makes a connection's protocol, from the function that it calls when the connection has closed.
NewProtocol = Callable[[Callable[[], None]], BoundedHttpProtocol]

_ACCEPTS_AT_ONCE = 64
_RETRY_SECONDS = 0.1
# Choosing what to close looks at every connection, so this share of them is closed at once.
_CLOSED_SHARE = 1 / 64
# Connections with no authenticated request are closed first, until they are down to this share.
_ANONYMOUS_SHARE = 1 / 4


class Connection:
    """An accepted socket. It has no protocol until its TLS handshake, if any, is over."""

    def __init__(self, client: socket.socket, address: str) -> None:
        self.socket = client
        self.address = address
        self.protocol: BoundedHttpProtocol | None = None

    @property
    def caller_id(self) -> str | None:
        """Whose authenticated request it is answering: a tenant's id, or empty for an admin's."""
        state = self.protocol.request_state if self.protocol else {}
        if "caller" in state:
            return str(state["caller"].tenant_id)
        return "" if "admin" in state else None

    def abort(self) -> None:
        if self.protocol is not None:
            self.protocol.abort()
            return
        with suppress(OSError):  # the client may have closed it
            self.socket.shutdown(socket.SHUT_RDWR)


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        new_protocol: NewProtocol,
        limits: Limits,
    ) -> None:
        self._listener = listener
        self._tls = tls
        self._new_protocol = new_protocol
        self._handshake_seconds = limits.stall_seconds if tls else None
        self._capacity = connection_capacity(limits.connections)
        self._connections: dict[Connection, None] = {}  # oldest first
        self._handshakes: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        """Stop listening. Connections that are open stay so."""
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def drop_connections(self) -> None:
        """Handlers then end as for any disconnect. Cancelling them would log tracebacks."""
        for connection in list(self._connections):
            connection.abort()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, (address, *_) = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of files or memory; the client waits in the backlog
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_RETRY_SECONDS, self.start)
                return
            is_full = len(self._connections) >= self._capacity
            if is_full:
                self._make_room()
            connection = Connection(client, address)
            self._connections[connection] = None
            handshake = self._loop.create_task(self._open(connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            if is_full:
                return  # the loop has yet to close the files

    async def _open(self, connection: Connection) -> None:
        forget = partial(self._forget, connection)
        protocol = self._new_protocol(forget)
        try:
            await self._loop.connect_accepted_socket(
                lambda: protocol,
                connection.socket,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_seconds,
            )
        except OSError:  # the handshake failed or timed out, and the socket is closed
            forget()
            return
        if connection in self._connections:
            connection.protocol = protocol
        else:  # it has closed meanwhile, or was chosen to
            protocol.abort()

    def _forget(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        connection.protocol = None

    def _make_room(self) -> None:
        anonymous: list[tuple[str, Connection]] = []
        authenticated: list[tuple[str, Connection]] = []
        for connection in self._connections:
            if (caller_id := connection.caller_id) is None:
                anonymous.append((connection.address, connection))
            else:
                authenticated.append((caller_id, connection))
        if len(anonymous) > _ANONYMOUS_SHARE * self._capacity:
            candidates = _largest_holders_first(anonymous[::-1])  # an address loses its oldest
        else:
            candidates = _largest_holders_first(authenticated)  # a tenant loses its newest
        for connection in candidates[: max(int(_CLOSED_SHARE * self._capacity), 1)]:
            del self._connections[connection]
            connection.abort()


def _largest_holders_first(held: Sequence[tuple[str, Connection]]) -> list[Connection]:
    """The order that evens out what the holders have. Each loses its last in `held` first."""
    counts: Counter[str] = Counter()
    ranks: dict[Connection, int] = {}
    for holder, connection in held:
        counts[holder] += 1
        ranks[connection] = counts[holder]
    return sorted(ranks, key=ranks.__getitem__)[::-1]
