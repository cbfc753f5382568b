"""Takes each request's usage without waiting, journals it, and stores it in batches."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.quotas.lease import QuotaLease
from kvgrove_tenants.quotas.lease_store import expire_leases, release_leases, renew_leases
from kvgrove_tenants.quotas.meter_table import MeterTable
from kvgrove_tenants.usage.batches import (
    BATCH_ROWS,
    remove_end_user_totals,
    remove_requests,
    store_entries,
)
from kvgrove_tenants.usage.coalescing import Coalesced
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.recorder import JournalRecord, Recorder
from kvgrove_tenants.usage.recovery import Recovery
from kvgrove_tenants.usage.scopes import month_of
from kvgrove_tenants.usage.spending import Spending, read_totals

logger = logging.getLogger(__name__)

REQUEST_ROW_DAYS = 90
_WRITE_EVERY_SECONDS = 0.25
# Requests that wait for a lease cause writes, and must leave other writers their turn.
_WRITE_PAUSE_SECONDS = 0.005
_RECOVER_EVERY_SECONDS = 1.0
_EXPIRE_EVERY_SECONDS = 3600
_CLOSE_PATIENCE_SECONDS = 5


class Ledger:
    """One gateway's usage, from the end of a request to the database. Lives on the event loop.

    The transaction that stores a batch also renews the leases of `meters`, so tokens move from a
    lease to a monthly total in one step.
    """

    def __init__(
        self,
        database: Database,
        folder: Path | None = None,
        gateway_id: str | None = None,
        *,
        most_buffered: int = 100_000,
        most_end_users: int = 100_000,
        clock: Callable[[], float] = time.time,
        monotonic_clock: Callable[[], float] = time.monotonic,
        tenant_exists: Callable[[str], bool] = lambda tenant_id: True,
    ) -> None:
        """The journal goes in `folder`. `gateway_id` is its id in the peer group."""
        self.database = database
        self.spending = Spending(most_end_users)
        self.meters = MeterTable(self.spending, monotonic_clock, clock)
        self.is_failing = False  # whether the last write failed
        self._gateway_id = gateway_id or uuid.uuid4().hex
        self._recorder = Recorder(folder, self._gateway_id)
        self._recovery = None if folder is None else Recovery(database, folder, self.spending)
        self._most_buffered = most_buffered
        self._clock = clock
        self._tenant_exists = tenant_exists
        self._buffer: list[UsageEntry] = []
        self._stored_entries = 0
        self._writes = Coalesced(self._write, _WRITE_PAUSE_SECONDS)
        self._expire_at = 0.0
        self._background = AsyncExitStack()

    @property
    def backlog(self) -> int:
        """Entries that are recorded and not yet stored."""
        return len(self._buffer)

    @property
    def problem(self) -> str | None:
        """Why new requests must be refused, in words for a client. Admitted ones may end."""
        problem = self._recorder.problem
        if len(self._buffer) >= self._most_buffered:
            problem = "the database is down, and no more can be kept for it"
        return problem and f"The server cannot record usage: {problem}."

    async def start(self) -> None:
        """Recover what other gateways have left, and open the journal. Raises `StoreError`."""
        if self._recovery is not None:
            await self._recovery.import_spills()
        # This comes first, since on a full disk a dead gateway's journal has the room for ours.
        await _ignoring_outages(self._recover)
        await self._recorder.start()
        self.meters.try_for_sole()
        await _ignoring_outages(self.renew_leases)
        if not self.meters.is_sole:
            # With these, a spent budget is refused as such even in an outage.
            async with self.database.reading() as session:
                month, most = month_of(self._clock()), self.spending.max_end_users
                totals = await read_totals(await session.connection(), month, most)
            self.spending.replace_stored(totals)
        await self._repeat(self._write_behind, _WRITE_EVERY_SECONDS)
        await self._repeat(self._recover, _RECOVER_EVERY_SECONDS)

    async def close(self) -> None:
        """Store what is buffered and release the leases, or else leave both to the journal.

        Raises `StoreError` if usage is in neither place.
        """
        await self._background.aclose()
        # A database that hangs could outlast a supervisor's patience, and the journal has it all.
        patience = None if self._unjournaled() else _CLOSE_PATIENCE_SECONDS
        is_done = False
        with suppress(StoreError, TimeoutError):
            await asyncio.wait_for(self._store_all_and_release(), patience)
            is_done = True
        await self._writes.cancel()
        for entry in self._buffer:
            if not self._tenant_exists(entry.tenant_id):
                self._recorder.write(JournalRecord(replace(entry, end_user="")))
        lost = self._unjournaled()
        await self._recorder.close(delete=is_done)
        if lost:
            raise StoreError(
                f"The usage of {len(lost)} requests is lost: neither the database nor the journal "
                f"could be written. They counted as {sum(e.quota_tokens for e in lost)} tokens."
            )
        if self._buffer:
            count, path = len(self._buffer), self._recorder.path
            logger.warning("The usage of %d requests waits in %s for the next start.", count, path)

    def record(self, entry: UsageEntry, levels: Mapping[str, QuotaLease] | None = None) -> None:
        """Take an ended request's usage. It counts at once, and from here on survives a crash."""
        self._buffer.append(entry)
        self.spending.add_unstored(entry)
        self._recorder.write(JournalRecord(entry, dict(levels or {})))

    def note_progress(self, request_id: str, snapshot: Callable[[], JournalRecord]) -> None:
        """An open request has more to bill. `snapshot` is called and journaled shortly."""
        self._recorder.note_progress(request_id, snapshot)

    async def flush(self) -> None:
        """Store all that was recorded before this call, or raise `StoreError` and keep the rest."""
        goal = self._stored_entries + len(self._buffer)
        while self._stored_entries < goal:
            await self._next_write()

    async def renew_leases(self) -> None:
        """Renew the leases that were scheduled for it before this call. Raises `StoreError`."""
        if self.meters.needs_renewal:
            await self._next_write()

    async def _next_write(self) -> None:
        if self.is_failing and self._writes.is_busy:
            # Each caller would otherwise wait out the database's time limit.
            raise StoreError("Usage cannot be stored while the database is down.")
        await self._writes.run()

    async def _write(self) -> None:
        batch = self._buffer[:BATCH_ROWS]
        if not batch and not self.meters.needs_renewal:
            return
        renewal = self.meters.begin_renewal(batch)
        all_totals = None
        try:
            async with self.database.writing() as session:
                connection = await session.connection()
                totals = await store_entries(connection, batch)
                renewed = await renew_leases(connection, self._gateway_id, renewal, totals)
                if renewed.inherited is not None:
                    month, most = month_of(renewal.unix_now), self.spending.max_end_users
                    all_totals = await read_totals(connection, month, most)
        except BaseException as error:
            self.meters.retry_renewal(renewal)
            if isinstance(error, StoreError):
                if not self.is_failing:
                    logger.warning("Usage waits in the journal for the database. %s", error)
                self.is_failing = True
            raise
        if self.is_failing:
            logger.warning("The database takes usage again.")
        self.is_failing = False
        del self._buffer[: len(batch)]
        self._stored_entries += len(batch)
        for entry in batch:
            self.spending.remove_unstored(entry)
            self._recorder.forget(entry.request_id)
        if all_totals is not None:
            self.spending.replace_stored(all_totals)
        self.spending.update_stored(renewed.totals)
        self.meters.finish_renewal(renewal, renewed)

    async def _write_behind(self) -> None:
        if self._buffer:
            await self.flush()
        else:
            await self.renew_leases()
        now = self._clock()
        if now >= self._expire_at and await self._expire(now):
            self._expire_at = now + _EXPIRE_EVERY_SECONDS

    async def _expire(self, now: float) -> bool:
        """Remove one batch of old rows, so that new ones never wait long. True if that was all."""
        cutoff = now - REQUEST_ROW_DAYS * 86_400
        async with self.database.writing() as session:
            connection = await session.connection()
            await expire_leases(connection, self._gateway_id, now)
            requests = await remove_requests(connection, cutoff, BATCH_ROWS)
            totals = await remove_end_user_totals(connection, month_of(cutoff), BATCH_ROWS)
        return max(requests, totals) < BATCH_ROWS

    async def _recover(self) -> None:
        if self._recovery is None:
            return
        if await self._recovery.recover_journals(self._recorder.path, self._clock()):
            self.meters.try_for_sole()

    async def _store_all_and_release(self) -> None:
        # Not `flush`, which would give up at once behind a write that is still failing.
        await self._writes.run()
        while self._buffer:
            await self._writes.run()
        async with self.database.writing() as session:
            await release_leases(await session.connection(), self._gateway_id, (), self._clock())

    def _unjournaled(self) -> list[UsageEntry]:
        return [entry for entry in self._buffer if not self._recorder.holds(entry.request_id)]

    async def _repeat(self, work: Callable[[], Awaitable[None]], pause_seconds: float) -> None:
        await self._background.enter_async_context(
            repeating(lambda: _ignoring_outages(work), lambda: asyncio.sleep(pause_seconds))
        )


async def _ignoring_outages(work: Callable[[], Awaitable[None]]) -> None:
    """Ignore a database outage, in work that is tried again soon."""
    try:
        await work()
    except StoreError:
        pass
    except Exception:
        logger.exception("Could not store usage; it is kept for another try.")
