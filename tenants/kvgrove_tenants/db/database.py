"""Connections and transactions, alike on SQLite and PostgreSQL."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Literal, Self

import psycopg
from sqlalchemy import select
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from kvgrove_migrations import schema
from kvgrove_tenants.db.dialects import Location, locate
from kvgrove_tenants.db.tables import Row
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.changes import ChangeFeed, has_published

# The longest wait for a connection, a lock or PostgreSQL's answer to one statement.
TIMEOUT_SECONDS = 10.0
# The same during a migration, which may rebuild a large table or wait for another start's.
_MIGRATION_SECONDS = 3600.0

_FAILURES = (SQLAlchemyError, OSError, psycopg.Error)


class Database:
    """A pool of connections to the store's database, with its change feed."""

    def __init__(self, location: Location, held: ExitStack, timeout_seconds: float) -> None:
        self.location = location  # as text, it has no password
        self.dialect: Literal["sqlite", "postgresql"] = location.dialect
        self.changes = ChangeFeed(self.reading, self._notifications)
        self._held = held
        self._engine = location.engine(timeout_seconds)
        self._reader = location.for_reading(self._engine)
        self._writer = location.for_writing(self._engine)
        # Writers queue here: SQLite's own waiting is unfair, and waiters would fill the pool.
        self._write_turn = asyncio.Lock()
        self._last_outage: StoreError | None = None

    @classmethod
    async def connect(
        cls, where: str | Location, *, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> Self:
        """Create a SQLite file if need be and check it, but leave the schema as it is."""
        location = locate(where) if isinstance(where, str) else where
        held = await asyncio.to_thread(location.prepare, TIMEOUT_SECONDS)
        return cls(location, held, timeout_seconds)

    @classmethod
    async def open(cls, where: str | Location, *, timeout_seconds: float = TIMEOUT_SECONDS) -> Self:
        """Connect and migrate. A refused database keeps its rows."""
        database = await cls.connect(where, timeout_seconds=timeout_seconds)
        try:
            await database.migrate()
        except BaseException:
            await database.close()
            raise
        return database

    async def close(self) -> None:
        with self._held:
            await self.changes.close()
            await self._engine.dispose()

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[AsyncSession]:
        """A read transaction on one snapshot. It neither waits for writers nor blocks them."""
        with self._explaining("read"):
            async with AsyncSession(self._reader) as session:
                yield session

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[AsyncSession]:
        """A write transaction. It excludes other writers from its start, so a check stays true."""
        outage = self._last_outage
        async with self._write_turn:
            # Those who queued behind a write that hung fail with it, not one timeout after another.
            if self._last_outage is not outage:
                raise StoreError(str(self._last_outage))
            try:
                async with self._transaction(self._writer, "write") as session:
                    yield session
            except StoreError as error:
                if isinstance(error.__cause__, OperationalError):
                    self._last_outage = error
                raise

    async def compact(self) -> None:
        """Rid the files of what deleted rows have left in them. Writers wait meanwhile."""
        async with self._write_turn:
            await asyncio.to_thread(self.location.compact, TIMEOUT_SECONDS)

    async def schema_state(self) -> schema.State:
        async with self.reading() as session:
            return await (await session.connection()).run_sync(schema.state)

    async def migrate(self) -> None:
        """Apply the missing revisions, all or none. A newer, compatible schema is left as it is."""
        state = await self.schema_state()
        if state.standing == "older":
            engine = self.location.engine(_MIGRATION_SECONDS, migrates=True)
            try:
                writer = self.location.for_writing(engine)
                async with self._transaction(writer, "migrate") as session:
                    state = await (await session.connection()).run_sync(schema.upgrade)
            finally:
                await engine.dispose()
        if state.standing == "incompatible":
            raise StoreError(
                f"The database {self.location} is from a newer kvgrove: its schema is at revision "
                f"{state.revision!r}, and this release knows up to {state.release_revision!r}. "
                "Upgrade kvgrove, or restore a backup from before the upgrade."
            )
        # A lost table or column should stop the start, not fail the first request.
        async with self.reading() as session:
            for table in Row.metadata.sorted_tables:
                await session.execute(select(table).limit(1))

    @asynccontextmanager
    async def _transaction(self, engine: AsyncEngine, action: str) -> AsyncIterator[AsyncSession]:
        with self._explaining(action):
            async with AsyncSession(engine) as session, session.begin():
                await (await session.connection()).run_sync(self.location.exclude_writers)
                yield session
        if has_published(session):
            self.location.notify()

    async def _notifications(self) -> AsyncGenerator[None, None]:
        with self._explaining("listen to"):
            async with aclosing(self.location.notifications()) as notifications:
                async for _ in notifications:
                    yield

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error)
            # PostgreSQL's later lines quote the values of rows.
            cause = cause.partition("\n")[0].rstrip(".")
            raise StoreError(f"Cannot {action} the database {self.location}: {cause}.") from error
