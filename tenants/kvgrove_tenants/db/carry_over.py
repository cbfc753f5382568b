"""Repeats deletions, revocations and usage from a replaced database in its restored backup.

Only evidence counts: an audit entry that the backup lacks, or a row in `erasures`. That a row is
missing proves nothing, since the replaced database may be empty, older, or another installation's.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Executable, delete, func, insert, inspect, select, table
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.cache.purges import record_purge
from kvgrove_tenants.db.audit import EVERYTHING, AuditedChange, AuditLog
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import (
    AdminKeyRow,
    AuditRow,
    ErasureRow,
    PlanRow,
    TenantKeyRow,
    TenantRow,
)
from kvgrove_tenants.directory.admin_keys import DB_COMMAND
from kvgrove_tenants.directory.erasure import begin_erasure, finish_erasures
from kvgrove_tenants.directory.own_values import config_of, loaded
from kvgrove_tenants.directory.tenant_keys import decode_scopes, encode_scopes
from kvgrove_tenants.directory.tenants import suspend_tenant
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.quotas.tables import QuotaLeaseRow
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.tables import ResponseRow
from kvgrove_tenants.stored.warmups import WarmupRow
from kvgrove_tenants.usage.tables import UsageDayRow, UsageMonthRow, UsageRequestRow

_RESTORE = "database.restore"
# These entries, and those that change a key's expiry or scopes, move to the restored log. A later
# restore finds them there in turn.
_KEPT_ACTIONS = ("tenant.delete", "key.revoke", "key.rotate", "admin_key.revoke")
# They describe the gateways that ran when the backup was taken.
_RUNTIME_TABLES = ("gateways", "gateway_messages", "quota_leases")
_BATCH_ROWS = 5000

PURGED_FOR_SAFETY = "The cache is purged, because the purges since the backup are not known."

_ENTRIES = select(AuditRow.__table__).order_by(AuditRow.id)
_REQUESTS = select(func.coalesce(func.sum(UsageDayRow.requests), 0))
# Only columns that every revision has, since the replaced database is not migrated.
_SECRETS = select(
    TenantKeyRow.id,
    TenantKeyRow.digest,
    TenantKeyRow.hint,
    TenantKeyRow.retired_json,
    TenantKeyRow.expires_at,
)
_TENANT_TERMS = (
    select(TenantRow.id, TenantRow.plan_id, TenantRow.own_json, PlanRow.own_json.label("plan_json"))
    .select_from(TenantRow)
    .outerjoin(PlanRow)
)


_Read = Callable[[Executable], Awaitable[Sequence[Any]]]


@dataclass
class CarryOverReport:
    """What a carry-over kept and what it could not, as lines for the operator."""

    kept: list[str] = field(default_factory=list)  # how the result differs from the backup
    failures: list[str] = field(default_factory=list)  # what could not be carried over, and why


class _Unreadable(Exception):
    """The replaced database could not be read. That must not stop a restore."""


async def carry_over(replaced: Database, restored: Database) -> CarryOverReport:
    """Change `restored`, which is migrated and which no server uses. Safe to repeat."""
    return await _CarryOver(replaced, restored).run()


def clear_runtime_tables(connection: Connection) -> None:
    """Empty the tables that describe running gateways. It works at any revision."""
    for name in set(_RUNTIME_TABLES) & set(inspect(connection).get_table_names()):
        connection.execute(delete(table(name)))


class _CarryOver:
    def __init__(self, replaced: Database, restored: Database) -> None:
        self._replaced = replaced
        self._restored = restored
        self._log = AuditLog(restored, time.time)
        self._report = CarryOverReport()
        self._knows_purges = False

    async def run(self) -> CarryOverReport:
        async with self._restored.writing() as session:
            await (await session.connection()).run_sync(clear_runtime_tables)
            backup_requests = int(await session.scalar(_REQUESTS) or 0)
        with self._step("deleted tenants"):
            await self._delete_tenants()
        with self._step("revoked keys, suspensions, purges and usage"):
            await self._follow_log(backup_requests)
        if not self._knows_purges:
            await record_purge(self._log, DB_COMMAND, None, {"tenant": None})
            self._report.kept.append(PURGED_FOR_SAFETY)
        async with self._log.change(DB_COMMAND) as change:
            change.note(_RESTORE, "database", {"backup_requests": backup_requests}, EVERYTHING)
        with suppress(StoreError):  # a server then finishes them
            await finish_erasures(self._restored)
        return self._report

    async def _follow_log(self, backup_requests: int) -> None:
        theirs = await self._read_replaced(_ENTRIES)
        # A tenant's older purges are dropped from the log, so they say nothing about its history.
        lasting = select(AuditRow.nonce).where(AuditRow.action != "cache.purge")
        our_history = {row.nonce for row in await self._read_restored(lasting)}
        their_history = {entry.nonce for entry in theirs}
        if our_history and not our_history & their_history:
            raise _Unreadable("The replaced database is empty, or another installation's.")
        known = {row.nonce for row in await self._read_restored(select(AuditRow.nonce))}
        later = [entry for entry in theirs if entry.nonce not in known]
        await self._revoke_keys(later)
        await self._narrow_scopes(later)
        with self._step("rotated secrets and expiries"):
            await self._replace_secrets(later)
        with self._step("suspensions"):
            await self._suspend_tenants(later)
        await self._repeat_purges(later)
        self._knows_purges = True
        with self._step("usage and deleted responses"):
            if not await _includes_usage(self._read_replaced, self._read_restored):
                if await _includes_usage(self._read_restored, self._read_replaced):
                    return  # the replaced database is the older one
                raise _Unreadable("Each of the two databases has usage that the other lacks.")
            await self._copy_usage()
            # If it has grown out of this backup, then what it lacks was deleted.
            went_back = any(_restored_less(entry, backup_requests) for entry in later)
            if our_history <= their_history and not went_back:
                await self._delete_stored_text()

    async def _delete_tenants(self) -> None:
        erased = {row.tenant_id for row in await self._read_replaced(select(ErasureRow.tenant_id))}
        erased -= {row.tenant_id for row in await self._read_restored(select(ErasureRow.tenant_id))}
        async with self._log.change(DB_COMMAND) as change:
            for tenant_id in sorted(erased):
                if not await self._delete_tenant(change, tenant_id):
                    # The usage that is carried over may still name it.
                    change.session.add(ErasureRow(tenant_id=tenant_id, finished=False))

    async def _delete_tenant(self, change: AuditedChange, tenant_id: str) -> bool:
        if (tenant := await change.session.get(TenantRow, tenant_id)) is None:
            return False
        await begin_erasure(change.session, tenant)
        await change.session.delete(tenant)
        self._report.kept.append(f"The tenant {tenant.name!r} stays deleted.")
        return True

    async def _revoke_keys(self, later: Sequence[Any]) -> None:
        async with self._log.change(DB_COMMAND) as change:
            session = change.session
            for entry in later:
                if entry.action == "tenant.delete":  # perhaps from before there were erasures
                    await self._delete_tenant(change, entry.subject_id)
                elif entry.action == "admin_key.revoke":
                    if admin_key := await session.get(AdminKeyRow, entry.subject_id):
                        await session.delete(admin_key)
                        self._report.kept.append(f"The admin key {admin_key.name!r} stays revoked.")
                elif entry.action == "key.revoke" and (key := await _key_in(change, entry)):
                    await session.delete(key)
                    self._report.kept.append(f"{await _named(change, key)} stays revoked.")
                if entry.action in _KEPT_ACTIONS or _changes(entry, "expires_at", "scopes"):
                    session.add(AuditRow(**{**entry._asdict(), "id": None}))

    async def _narrow_scopes(self, later: Sequence[Any]) -> None:
        """Give its newest scopes to each key that has lost one since the backup."""
        entries = [entry for entry in later if _changes(entry, "scopes")]
        newest = {loaded(entry.details_json)["before"]["id"]: entry for entry in entries}
        async with self._log.change(DB_COMMAND) as change:
            for entry in newest.values():
                key = await _key_in(change, entry)
                scopes = loaded(entry.details_json)["after"]["scopes"]
                if key is not None and set(decode_scopes(key.scopes_json)) - set(scopes):
                    key.scopes_json = encode_scopes(scopes)
                    self._report.kept.append(f"{await _named(change, key)} keeps its new scopes.")

    async def _replace_secrets(self, later: Sequence[Any]) -> None:
        """Give each rotated key its newest secret, and keep any expiry that it was given."""
        entries = [
            each for each in later if each.action == "key.rotate" or _changes(each, "expires_at")
        ]
        if not entries:
            return
        theirs = {key.id: key for key in await self._read_replaced(_SECRETS)}
        async with self._log.change(DB_COMMAND) as change:
            for entry in entries:
                if (key := await _key_in(change, entry)) is None:
                    continue
                named = await _named(change, key)
                newer = theirs.get(key.id)
                if entry.action == "key.update":
                    if newer and newer.expires_at and newer.expires_at != key.expires_at:
                        key.expires_at = newer.expires_at
                        self._report.kept.append(f"{named} keeps its new expiry.")
                elif newer is None:
                    await change.session.delete(key)
                    await change.session.flush()
                    self._report.kept.append(f"{named} was rotated, so it is revoked.")
                elif newer.digest != key.digest:
                    key.digest = newer.digest
                    key.hint = newer.hint
                    key.retired_json = newer.retired_json
                    key.expires_at = newer.expires_at
                    self._report.kept.append(f"{named} keeps its new secret.")

    async def _suspend_tenants(self, later: Sequence[Any]) -> None:
        changed = {entry.subject_id for entry in later} - {None}
        suspended = {
            row.id
            for row in await self._read_replaced(_TENANT_TERMS)
            if (row.id in changed or row.plan_id in changed) and _is_suspended(row)
        }
        async with self._log.change(DB_COMMAND) as change:
            for row in (await change.session.execute(_TENANT_TERMS)).all():
                if row.id in suspended and not _is_suspended(row):
                    tenant = await change.session.get_one(TenantRow, row.id)
                    await suspend_tenant(change, tenant)
                    self._report.kept.append(f"The tenant {tenant.name!r} stays suspended.")

    async def _repeat_purges(self, later: Sequence[Any]) -> None:
        """Repeat the purges, which a worker's disk may have missed.

        For a closed session, its tenant's whole cache is purged.
        """
        purged = {entry.subject_id for entry in later if entry.action == "cache.purge"}
        if EVERYTHING in purged:
            await record_purge(self._log, DB_COMMAND, None, {"tenant": None})
            self._report.kept.append("The cache stays purged.")
            return
        for tenant in await self._read_restored(select(TenantRow.id, TenantRow.name)):
            if tenant.id in purged:
                await record_purge(self._log, DB_COMMAND, tenant.id, {"tenant": tenant.name})
                self._report.kept.append(f"The cache of {tenant.name!r} stays purged.")

    async def _copy_usage(self) -> None:
        """Copy the usage, so that all is billed, no budget refills and export cursors hold."""
        copied = 0
        position = UsageRequestRow.position
        async with self._restored.writing() as session:
            for sums in (UsageDayRow, UsageMonthRow):
                await session.execute(delete(sums))
                if rows := await self._read_replaced(select(sums.__table__)):
                    await session.execute(insert(sums), [row._asdict() for row in rows])
            await self._copy_leases(session)
            last = await session.scalar(select(func.max(position))) or 0
            async for rows in self._usage_after(last):
                await session.execute(insert(UsageRequestRow), [row._asdict() for row in rows])
                copied += len(rows)
            if copied and self._restored.dialect == "postgresql":
                counter = func.pg_get_serial_sequence(UsageRequestRow.__tablename__, position.key)
                await session.execute(select(func.setval(counter, func.max(position))))
        if copied:
            self._report.kept.append(f"The usage of {copied:,} later requests stays counted.")

    async def _copy_leases(self, session: AsyncSession) -> None:
        """Copy the quota leases.

        They hold the levels of rate limits, and what a killed gateway may have spent.
        """
        async with self._reading_replaced() as theirs:
            connection = await theirs.connection()
            tables = await connection.run_sync(lambda sync: inspect(sync).get_table_names())
        if QuotaLeaseRow.__tablename__ not in tables:  # its schema is older
            return
        if rows := await self._read_replaced(select(QuotaLeaseRow.__table__)):
            await session.execute(insert(QuotaLeaseRow), [row._asdict() for row in rows])

    async def _usage_after(self, last: int) -> AsyncIterator[Sequence[Any]]:
        position = UsageRequestRow.position
        batch = select(UsageRequestRow.__table__).order_by(position).limit(_BATCH_ROWS)
        while rows := await self._read_replaced(batch.where(position > last)):
            yield rows
            last = rows[-1].position

    async def _delete_stored_text(self) -> None:
        """Delete stored responses and tenants' own warmup scripts.

        The operator's scripts are settings, and stay.
        """
        responses = await self._only_restored(select(ResponseRow.tenant_id, ResponseRow.id))
        store = ResponseStore(self._restored)
        deleted = sum([await store.delete(tenant_id, each) for tenant_id, each in responses])
        if deleted:
            self._report.kept.append(f"Stored responses that stay deleted: {deleted:,}.")
        own_scripts = select(WarmupRow.owner_id, WarmupRow.name).where(WarmupRow.owner_id != "")
        if scripts := await self._only_restored(own_scripts):
            async with self._restored.writing() as session:
                for owner_id, name in scripts:
                    await session.execute(delete(WarmupRow).filter_by(owner_id=owner_id, name=name))
            self._report.kept.append(
                f"Tenants' warmup scripts that stay deleted: {len(scripts):,}."
            )

    async def _only_restored(self, query: Executable) -> set[Any]:
        return set(await self._read_restored(query)) - set(await self._read_replaced(query))

    async def _read_replaced(self, query: Executable) -> Sequence[Any]:
        async with self._reading_replaced() as session:
            return (await session.execute(query)).all()

    @asynccontextmanager
    async def _reading_replaced(self) -> AsyncIterator[AsyncSession]:
        try:
            async with self._replaced.reading() as session:
                yield session
        except StoreError as error:
            raise _Unreadable(str(error)) from error

    async def _read_restored(self, query: Executable) -> Sequence[Any]:
        async with self._restored.reading() as session:
            return (await session.execute(query)).all()

    @contextmanager
    def _step(self, subject: str) -> Iterator[None]:
        try:
            yield
        except _Unreadable as error:
            self._report.failures.append(f"The backup decides about {subject}. {error}")


async def _includes_usage(read_whole: _Read, read_part: _Read) -> bool:
    """Whether one database has counted every request that the other has."""
    days = select(UsageDayRow.requests, *UsageDayRow.__table__.primary_key)
    counted = {row[1:]: row.requests for row in await read_whole(days)}
    if any(counted.get(row[1:], 0) < row.requests for row in await read_part(days)):
        return False
    # Counts alone would pass two databases that have served different requests.
    position = UsageRequestRow.position
    requests = select(position, UsageRequestRow.request_id)
    for last in await read_part(requests.order_by(position.desc()).limit(1)):
        for same_place in await read_whole(requests.where(position == last.position)):
            return bool(same_place.request_id == last.request_id)
    return True


def _restored_less(entry: Any, backup_requests: int) -> bool:
    """Whether an audit entry is the restore of a backup that had served fewer requests."""
    if entry.action != _RESTORE:
        return False
    return bool(loaded(entry.details_json)["backup_requests"] < backup_requests)


def _changes(entry: Any, *fields: str) -> bool:
    """Whether an audit entry changes any of these fields of a key."""
    if entry.action != "key.update":
        return False
    details = loaded(entry.details_json)  # empty once the tenant is deleted
    return bool(details) and any(
        details["before"].get(name) != details["after"].get(name) for name in fields
    )


async def _key_in(change: AuditedChange, entry: Any) -> TenantKeyRow | None:
    """The key that an audit entry is about. The entries of a deleted tenant name none."""
    key_id = loaded(entry.details_json).get("before", {}).get("id")
    return await change.session.get(TenantKeyRow, key_id) if key_id else None


async def _named(change: AuditedChange, key: TenantKeyRow) -> str:
    tenant = await change.session.get_one(TenantRow, key.tenant_id)
    return f"The key {key.name!r} of {tenant.name!r} ({key.id})"


def _is_suspended(row: Any) -> bool:
    return config_of(row.plan_json or "{}", row.own_json).suspended
