"""Copies of a SQLite database: taken while it is in use, and checked before they are put back."""

import asyncio
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, select
from sqlalchemy.exc import DBAPIError

from kvgrove_migrations import schema
from kvgrove_tenants.cache.purges import replace_generation_of_all
from kvgrove_tenants.crypto.master_key import FINGERPRINT
from kvgrove_tenants.db.carry_over import (
    PURGED_FOR_SAFETY,
    CarryOverReport,
    carry_over,
    clear_runtime_tables,
)
from kvgrove_tenants.db.database import TIMEOUT_SECONDS, Database
from kvgrove_tenants.db.dialects.sqlite import SQLite, check_pages
from kvgrove_tenants.db.files import sync
from kvgrove_tenants.db.tables import Row
from kvgrove_tenants.errors import StoreError

# SQLite finds these by their names, and would apply them to whatever file has the database's.
_JOURNALS = ("-wal", "-shm", "-journal")


class Restored(NamedTuple):
    replaced_file: Path | None  # where the old database is kept, if there was one
    report: CarryOverReport


def back_up(database: SQLite, target: Path) -> None:
    """Write one moment of the database to a new private file. Writers go on meanwhile."""
    if os.path.lexists(target):
        raise StoreError(f"{target} exists, and a backup replaces nothing. Choose another name.")
    with _explaining(f"back up {database} to {target}"), _draft(target) as draft:
        _checked_copy(database.path, draft)
        draft.rename(target)
        sync(target.parent)


def restore(
    database: SQLite,
    backup: Path,
    check_fingerprint: Callable[[str | None], None],
    *,
    as_is: bool = False,
) -> Restored:
    """Put `backup` in the database's place, with what `carry_over` keeps unless `as_is`.

    `check_fingerprint` gets that of the backup's master key, and may raise to refuse it.
    """
    path = database.path.resolve()
    with _explaining(f"restore {backup} to {database}"):
        if backup.resolve(strict=True) == path:
            raise StoreError(f"{backup} is the database itself, not a backup of it.")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _draft(path) as draft:
            _checked_copy(backup, draft)
            with _engine(draft).begin() as connection:
                check_fingerprint(_fingerprint_if_usable(connection, backup))
                clear_runtime_tables(connection)
            with database.claim(alone=True):
                if path.exists() and not as_is:
                    report = asyncio.run(_carry_over(path, draft))
                else:
                    with _engine(draft).begin() as connection:
                        replace_generation_of_all(connection)
                    report = CarryOverReport(kept=[PURGED_FOR_SAFETY])
                _fold_log(draft)
                if os.geteuid() == 0 and path.exists():
                    # After `sudo`, the server's own user must still be able to open it.
                    os.chown(draft, path.stat().st_uid, path.stat().st_gid)
                kept = _set_aside(path)
                draft.replace(path)
                sync(path.parent)
    return Restored(kept, report)


async def _carry_over(path: Path, draft: Path) -> CarryOverReport:
    restored = await Database.open(SQLite(draft))
    # Not `Database.connect`, which refuses a damaged file: parts of one may still be readable.
    replaced = Database(SQLite(path, read_only=True), ExitStack(), TIMEOUT_SECONDS)
    try:
        return await carry_over(replaced, restored)
    finally:
        await replaced.close()
        await restored.close()


def _checked_copy(source: Path, draft: Path) -> None:
    uri = f"{source.resolve(strict=True).as_uri()}?mode=rw"
    with (
        closing(sqlite3.connect(uri, uri=True, timeout=TIMEOUT_SECONDS)) as original,
        closing(sqlite3.connect(draft)) as copy,
    ):
        # The read fixes a snapshot, and fails on a lock for which the copy would wait for ever.
        original.execute("BEGIN")
        original.execute("SELECT count(*) FROM sqlite_master").fetchone()
        original.backup(copy)
        copy.execute("PRAGMA journal_mode=DELETE")
        check_pages(copy, "integrity_check")
    sync(draft)


def _fold_log(draft: Path) -> None:
    """Make the file whole without its write-ahead log, or raise."""
    with closing(sqlite3.connect(draft)) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")
    sync(draft)


def _engine(path: Path) -> Engine:
    return create_engine(URL.create("sqlite", database=str(path)), poolclass=NullPool)


def _fingerprint_if_usable(connection: Connection, backup: Path) -> str | None:
    state = schema.state(connection)
    if state.revision is None:
        raise StoreError(f"{backup} is not a backup of a kvgrove database.")
    if state.standing == "incompatible":
        raise StoreError(
            f"{backup} is from a newer kvgrove: its schema is at revision "
            f"{state.revision!r}, and this release knows up to {state.release_revision!r}."
        )
    if state.standing != "older":
        for table in Row.metadata.sorted_tables:
            connection.execute(select(table).limit(1)).all()
    return schema.installation_value(connection, FINGERPRINT)


def _set_aside(path: Path) -> Path | None:
    """Keep the old database byte for byte, since it may be damaged.

    There is a database at `path` at every moment.
    """
    kept = Path(f"{path}.replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}")
    while kept.exists():
        kept = Path(f"{kept}+")
    if existed := path.exists():
        os.link(path, kept)
    for suffix in _JOURNALS:
        if os.path.exists(f"{path}{suffix}"):
            os.rename(f"{path}{suffix}", f"{kept}{suffix}")
    return kept if existed else None


@contextmanager
def _draft(beside: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=beside.parent, prefix=".kvgrove-draft-") as folder:
        draft = Path(folder, "copy.db")
        draft.touch(mode=0o600)
        yield draft


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot {action}: {error.strerror}.") from error
    except (sqlite3.Error, DBAPIError) as error:
        raise StoreError(f"Cannot {action}: {getattr(error, 'orig', error)}.") from error
