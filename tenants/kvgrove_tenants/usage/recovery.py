"""Stores the usage that gateways have left in the data folder, and frees their leases."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.membership import remove_gateways
from kvgrove_tenants.quotas.lease_store import StoredLease, release_leases
from kvgrove_tenants.usage.batches import BATCH_ROWS, store_entries
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.journal import AbandonedJournal
from kvgrove_tenants.usage.recorder import JOURNAL_PREFIX, JOURNAL_SUFFIX, JournalRecord
from kvgrove_tenants.usage.spending import Spending

logger = logging.getLogger(__name__)


class Recovery:
    """The import of usage that ended gateways left behind.

    Any step may be repeated, by any gateway: the database stores a request id only once.
    """

    def __init__(self, database: Database, folder: Path, spending: Spending) -> None:
        self._database = database
        self._folder = folder
        self._spending = spending
        self._reported: set[Path] = set()

    async def import_spills(self) -> None:
        """Store the usage in `unwritten-usage*.jsonl` files.

        After a `StoreError` the file stays.
        """
        for path in sorted(self._folder.glob("unwritten-usage*.jsonl")):
            await self._store(_read_spill(path))
            path.unlink(missing_ok=True)

    async def recover_journals(self, own: Path | None, unix_now: float) -> bool:
        """Recover each journal whose gateway has ended, and say whether there was one.

        Raises `StoreError` if the database fails.
        """
        recovered = False
        pattern = f"{JOURNAL_PREFIX}*{JOURNAL_SUFFIX}"
        for path in await asyncio.to_thread(lambda: sorted(self._folder.glob(pattern))):
            try:
                if path != own and (journal := AbandonedJournal.claim(path)) is not None:
                    with closing(journal):
                        await self._recover(journal, unix_now)
                    recovered = True
            except StoreError:
                raise
            except (OSError, msgspec.DecodeError) as error:
                if path not in self._reported:
                    self._reported.add(path)
                    logger.error("Cannot recover the usage in %s, which stays: %s", path, error)
        return recovered

    async def _recover(self, journal: AbandonedJournal, unix_now: float) -> None:
        gateway_id = journal.path.stem.removeprefix(JOURNAL_PREFIX)
        # Its lock has proved it dead. This also spares the reading while the database is down.
        async with self._database.writing() as session:
            await remove_gateways(session, [gateway_id])
        records = await asyncio.to_thread(_read_records, journal)
        await self._store([record.entry for record in records])
        levels = [
            StoredLease(scope, gateway_id, record.entry.tenant_id, lease)
            for record in records
            for scope, lease in record.levels.items()
        ]
        async with self._database.writing() as session:
            await release_leases(await session.connection(), gateway_id, levels, unix_now)
        journal.path.unlink(missing_ok=True)
        logger.warning("Recovered the usage of %d requests from %s.", len(records), journal.path)

    async def _store(self, entries: Sequence[UsageEntry]) -> None:
        for start in range(0, len(entries), BATCH_ROWS):
            async with self._database.writing() as session:
                connection = await session.connection()
                totals = await store_entries(connection, entries[start : start + BATCH_ROWS])
            self._spending.update_stored(totals)


def _read_records(journal: AbandonedJournal) -> list[JournalRecord]:
    records = [msgspec.json.decode(payload, type=JournalRecord) for payload in journal.read()]
    return sorted(records, key=lambda record: record.entry.ended_at)


def _read_spill(path: Path) -> list[UsageEntry]:
    """The entries, one a line, that a release without a journal could not store."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError) as error:
        raise StoreError(f"Cannot read the unwritten usage in {path}: {error}.") from error
    entries = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                entries.append(msgspec.json.decode(line, type=UsageEntry))
        except msgspec.DecodeError as error:
            raise StoreError(
                f"Line {number} of the unwritten usage in {path} is damaged: {error}. "
                "Repair or remove the line."
            ) from error
    return entries
