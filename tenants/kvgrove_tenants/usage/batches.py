"""The changes to the usage tables. Each is safe to repeat, and a connection is a writing one."""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Any

from sqlalchemy import delete, insert, literal, or_, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import ErasureRow, Row
from kvgrove_tenants.quotas.tables import QuotaLeaseRow
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.money import nanos
from kvgrove_tenants.usage.scopes import (
    END_USER_PREFIX,
    Budget,
    budgets_of,
    end_user_scope,
    key_scope,
    tenant_scope,
)
from kvgrove_tenants.usage.tables import (
    COUNTS,
    ERASED,
    PRICES,
    UsageDayRow,
    UsageMonthRow,
    UsageRequestRow,
)

BATCH_ROWS = 500
_DAY_KEY = ("tenant_id", "day", "key_id", "outcome", *PRICES)
_DAY_MS = 86_400_000
_ERASED_ROWS = 2000  # in one transaction
_BLANK = {
    **dict.fromkeys(("tenant_id", "tenant_name", "key_id", "end_user"), ""),
    **dict.fromkeys((*COUNTS, *PRICES), 0),
    "outcome": ERASED,
}


def day_of(unix_seconds: float) -> date:
    return datetime.fromtimestamp(unix_seconds // 1, UTC).date()


async def store_entries(
    connection: AsyncConnection, entries: Sequence[UsageEntry]
) -> dict[Budget, int]:
    """Store the entries that are not stored yet, and add them to their days and months.

    Returns the stored total of every scope and month that the entries count against. A deleted
    tenant's entries count only in their days.
    """
    if not entries:
        return {}
    fresh = {entry.request_id: entry for entry in entries}
    erasures = ErasureRow.tenant_id.in_({entry.tenant_id for entry in entries})
    erased = set(await connection.scalars(select(ErasureRow.tenant_id).where(erasures)))
    living = [entry for entry in entries if entry.tenant_id not in erased]
    months = {budget: 0 for entry in living for budget in budgets_of(entry)}
    # A commit can succeed and its answer be lost, and a journal can hold what was stored.
    stored = select(UsageRequestRow.request_id).where(UsageRequestRow.request_id.in_(fresh))
    for request_id in await connection.scalars(stored):
        del fresh[request_id]
    for entry in fresh.values():
        for budget in () if entry.tenant_id in erased else budgets_of(entry):
            months[budget] += entry.quota_tokens
    if fresh:
        rows = [_request(entry, entry.tenant_id in erased) for entry in fresh.values()]
        await connection.execute(insert(UsageRequestRow), rows)
        await connection.execute(
            _adding(connection, UsageDayRow, ["requests", *COUNTS]), _days([*fresh.values()])
        )
    if not months:
        return {}
    totals = await connection.execute(
        _adding(connection, UsageMonthRow, ["quota_tokens"]).returning(
            UsageMonthRow.scope, UsageMonthRow.month, UsageMonthRow.quota_tokens
        ),
        [
            {"scope": scope, "month": month, "quota_tokens": tokens}
            for (scope, month), tokens in months.items()
        ],
    )
    return {(scope, month): tokens for scope, month, tokens in totals}


async def remove_requests(
    connection: AsyncConnection, before_unix_seconds: float, most_rows: int
) -> int:
    """Remove old request rows, which their days already include, and return how many."""
    old = (
        select(UsageRequestRow.position)
        .where(UsageRequestRow.ended_at_ms < int(before_unix_seconds * 1000))
        .limit(most_rows)
    )
    removal = delete(UsageRequestRow).where(UsageRequestRow.position.in_(old))
    return (await connection.execute(removal)).rowcount


async def remove_end_user_totals(
    connection: AsyncConnection, before_month: str, most_rows: int
) -> int:
    """Remove end users' totals of past months, which nothing reads, and return how many."""
    row = UsageMonthRow
    is_old = row.month < before_month
    old = select(row.scope).where(is_old, row.scope.startswith(END_USER_PREFIX)).limit(most_rows)
    removal = delete(row).where(is_old, row.scope.in_(old.correlate(None)))
    return (await connection.execute(removal)).rowcount


async def erase_usage(database: Database, tenant_id: str) -> None:
    """Blank a deleted tenant's request rows and remove its budgets and leases. Its days stay."""
    request, scope = UsageRequestRow, UsageMonthRow.scope
    positions = select(request.position).filter_by(tenant_id=tenant_id).limit(_ERASED_ROWS)
    day_ms = request.ended_at_ms - request.ended_at_ms % _DAY_MS
    blanking = update(request).where(request.position.in_(positions))
    keys = select(literal(key_scope("")) + UsageDayRow.key_id).where(
        UsageDayRow.tenant_id == tenant_id
    )
    own = or_(
        scope == tenant_scope(tenant_id),
        scope.in_(keys),
        scope.startswith(end_user_scope(tenant_id, "")),
    )
    scopes = select(scope).where(own).limit(_ERASED_ROWS).correlate(None)
    for change in (
        blanking.values(**_BLANK, ended_at_ms=day_ms),
        delete(UsageMonthRow).where(scope.in_(scopes)),
        delete(QuotaLeaseRow).filter_by(tenant_id=tenant_id),
    ):
        changed_rows = _ERASED_ROWS
        while changed_rows >= _ERASED_ROWS:
            async with database.writing() as session:
                changed_rows = (await (await session.connection()).execute(change)).rowcount


def _adding(
    connection: AsyncConnection, row: type[Row], sums: Sequence[str]
) -> postgresql.Insert | sqlite.Insert:
    """An insert that adds to `sums` where the row exists."""
    table = Row.metadata.tables[row.__tablename__]
    is_postgresql = connection.dialect.name == "postgresql"
    upsert = postgresql.insert(table) if is_postgresql else sqlite.insert(table)
    return upsert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={name: table.c[name] + upsert.excluded[name] for name in sums},
    )


def _identity(entry: UsageEntry) -> dict[str, Any]:
    return {
        "tenant_id": entry.tenant_id,
        "tenant_name": entry.tenant_name,
        "key_id": entry.key_id,
        "outcome": entry.outcome,
        "input_price_nanos": nanos(entry.input_price),
        "cached_input_price_nanos": nanos(entry.cached_input_price),
        "output_price_nanos": nanos(entry.output_price),
    }


def _request(entry: UsageEntry, erased: bool) -> dict[str, Any]:
    ms = int(entry.ended_at * 1000)
    if erased:
        return {"request_id": entry.request_id, "ended_at_ms": ms - ms % _DAY_MS, **_BLANK}
    return {
        "request_id": entry.request_id,
        "ended_at_ms": ms,
        "end_user": entry.end_user,
        **_identity(entry),
        **{name: getattr(entry, name) for name in COUNTS},
    }


def _days(entries: Sequence[UsageEntry]) -> list[dict[str, Any]]:
    days: dict[tuple[object, ...], dict[str, Any]] = {}
    for entry in entries:
        empty = {"day": day_of(entry.ended_at), "requests": 0, **dict.fromkeys(COUNTS, 0)}
        empty |= _identity(entry)
        day = days.setdefault(tuple(empty[name] for name in _DAY_KEY), empty)
        if entry.is_request:
            day["requests"] += 1
        for name in COUNTS:
            day[name] += getattr(entry, name)
    return list(days.values())
