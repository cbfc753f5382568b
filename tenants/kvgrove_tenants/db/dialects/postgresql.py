"""PostgreSQL, through psycopg and libpq: one database for the gateways of many machines.

Transactions leave no state in their session, so they also work through a pooler such as PgBouncer.
"""

import asyncio
import logging
import os
import select
import socket
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Final

import psycopg
from sqlalchemy import Connection, event, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from kvgrove_tenants.db.dialects.postgresql_url import parse_url, with_host_first

logger = logging.getLogger(__name__)

# Every release must take the same lock. The server frees it if its holder freezes or is cut off.
_EXCLUDE_WRITERS = text(
    "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), "
    f"pg_advisory_xact_lock({int.from_bytes(b'kvgrove')})"
)
# Triggers on the tables `audit` and `topics` notify this channel.
_LISTEN = "LISTEN kvgrove"
# Firewalls forget idle connections without telling either end.
_RECYCLE_SECONDS = 240
_KEEPALIVE_SECONDS = 1.0
_KEEPALIVE_TIMEOUT_SECONDS = 3.0


class _Connection(psycopg.AsyncConnection[Any]):
    """A connection that closes itself when the server does not answer in time."""

    timeout_seconds: float
    opened_at: float

    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await super().wait(*args, **kwargs)
        except TimeoutError:
            await self.close()
            raise psycopg.OperationalError("it did not answer in time") from None

    async def cancel_safe(self, *, timeout: float = 0) -> None:
        """Close the connection.

        A request to cancel would wait for a server that has stopped answering.
        """
        with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    @property
    def was_closed_by_server(self) -> bool:
        """Whether an idle connection has been closed. Unlike a ping, this check cannot hang."""
        if self.closed:
            return True
        poller = select.poll()
        poller.register(self.fileno(), select.POLLIN)
        return bool(poller.poll(0))

    @property
    def is_read_only(self) -> bool:
        """Whether the server last reported itself read-only.

        PostgreSQL reports it from version 14 on.
        """
        settings = ("default_transaction_read_only", "in_hot_standby")
        return any(self.info.parameter_status(name) == "on" for name in settings)


class PostgreSQL:
    dialect: Final = "postgresql"

    def __init__(self, url: str) -> None:
        self._parameters, self._shown = parse_url(url)
        self._listener_lost_at = 0.0

    def __str__(self) -> str:
        return self._shown

    def prepare(self, timeout_seconds: float) -> ExitStack:
        """Do nothing: the server manages its own files."""
        return ExitStack()

    def compact(self, timeout_seconds: float) -> None:
        """Do nothing: the server reuses the space by itself."""

    def engine(self, timeout_seconds: float, *, migrates: bool = False) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=partial(self._connect, timeout_seconds),
            pool_timeout=timeout_seconds,
            pool_recycle=_RECYCLE_SECONDS,
            hide_parameters=True,
            use_native_hstore=False,
        )
        event.listen(engine.sync_engine, "checkout", self._replace_if_stale)
        event.listen(engine.sync_engine, "handle_error", _reconnect_if_read_only)
        return engine

    def for_writing(self, engine: AsyncEngine) -> AsyncEngine:
        """The engine for writes.

        A statement sees what the writer that it waited for has committed.
        """
        return engine.execution_options(isolation_level="READ COMMITTED")

    def for_reading(self, engine: AsyncEngine) -> AsyncEngine:
        """The engine for reads. Its statements see one snapshot, as on SQLite."""
        return engine.execution_options(isolation_level="REPEATABLE READ")

    def exclude_writers(self, connection: Connection) -> None:
        connection.execute(_EXCLUDE_WRITERS)

    def notify(self) -> None:
        """Do nothing: a trigger sends the notification."""

    async def notifications(self) -> AsyncGenerator[None, None]:
        """Yield once it listens, and then for each notification.

        Raises `psycopg.Error` when the connection is lost. Ends at once behind a pooler.
        """
        connection = await self._connect(_KEEPALIVE_TIMEOUT_SECONDS, autocommit=True)
        try:
            # A pooler makes up the process id that it tells its clients.
            cursor = await connection.execute("SELECT pg_backend_pid()")
            if await cursor.fetchone() != (connection.info.backend_pid,):
                logger.info("The database is behind a pooler, so changes are polled for.")
                return
            _require_writable(connection)
            await connection.execute(_LISTEN)
            try:
                yield
                while True:
                    waiting = connection.notifies(timeout=_KEEPALIVE_SECONDS, stop_after=1)
                    if [notification async for notification in waiting]:
                        yield
                    else:
                        await _keep_alive(connection)
            except psycopg.Error:
                self._listener_lost_at = time.monotonic()
                raise
        finally:
            await connection.close()

    async def _connect(self, timeout_seconds: float, *, autocommit: bool = False) -> _Connection:
        conninfo = psycopg.conninfo.make_conninfo("", **self._parameters)
        # A prepared statement would stay behind in one of a pooler's sessions.
        connection = await _Connection.connect(
            conninfo, autocommit=autocommit, prepare_threshold=None
        )
        connection.timeout_seconds = timeout_seconds
        connection.opened_at = time.monotonic()
        # Later connections do not wait for a host that this one had to skip.
        host, port = connection.info.host, connection.info.port
        self._parameters = with_host_first(self._parameters, host, port)
        return connection

    def _replace_if_stale(self, pooled: Any, _record: object, _proxy: object) -> None:
        """A host that the listener has lost may leave its other connections hanging too."""
        connection: _Connection = pooled.driver_connection
        if connection.was_closed_by_server or connection.opened_at < self._listener_lost_at:
            raise DisconnectionError


async def _keep_alive(connection: _Connection) -> None:
    """Make a round trip with no statement. The answer reports any changed settings."""
    async with connection.pipeline():
        pass
    _require_writable(connection)


def _require_writable(connection: _Connection) -> None:
    if connection.is_read_only:
        raise psycopg.OperationalError("the server is read-only, so changes are made on another")


def _reconnect_if_read_only(context: ExceptionContext) -> None:
    """Reconnect if the server is read-only, to find the new primary after a failover."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True
