"""What each scope has spent in a month, in memory: the stored total plus the unwritten entries."""

from collections import Counter, OrderedDict

from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.scopes import END_USER_PREFIX, budgets_of

Budget = tuple[str, str]  # a scope and a month


class Spending:
    """Tenants and keys are all held from `first_month` on; other totals only while in use."""

    def __init__(self, first_month: str, most_on_demand: int) -> None:
        self.first_month = first_month
        self._most_on_demand = most_on_demand
        self._resident: dict[Budget, int] = {}
        self._on_demand: OrderedDict[Budget, int] = OrderedDict()
        self._unwritten: Counter[Budget] = Counter()

    def knows(self, budget: Budget) -> bool:
        return self._is_resident(budget) or budget in self._on_demand

    def on_demand(self) -> list[Budget]:
        return list(self._on_demand)

    def tokens(self, budget: Budget) -> int:
        if budget in self._on_demand:
            self._on_demand.move_to_end(budget)
            return self._on_demand[budget] + self._unwritten[budget]
        return self._resident.get(budget, 0) + self._unwritten[budget]

    def set_stored(self, budget: Budget, tokens: int) -> None:
        if self._is_resident(budget):
            self._resident[budget] = tokens
            return
        self._on_demand[budget] = tokens
        if len(self._on_demand) > self._most_on_demand:
            self._on_demand.popitem(last=False)

    def add_unwritten(self, entry: UsageEntry) -> None:
        for budget in budgets_of(entry):
            self._unwritten[budget] += entry.quota_tokens

    def remove_unwritten(self, entry: UsageEntry) -> None:
        for budget in budgets_of(entry):
            self._unwritten[budget] -= entry.quota_tokens
            if not self._unwritten[budget]:
                del self._unwritten[budget]

    def _is_resident(self, budget: Budget) -> bool:
        scope, month = budget
        return month >= self.first_month and not scope.startswith(END_USER_PREFIX)
