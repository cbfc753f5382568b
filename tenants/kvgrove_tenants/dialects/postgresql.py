"""PostgreSQL, through asyncpg: one database for the gateways of many machines."""

from contextlib import ExitStack
from typing import Any, Final
from urllib.parse import parse_qsl, urlsplit

import asyncpg  # type: ignore[import-untyped]
from sqlalchemy import Connection, event, text
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from kvgrove_tenants.errors import StoreError

# While it connects, the driver's errors do not pass through SQLAlchemy.
DRIVER_ERRORS: tuple[type[Exception], ...] = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

# Every release must take the same lock. The server frees it if its holder freezes or is cut off.
_EXCLUDE_WRITERS = text(
    "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), "
    f"pg_advisory_xact_lock({int.from_bytes(b'kvgrove')})"
)
_CONNECT_SECONDS = 5
# Firewalls forget idle connections without telling either end.
_RECYCLE_SECONDS = 240


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    async def close(self, *, timeout: float | None = None) -> None:
        """The driver's own would wait for a server that has stopped answering."""
        self.terminate()


class PostgreSQL:
    dialect: Final = "postgresql"

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            parse_qsl(parts.query, strict_parsing=True)
            # Otherwise a piece of the password would pass for the host, and be shown as one.
            if "#" in url or url.count("@") != min(parts.netloc.count("@"), 1):
                raise ValueError
            hosts = parts.netloc.rpartition("@")[2]
            for host in hosts.split(","):
                _ = urlsplit(f"//{host}").port
        except ValueError:
            raise StoreError(
                "The database URL cannot be parsed: it must look like "
                "postgresql://user:password@host:5432/name. In a password, write @ as %40, / as "
                "%2F, ? as %3F, # as %23, & as %26 and % as %25."
            ) from None
        self._url = url
        self._shown = f"postgresql://{hosts}{parts.path}"

    def __str__(self) -> str:
        return self._shown

    def prepare(self, timeout_seconds: float) -> ExitStack:
        """The server looks after its own files."""
        return ExitStack()

    def compact(self, timeout_seconds: float) -> None:
        """The server reuses the space in its own time."""

    def engine(self, timeout_seconds: float, *, migrates: bool = False) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+asyncpg://",
            # The driver reads the URL as libpq does, with sslmode, PGPASSWORD and ~/.pgpass.
            connect_args={
                "dsn": self._url,
                "timeout": min(timeout_seconds, _CONNECT_SECONDS),
                "command_timeout": timeout_seconds,
                "connection_class": _Connection,
            },
            pool_timeout=timeout_seconds,
            pool_recycle=_RECYCLE_SECONDS,
            hide_parameters=True,
        )
        event.listen(engine.sync_engine, "checkout", _replace_if_closed)
        return engine

    def for_writing(self, engine: AsyncEngine) -> AsyncEngine:
        """Its statements see what the writer that it waited for has committed."""
        return engine.execution_options(isolation_level="READ COMMITTED")

    def for_reading(self, engine: AsyncEngine) -> AsyncEngine:
        """Its statements see one snapshot, as on SQLite."""
        return engine.execution_options(isolation_level="REPEATABLE READ")

    def exclude_writers(self, connection: Connection) -> None:
        connection.execute(_EXCLUDE_WRITERS)


def _replace_if_closed(connection: Any, _record: object, _proxy: object) -> None:
    """After the server's restart. Unlike a ping, this costs no round trip and cannot hang."""
    if connection.driver_connection.is_closed():
        raise DisconnectionError
