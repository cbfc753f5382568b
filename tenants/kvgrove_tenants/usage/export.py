"""The rows of single requests, in the order in which they were stored."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import select

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.usage.money import amount_text, cache_savings, cost, price_text
from kvgrove_tenants.usage.tables import COUNTS, ERASED, PRICES, UsageRequestRow

_EPOCH = datetime.fromtimestamp(0, UTC)
_COPIED = ("request_id", "tenant_name", "tenant_id", "key_id", "end_user", "outcome", *COUNTS)


class RequestUsage(Struct, kw_only=True):
    cursor: str  # reads on from this row
    request_id: str
    ended_at: datetime
    tenant_name: str
    tenant_id: str
    key_id: str
    end_user: str
    outcome: str
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    output_tokens: int
    overhead_tokens: int
    sampled_choices: int
    quota_tokens: int
    input_price: str
    cached_input_price: str
    output_price: str
    cost: str
    cache_savings: str


class UsagePage(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[RequestUsage]
    has_more: bool
    next_cursor: str  # also on the last page, for the rows that are still to come


async def export_page(
    database: Database, after: int, limit: int, tenant_id: str | None = None
) -> UsagePage:
    """One page of request rows.

    A row that is stored later has a higher cursor, whenever its request ended.
    """
    query = (
        select(UsageRequestRow.__table__)
        .where(UsageRequestRow.position > after, UsageRequestRow.outcome != ERASED)
        .order_by(UsageRequestRow.position)
        .limit(limit + 1)
    )
    if tenant_id is not None:
        query = query.where(UsageRequestRow.tenant_id == tenant_id)
    async with database.reading() as session:
        rows = (await session.execute(query)).mappings().all()
    data = [_exported(dict(row)) for row in rows[:limit]]
    return UsagePage(
        data=data, has_more=len(rows) > limit, next_cursor=data[-1].cursor if data else str(after)
    )


def _exported(row: dict[Any, Any]) -> RequestUsage:
    fields = {name: row[name] for name in _COPIED}
    fields |= {name.removesuffix("_nanos"): price_text(row[name]) for name in PRICES}
    return RequestUsage(
        cursor=str(row["position"]),
        ended_at=_EPOCH + timedelta(milliseconds=row["ended_at_ms"]),
        cost=amount_text(cost(row)),
        cache_savings=amount_text(cache_savings(row)),
        **fields,
    )
