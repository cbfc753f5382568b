"""Reads the monthly totals into memory, and again where another gateway has added to them."""

from collections.abc import Collection

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.database import Database
from kvgrove_tenants.usage.scopes import END_USER_PREFIX, budgets
from kvgrove_tenants.usage.spending import Budget, Spending
from kvgrove_tenants.usage.tables import UsageMonthRow, UsageRequestRow

# Further behind than this, reading every total is the cheaper way to catch up.
_MOST_NEW_ROWS = 5000
_SCOPES_A_QUERY = 1000
_TOTALS = select(UsageMonthRow.scope, UsageMonthRow.month, UsageMonthRow.quota_tokens)


class TotalsReader:
    def __init__(self, database: Database, spending: Spending) -> None:
        self._database = database
        self._spending = spending
        self._position: int | None = None  # of the last request that the totals include

    async def catch_up(self) -> None:
        """One query, if no request has been written since. Raises `StoreError`."""
        async with self._database.reading() as session:
            last = await session.scalar(select(func.max(UsageRequestRow.position))) or 0
            if self._position is None or not 0 <= last - self._position <= _MOST_NEW_ROWS:
                await self._read_all(session)
            elif last > self._position:
                await self._read(session, await _changed(session, self._position))
        self._position = last

    async def _read_all(self, session: AsyncSession) -> None:
        resident = _TOTALS.where(
            UsageMonthRow.month >= self._spending.first_month,
            ~UsageMonthRow.scope.startswith(END_USER_PREFIX),
        )
        for scope, month, tokens in await session.execute(resident):
            self._spending.set_stored((scope, month), tokens)
        await self._read(session, self._spending.on_demand())

    async def _read(self, session: AsyncSession, wanted: Collection[Budget]) -> None:
        for month in {month for _, month in wanted}:
            scopes = [scope for scope, each in wanted if each == month]
            for start in range(0, len(scopes), _SCOPES_A_QUERY):
                some = UsageMonthRow.scope.in_(scopes[start : start + _SCOPES_A_QUERY])
                query = _TOTALS.where(UsageMonthRow.month == month, some)
                for scope, _, tokens in await session.execute(query):
                    self._spending.set_stored((scope, month), tokens)


async def _changed(session: AsyncSession, after: int) -> set[Budget]:
    row = UsageRequestRow
    query = select(row.tenant_id, row.key_id, row.end_user, row.ended_at_ms)
    return {
        budget
        for tenant_id, key_id, end_user, ms in await session.execute(
            query.where(row.position > after)
        )
        for budget in budgets(tenant_id, key_id, end_user, ms / 1000)
    }
