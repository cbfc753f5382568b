"""SQLite: one private file in WAL mode, shared by the processes of one machine."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Final, Self

from sqlalchemy import URL, Connection, event, make_url
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from kvgrove_tenants.db.background import until_set
from kvgrove_tenants.db.dialects import inotify
from kvgrove_tenants.errors import StoreError

# A batch's statements differ with its size, and are large. The driver would keep 128 a connection.
_KEPT_STATEMENTS = 16
# How often a listener looks at the time of the write-ahead log, with and without inotify.
_STAT_SECONDS = 1.0
_STAT_SECONDS_UNWATCHED = 0.1


class SQLite:
    dialect: Final = "sqlite"

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path.absolute()
        self._read_only = read_only

    @classmethod
    def from_url(cls, url: str) -> Self:
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            parsed = URL.create("sqlite")
        if parsed.host or not parsed.database or parsed.database == ":memory:":
            raise StoreError(
                "The database URL names no file: it must look like sqlite:////path/to/kvgrove.db."
            )
        return cls(Path(os.path.expanduser(parsed.database)))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def _lock_file(self) -> Path:
        return Path(f"{self.path.resolve()}.lock")

    def prepare(self, timeout_seconds: float) -> ExitStack:
        """Create the file if need be and check it. Until the result is closed, it is in use."""
        with ExitStack() as held:
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                held.enter_context(self.claim(alone=False))
                if not self.path.exists():
                    # SQLite gives its journals the same mode.
                    self.path.touch(mode=0o600)
                with closing(sqlite3.connect(self.path, timeout=timeout_seconds)) as connection:
                    check_pages(connection, "quick_check")
                    _use_wal(connection, timeout_seconds)
            except (OSError, sqlite3.OperationalError) as error:
                raise StoreError(f"Cannot open the database {self}: {error}.") from error
            except sqlite3.DatabaseError as error:
                raise StoreError(
                    f"The database {self} is damaged: {error}. "
                    "Put a backup back with `kvgrove db restore`, or move the file away to start "
                    "with no tenants."
                ) from error
            return held.pop_all()

    def claim(self, *, alone: bool) -> ExitStack:
        """Take the file's lock: shared for ordinary use, exclusive for a restore.

        It ends with its process, even if that is killed.

        It is on a file of its own: closing a descriptor of the database would drop SQLite's locks.
        """
        with ExitStack() as held:
            descriptor = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(
                    f"The database {self} is in use. Stop the server first."
                    if alone
                    else f"The database {self} is being restored. Try again when that has ended."
                ) from None
            return held.pop_all()

    def compact(self, timeout_seconds: float) -> None:
        """Rewrite the file without deleted rows.

        `secure_delete` would not do: it misses the copies that splitting a page leaves.
        """
        try:
            with closing(sqlite3.connect(self.path, timeout=timeout_seconds)) as connection:
                connection.execute("VACUUM")
                busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        except sqlite3.Error as error:
            raise StoreError(f"Cannot compact the database {self}: {error}.") from error
        if busy:
            raise StoreError(f"Cannot compact the database {self}: a long read is in the way.")

    def engine(self, timeout_seconds: float, *, migrates: bool = False) -> AsyncEngine:
        url = URL.create("sqlite+aiosqlite", database=str(self.path))
        if self._read_only:
            url = url.set(database=self.path.as_uri(), query={"mode": "ro", "uri": "true"})
        engine = create_async_engine(
            url,
            # With no isolation level the driver opens no transactions, and `_begin` does. That
            # makes schema changes transactional too.
            connect_args={
                "isolation_level": None,
                "timeout": timeout_seconds,
                "cached_statements": _KEPT_STATEMENTS,
            },
            pool_timeout=timeout_seconds,
            hide_parameters=True,
        )
        # SQLite alters a table by copying and dropping it, and the drop must not cascade.
        if not migrates:
            event.listen(engine.sync_engine, "connect", _enforce_foreign_keys)
        event.listen(engine.sync_engine, "begin", _begin)
        return engine

    def for_writing(self, engine: AsyncEngine) -> AsyncEngine:
        return engine.execution_options(writes=True)

    def for_reading(self, engine: AsyncEngine) -> AsyncEngine:
        return engine

    def exclude_writers(self, connection: Connection) -> None:
        """Do nothing: BEGIN IMMEDIATE already excludes them."""

    def notify(self) -> None:
        """Wake the listeners after a commit, by touching the lock file."""
        with suppress(OSError):
            os.utime(self._lock_file)

    async def notifications(self) -> AsyncGenerator[None, None]:
        """Yield once it listens, and then whenever a process may have published a change.

        A writer may not notify, because it is killed or runs the previous release. So a write to
        the log counts too, and counts twice, since it comes a moment before its commit.
        """
        log = Path(f"{self.path.resolve()}-wal")
        touched = asyncio.Event()
        with inotify.watching(self._lock_file, touched.set) as watched:
            seen = _last_write(log)
            written_before = False
            yield
            while True:
                await until_set(touched, _STAT_SECONDS if watched else _STAT_SECONDS_UNWATCHED)
                if touched.is_set():
                    touched.clear()
                    yield
                    continue
                latest = _last_write(log)
                written = latest != seen
                if written or written_before:
                    yield
                seen, written_before = latest, written


def _last_write(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


def check_pages(connection: sqlite3.Connection, pragma: str) -> None:
    (verdict,) = connection.execute(f"PRAGMA {pragma}(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))


def _use_wal(connection: sqlite3.Connection, timeout_seconds: float) -> None:
    """Switch to WAL mode.

    When two connections switch at once, SQLite fails one instead of making it wait.
    """
    deadline = time.monotonic() + timeout_seconds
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
