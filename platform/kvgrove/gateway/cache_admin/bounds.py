"""What the rules let one request have of the pool, worked out without asking the worker."""

from kvgrove.gateway.preparation.lengths import ContextLimit, model_limit
from kvgrove.protocol import ModelInfo
from kvgrove_radix.accounting.accounts import UNLIMITED, Accounts
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.report import TenantReport
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.state import StateSize


class CacheBounds:
    """Each tenant's limits in one KV pool.

    It keeps empty accounts of the worker's own kind, so the two cannot round differently.
    """

    def __init__(self, info: ModelInfo, page_tokens: int, rules: Rules) -> None:
        self._model_limit = model_limit(info)
        self._page_tokens = page_tokens
        self._has_state = info.state is not None
        self._state = info.state or StateSize(page_tokens)
        self._capacity_pages = info.capacity_tokens // page_tokens
        self._most_pinned_pages = 0  # at least what the worker has pinned
        self.configure(rules)

    def configure(self, rules: Rules) -> None:
        policy = POLICIES[rules.policy]
        self._accounts = accounts = Accounts(self._capacity_pages, self._page_tokens)
        if self._has_state:
            accounts.overshoot_pages = self._state.largest_snapshot_pages - 1
        accounts.configure(rules, keeps_reserves=policy.keeps_reserves, lends=policy.lends)
        self._reserved_pages = sum(map(accounts.floor_pages, rules.shares))
        self._empty_reports: dict[Share, TenantReport] = {}

    def context_limit(self, tenant_id: str) -> ContextLimit:
        account = self._accounts[tenant_id]
        tokens = self._state.longest_tokens(min(account.limit_pages, self._capacity_pages))
        if tokens >= self._model_limit.tokens:
            return self._model_limit
        cap_tokens = account.share.max_tokens
        if cap_tokens is not None and cap_tokens // self._page_tokens == account.limit_pages:
            cause = f"its `cache_max_tokens` of {cap_tokens}"
            if cap_tokens % self._page_tokens:
                cause += " in whole pages"
        elif account.in_remainder:
            cause = "the part of the KV cache for tenants without `cache_reserved_tokens`"
        else:
            cause = "its partition of the KV cache (`cache_reserved_tokens`)"
        if self._has_state:
            cause += " less a sequence's state"
        statement = f"This tenant's maximum context length is {tokens} tokens, {cause}"
        return ContextLimit(tokens, statement)

    def empty_report(self, tenant_id: str) -> TenantReport:
        """What the worker would say of a tenant that it has not met."""
        share = self._accounts.rules.share_of(tenant_id)
        if share not in self._empty_reports:
            account, size = self._accounts[tenant_id], self._page_tokens
            is_limited = account.limit_pages != UNLIMITED
            self._empty_reports[share] = TenantReport(
                reserved_tokens=account.floor_pages * size,
                limit_tokens=account.limit_pages * size if is_limited else None,
            )
        return self._empty_reports[share]

    def sure_tokens(self, tenant_id: str) -> int:
        """The room that it has even if every reserve is full and every pin still stands."""
        account = self._accounts[tenant_id]
        open_pages = self._capacity_pages - self._reserved_pages + account.floor_pages
        return self._state.longest_tokens(
            min(account.limit_pages, open_pages) - self._most_pinned_pages
        )

    def expect_pin(self, tokens: int) -> None:
        budget_pages = int(self._capacity_pages * self._accounts.rules.max_pinned_fraction)
        pinned_pages = tokens // self._page_tokens + 1
        if self._has_state:
            pinned_pages += self._state.largest_snapshot_pages
        pages = min(self._most_pinned_pages + pinned_pages, budget_pages)
        self._most_pinned_pages = max(self._most_pinned_pages, pages)
