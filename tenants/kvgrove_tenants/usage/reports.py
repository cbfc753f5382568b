"""Sums of usage over days. They read only the daily rows, so a roll-up cannot change them."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import RowMapping, func, select

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.usage.money import amount_text, cache_savings, cost
from kvgrove_tenants.usage.tables import COUNTS, PRICES, UsageDayRow

Grouping = Literal["tenant", "key", "day", "outcome"]
GROUP_FIELDS: dict[Grouping, tuple[str, ...]] = {
    "tenant": ("tenant_name", "tenant_id"),
    "key": ("key_id",),
    "day": ("day",),
    "outcome": ("outcome",),
}
MOST_REPORT_ROWS = 100_000
_SUMS = ("requests", *COUNTS)


class ReportTooLarge(Exception):
    """A report that would have too many rows. The message is fit to show."""


class UsageSum(Struct, kw_only=True, omit_defaults=True):
    """One row of a report.

    Of the first five fields, only those that the report is grouped by are present.
    """

    tenant_name: str | None = None
    tenant_id: str | None = None
    key_id: str | None = None
    day: date | None = None
    outcome: str | None = None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    output_tokens: int
    overhead_tokens: int
    sampled_choices: int
    quota_tokens: int
    cost: str
    cache_savings: str


class UsageReport(Struct, kw_only=True):
    start: date
    end: date
    total: UsageSum
    data: list[UsageSum]


def columns(group_by: Collection[Grouping]) -> list[str]:
    """The fields that a report's rows have."""
    return [*_group_fields(group_by), *_SUMS, "cost", "cache_savings"]


def _group_fields(group_by: Collection[Grouping]) -> list[str]:
    return [name for group, names in GROUP_FIELDS.items() if group in group_by for name in names]


async def usage_report(
    database: Database,
    start: date,
    end: date,
    group_by: Collection[Grouping],
    tenant_id: str | None = None,
    most_rows: int = MOST_REPORT_ROWS,
) -> UsageReport:
    """The usage between two days.

    Both days are included. Raises `ReportTooLarge` or `StoreError`.
    """
    fields = _group_fields(group_by)
    day = UsageDayRow.__table__.c
    groups = [day[name] for name in (*fields, *PRICES)]
    query = (
        select(*groups, *(func.sum(day[name]).label(name) for name in _SUMS))
        .where(UsageDayRow.day.between(start, end))
        .group_by(*groups)
        .limit(most_rows + 1)
    )
    if tenant_id is not None:
        query = query.where(UsageDayRow.tenant_id == tenant_id)
    async with database.reading() as session:
        rows = (await session.execute(query)).mappings().all()
    if len(rows) > most_rows:
        raise ReportTooLarge(
            f"The report would have more than {most_rows:,} rows. "
            "Ask for fewer days or group by less."
        )
    total, data = await asyncio.to_thread(_priced, rows, fields)
    return UsageReport(start=start, end=end, total=total, data=data)


def _priced(rows: Sequence[RowMapping], fields: list[str]) -> tuple[UsageSum, list[UsageSum]]:
    """The sums with their cost. Money is multiplied here, where whole numbers cannot overflow."""
    total: Counter[str] = Counter()
    groups: dict[tuple[Any, ...], Counter[str]] = {}
    for row in rows:
        sums = {name: int(row[name]) for name in (*_SUMS, *PRICES)}
        sums |= {"cost": cost(sums), "cache_savings": cache_savings(sums)}
        total.update(sums)
        groups.setdefault(tuple(row[name] for name in fields), Counter()).update(sums)
    data = [_sum(dict(zip(fields, key, strict=True)), groups[key]) for key in sorted(groups)]
    return _sum({}, total), data


def _sum(group: Mapping[str, Any], sums: Counter[str]) -> UsageSum:
    counts: dict[str, Any] = {name: sums[name] for name in _SUMS}
    return UsageSum(
        **group,
        **counts,
        cost=amount_text(sums["cost"]),
        cache_savings=amount_text(sums["cache_savings"]),
    )
