"""Connections and transactions. All that is special to SQLite is here."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, Self

from sqlalchemy import URL, Connection, event, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from kvgrove_migrations.schema import UnknownRevision, upgrade
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.tables import Row

_BUSY_TIMEOUT_SECONDS = 10


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_async_engine(
            URL.create("sqlite+aiosqlite", database=str(path)),
            # With no isolation level the driver opens no transactions, and `_begin` does. That
            # makes schema changes transactional too.
            connect_args={"isolation_level": None, "timeout": _BUSY_TIMEOUT_SECONDS},
            hide_parameters=True,
        )
        event.listen(self._engine.sync_engine, "connect", _enforce_foreign_keys)
        event.listen(self._engine.sync_engine, "begin", _begin)
        self._writer = self._engine.execution_options(writes=True)
        # SQLite's own waiting for the write lock polls and is unfair, so writers queue here.
        self._write_turn = asyncio.Lock()

    @classmethod
    async def open(cls, url: str) -> Self:
        """Create the file if need be, check it and migrate it. A refused file keeps its rows."""
        path = _file_of(url)
        await asyncio.to_thread(_prepare_file, path)
        database = cls(path)
        try:
            await database._migrate()
        except BaseException:
            await database.close()
            raise
        return database

    async def close(self) -> None:
        await self._engine.dispose()

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[AsyncSession]:
        try:
            async with AsyncSession(self._engine) as session:
                yield session
        except SQLAlchemyError as error:
            raise self._failure("read", error) from error

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[AsyncSession]:
        """One transaction. It excludes other writers from its start, so a check stays true."""
        try:
            async with self._write_turn, AsyncSession(self._writer) as session, session.begin():
                yield session
        except SQLAlchemyError as error:
            raise self._failure("write", error) from error

    async def _migrate(self) -> None:
        async with self.writing() as session:
            connection = await session.connection()
            try:
                await connection.run_sync(upgrade)
            except UnknownRevision as error:
                raise StoreError(
                    f"The database {self._path} is from a newer kvgrove: {error}. "
                    "Upgrade kvgrove, or restore a backup from before the upgrade."
                ) from error
        # A lost table or column should stop the start, not fail the first request.
        async with self.reading() as session:
            for table in Row.metadata.sorted_tables:
                await session.execute(select(table).limit(1))

    def _failure(self, action: str, error: SQLAlchemyError) -> StoreError:
        cause = error.orig if isinstance(error, DBAPIError) else error
        return StoreError(f"Cannot {action} the database {self._path}: {cause}.")


def _file_of(url: str) -> Path:
    expected = "it must look like sqlite:///path/to/kvgrove.db"
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError) as error:
        # The text is not repeated, because it may hold a password.
        raise StoreError(f"The database URL cannot be parsed: {expected}.") from error
    if parsed.get_backend_name() != "sqlite":
        raise StoreError(f"{parsed.get_backend_name()} is not a supported database: {expected}.")
    if parsed.host or not parsed.database or parsed.database == ":memory:":
        raise StoreError(f"The database URL names no file: {expected}.")
    return Path(parsed.database).expanduser()


def _prepare_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            _use_wal(connection)
    except (OSError, sqlite3.OperationalError) as error:
        raise StoreError(f"Cannot open the database {path}: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise StoreError(
            f"The database {path} is damaged: {error}. "
            "Restore it from a backup, or move it away to start with no tenants."
        ) from error


def _use_wal(connection: sqlite3.Connection) -> None:
    """When two connections switch at once, SQLite fails one instead of making it wait."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _enforce_foreign_keys(connection: Any, _record: object) -> None:
    with closing(connection.cursor()) as cursor:
        cursor.execute("PRAGMA foreign_keys=ON")


def _begin(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
