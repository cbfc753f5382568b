"""What each scope has spent in a month, in memory: the stored total plus the unstored entries."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from cachetools import LRUCache
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.scopes import END_USER_PREFIX, Budget, budgets_of
from kvgrove_tenants.usage.tables import UsageMonthRow

Key = TypeVar("Key")


class Spending:
    """Monthly token totals, by scope.

    A stored total is exact on the only gateway. On one of several it may be too low.
    """

    def __init__(self, max_end_users: int) -> None:
        self.max_end_users = max_end_users
        self._stored: dict[Budget, int] = {}  # of tenants and keys
        self._end_users: LRUCache[Budget, int] = LRUCache(max_end_users)
        self._has_all_end_users = False
        self._unstored: Counter[Budget] = Counter()
        self._unstored_by_scope: Counter[str] = Counter()

    def stored_tokens(self, budget: Budget) -> int | None:
        """A budget's stored total. None for an end user whose total may be only in the database."""
        if budget[0].startswith(END_USER_PREFIX):
            return self._end_users.get(budget, 0 if self._has_all_end_users else None)
        return self._stored.get(budget, 0)

    def unstored_tokens(self, scope: str) -> int:
        """A scope's tokens that are not stored yet, of any month."""
        return self._unstored_by_scope[scope]

    def tokens(self, budget: Budget) -> int:
        return (self.stored_tokens(budget) or 0) + self._unstored[budget]

    def replace_stored(self, totals: Mapping[Budget, int]) -> None:
        """Take in what `read_totals` returned."""
        self._stored.clear()
        self._end_users.clear()
        self._has_all_end_users = True
        self.update_stored(totals)

    def update_stored(self, totals: Mapping[Budget, int]) -> None:
        """Take in stored totals.

        A total only grows, so an older value never replaces a newer one.
        """
        for budget, tokens in totals.items():
            if not budget[0].startswith(END_USER_PREFIX):
                self._stored[budget] = max(tokens, self._stored.get(budget, 0))
                continue
            if budget not in self._end_users and len(self._end_users) == self.max_end_users:
                self._has_all_end_users = False  # another one is about to be evicted
            self._end_users[budget] = max(tokens, self._end_users.get(budget, 0))

    def add_unstored(self, entry: UsageEntry) -> None:
        self._count_unstored(entry, entry.quota_tokens)

    def remove_unstored(self, entry: UsageEntry) -> None:
        self._count_unstored(entry, -entry.quota_tokens)

    def _count_unstored(self, entry: UsageEntry, tokens: int) -> None:
        for budget in budgets_of(entry):
            _add(self._unstored, budget, tokens)
            _add(self._unstored_by_scope, budget[0], tokens)


async def read_totals(
    connection: AsyncConnection, first_month: str, max_end_users: int
) -> dict[Budget, int]:
    """Every tenant's and key's totals. Of end users, one more than fit, if there are so many."""
    row = UsageMonthRow
    query = select(row.scope, row.month, row.quota_tokens).where(row.month >= first_month)
    is_end_user = row.scope.startswith(END_USER_PREFIX)
    totals = {}
    for part in (query.where(~is_end_user), query.where(is_end_user).limit(max_end_users + 1)):
        for scope, month, tokens in await connection.execute(part):
            totals[scope, month] = tokens
    return totals


def _add(counts: Counter[Key], key: Key, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
