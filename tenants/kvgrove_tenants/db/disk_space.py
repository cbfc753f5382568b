"""The space on a SQLite database's disk: how much data may take, and deleting when there is none.

PostgreSQL's disk cannot be seen from here, so it counts as never full.
"""

import asyncio
import fcntl
import math
import os
import shutil
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from sqlalchemy import Delete, text
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects.sqlite import SQLite
from kvgrove_tenants.errors import StoreError

Result = TypeVar("Result")

# Tenants' data leaves this much free, or a quarter of a small disk, for usage and settings.
_FLOOR_BYTES = 2**30
# SQLite needs space in its log even to delete. This much is kept in a file for that.
_RESERVE_BYTES = 8 * 2**20
_BLOCK_BYTES = 2**16
_CHECKPOINT_SECONDS = 1.0
_LIVE_BYTES = text(
    "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class DiskSpace:
    """The free space around a SQLite file. It caches nothing, so all gateways see the same."""

    def __init__(self, database: Database) -> None:
        location = database.location
        self._database = database
        self._path = location.path if isinstance(location, SQLite) else None

    def has_room(self, size_bytes: int) -> bool:
        """Whether the disk stays above its free-space floor if this much is written."""
        return self._path is None or size_bytes <= _bytes_above_floor(self._path)

    async def growth_bytes(self, session: AsyncSession) -> float:
        """How much more the database may hold. It is negative if it holds too much.

        It may take half of the space that it has, since erasing a tenant writes a copy of it.
        """
        if self._path is None:
            return math.inf
        usable_bytes = _bytes_above_floor(self._path) + _size_bytes(self._path)
        return usable_bytes // 2 - int(await session.scalar(_LIVE_BYTES) or 0)

    async def keep_reserve(self) -> None:
        """Make or refill the reserve file, as far as there is space."""
        if self._path is not None:
            with suppress(OSError):
                async with _locked_reserve(self._path) as reserve:
                    await asyncio.to_thread(_fill, reserve, self._path)

    async def freeing(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Run `work`, which deletes, with the reserve's space if the disk is full.

        It may be run twice, and must not call this method itself.
        """
        if self._path is None:
            return await work()
        if not _is_nearly_full(self._path):
            try:
                return await work()
            except StoreError:
                if not _is_nearly_full(self._path):
                    raise
        async with self._reserve_released(self._path):
            with suppress(StoreError):  # it may fail with a write that was ahead of it
                return await work()
            return await work()

    async def delete(self, session: AsyncSession, statement: Delete, size_bytes: int) -> None:
        """Some builds of SQLite overwrite deleted rows, through the log. That needs their size."""
        if self.has_room(size_bytes):
            await session.execute(statement)
            return
        overwrites = await session.scalar(text("PRAGMA secure_delete"))
        await session.execute(text("PRAGMA secure_delete=OFF"))
        try:
            await session.execute(statement)
        finally:
            await session.execute(text(f"PRAGMA secure_delete={'ON' if overwrites else 'OFF'}"))

    async def compact(self) -> None:
        """`Database.compact`, unless the copy that it writes would fill the disk."""
        if self._path is not None:
            async with self._database.reading() as session:
                live_bytes = int(await session.scalar(_LIVE_BYTES) or 0)
            free_bytes = shutil.disk_usage(self._path.parent).free + _log_bytes(self._path)
            if live_bytes > free_bytes:
                raise StoreError(
                    f"Cannot compact the database {self._path}: that needs {live_bytes} bytes, "
                    f"and its disk has {free_bytes} free."
                )
        await self._database.compact()

    @asynccontextmanager
    async def _reserve_released(self, path: Path) -> AsyncIterator[None]:
        if not _reserve_path(path).exists():
            yield
            return
        async with _locked_reserve(path) as reserve:
            reserve.truncate(0)
            try:
                await asyncio.to_thread(_empty_log, path)
                yield
            finally:
                await asyncio.to_thread(_empty_log, path)
                await asyncio.to_thread(_fill, reserve, path)


def _bytes_above_floor(path: Path) -> int:
    """The free bytes above the floor.

    The write-ahead log counts as free, since its space is reused.
    """
    disk = shutil.disk_usage(path.parent)
    return disk.free + _log_bytes(path) - min(_FLOOR_BYTES, disk.total // 4)


def _is_nearly_full(path: Path) -> bool:
    return shutil.disk_usage(path.parent).free < _reserve_bytes(path)


def _reserve_bytes(path: Path) -> int:
    return min(_RESERVE_BYTES, shutil.disk_usage(path.parent).total // 8)


def _reserve_path(path: Path) -> Path:
    return Path(f"{path}.reserve")


def _log_bytes(path: Path) -> int:
    return _size_bytes(Path(f"{path}-wal"))


def _size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@asynccontextmanager
async def _locked_reserve(path: Path) -> AsyncIterator[BinaryIO]:
    """Lock the reserve file.

    That keeps one deletion from refilling the file while another needs its space.
    """
    descriptor = os.open(_reserve_path(path), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "ab", buffering=0) as reserve:
        while True:
            try:
                fcntl.flock(reserve, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield reserve


def _fill(reserve: BinaryIO, path: Path) -> None:
    """Fill the file with random bytes, since a compressing file system would store no zeros."""
    with suppress(OSError):
        while os.fstat(reserve.fileno()).st_size < _reserve_bytes(path):
            reserve.write(os.urandom(_BLOCK_BYTES))


def _empty_log(path: Path) -> None:
    """Truncate the write-ahead log, unless a reader is using it."""
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(path, timeout=_CHECKPOINT_SECONDS)) as connection,
    ):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
