"""Takes each request's usage without waiting, and writes it to the database in batches."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from kvgrove_tenants.database import Database
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.usage.batches import remove_requests, write_batch
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.scopes import month_of
from kvgrove_tenants.usage.spending import Spending
from kvgrove_tenants.usage.spill import find_spills, read_spill, write_spill
from kvgrove_tenants.usage.tables import UsageMonthRow
from kvgrove_tenants.usage.totals import TotalsReader

logger = logging.getLogger(__name__)

REQUEST_ROW_DAYS = 90
BATCH_ROWS = 500
# Leaves most of the promised second to the write itself.
_WRITE_EVERY_SECONDS = 0.25
_ROLL_UP_EVERY_SECONDS = 3600
_CLOSE_PATIENCE_SECONDS = 3


class Ledger:
    """Lives on the event loop."""

    def __init__(
        self,
        database: Database,
        spill_path: Path | None = None,
        *,
        most_buffered: int = 100_000,
        most_end_users: int = 100_000,
        clock: Callable[[], float] = time.time,
        tenant_exists: Callable[[str], bool] = lambda tenant_id: True,
    ) -> None:
        """What `close` cannot write waits for a `start`, in a file named after `spill_path`.

        Of a deleted tenant's entries, the file keeps only what is billed.
        """
        self.database = database
        self._spill_path = spill_path
        self._most_buffered = most_buffered
        self._clock = clock
        self._spending = Spending(month_of(clock()), most_end_users)
        self._totals = TotalsReader(database, self._spending)
        self._buffer: list[UsageEntry] = []
        self._tenant_exists = tenant_exists
        self._written_entries = 0
        self._write_turn = asyncio.Lock()
        self._failing = False
        self._roll_up_at = 0.0
        self._closing = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        """Entries that are recorded and not yet written."""
        return len(self._buffer)

    @property
    def accepting(self) -> bool:
        """Whether new requests may be admitted. Those already admitted are always recorded."""
        return len(self._buffer) < self._most_buffered

    async def start(self) -> None:
        """Take up spilled entries and load the totals. On `StoreError` the spill stays."""
        for path in find_spills(self._spill_path) if self._spill_path else ():
            spilled = read_spill(path)
            for start in range(0, len(spilled), BATCH_ROWS):
                await write_batch(self.database, spilled[start : start + BATCH_ROWS])
            path.unlink(missing_ok=True)
        await self._totals.catch_up()
        self._writer = asyncio.create_task(self._keep_writing())

    async def close(self) -> None:
        """Write what is buffered, or else spill it."""
        self._closing.set()
        if self._writer is not None:
            # A database that hangs could outlast a supervisor's patience, so the spill goes first.
            # Should the write succeed after all, the next start skips what it stored.
            await asyncio.wait([self._writer], timeout=_CLOSE_PATIENCE_SECONDS)
        if self._buffer:
            self._spill()
        if self._writer is not None:
            await self._writer

    def record(self, entry: UsageEntry) -> None:
        """Never blocks or raises. The entry counts against budgets at once."""
        self._buffer.append(entry)
        self._spending.add_unwritten(entry)

    def spent_tokens(self, scope: str, month: str) -> int:
        """From memory, buffered entries included. An end user's total needs a `load` first."""
        return self._spending.tokens((scope, month))

    async def load(self, scope: str, month: str) -> None:
        """Make a total available. While the database is down, an unknown one stays at what is
        buffered: the tenant's and the key's budgets still hold."""
        if self._spending.knows((scope, month)) or self._failing:
            return
        with suppress(StoreError):
            async with self.database.reading() as session:
                row = await session.get(UsageMonthRow, {"scope": scope, "month": month})
                # A batch that was written meanwhile brought a newer total.
                if not self._spending.knows((scope, month)):
                    self._spending.set_stored((scope, month), row.quota_tokens if row else 0)

    async def follow(self) -> None:
        """Take in what other gateways have written. Raises `StoreError`."""
        # A batch that is being written, or whose fate is unknown, could be counted twice.
        async with self._write_turn:
            if not self._failing:
                await self._totals.catch_up()

    async def flush(self) -> None:
        """Write all that was recorded before this call, or raise `StoreError` and keep the rest."""
        goal = self._written_entries + len(self._buffer)
        while self._written_entries < goal:
            if self._failing and self._write_turn.locked():
                # In a queue, each caller would wait out the time limits of all before it.
                raise StoreError("Usage cannot be written while the database is down.")
            async with self._write_turn:
                if self._written_entries < goal:
                    await self._write(self._buffer[:BATCH_ROWS])

    async def _write(self, batch: list[UsageEntry]) -> None:
        try:
            totals = await write_batch(self.database, batch)
        except StoreError as error:
            if not self._failing:
                logger.warning("Usage is kept in memory until the database is back. %s", error)
            self._failing = True
            raise
        if self._failing:
            logger.warning("The database takes usage again.")
        self._failing = False
        del self._buffer[: len(batch)]
        self._written_entries += len(batch)
        for entry in batch:
            self._spending.remove_unwritten(entry)
        for budget, tokens in totals.items():
            self._spending.set_stored(budget, tokens)

    async def _roll_up(self) -> None:
        """One batch a turn, so that new rows never wait behind many old ones."""
        now = self._clock()
        if now >= self._roll_up_at:
            cutoff = now - REQUEST_ROW_DAYS * 86_400
            if await remove_requests(self.database, cutoff, BATCH_ROWS) < BATCH_ROWS:
                self._roll_up_at = now + _ROLL_UP_EVERY_SECONDS

    async def _keep_writing(self) -> None:
        last_turn = False
        while not last_turn:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_EVERY_SECONDS)
            last_turn = self._closing.is_set()
            try:
                await self.flush()
                if not last_turn:
                    await self._roll_up()
            except StoreError:
                continue
            except Exception:
                logger.exception("Could not write usage; it is kept for another try.")

    def _spill(self) -> None:
        count = len(self._buffer)
        if self._spill_path is None:
            logger.error("The usage of %d requests is lost.", count)
            return
        entries = [
            entry if self._tenant_exists(entry.tenant_id) else replace(entry, end_user="")
            for entry in self._buffer
        ]
        try:
            path = write_spill(self._spill_path, entries)
        except OSError as error:
            logger.error("The usage of %d requests is lost: %s", count, error)
        else:
            logger.warning("The usage of %d requests waits in %s for the next start.", count, path)
