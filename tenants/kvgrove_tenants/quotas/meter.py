"""What one tenant, key or end user has in use on this gateway, and what is leased for it."""

import math
from collections.abc import Sequence

from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.quotas.bucket import RateLimit
from kvgrove_tenants.quotas.lease import (
    BUDGET_LEASE_SECONDS,
    Grant,
    LeaseDemand,
    LeaseRequest,
    PeerHoldings,
    QuotaLease,
    sole_budget_tokens,
    total_level,
)
from kvgrove_tenants.usage.scopes import month_of
from kvgrove_tenants.usage.spending import Spending

_NO_LIMITS = Quota()
_NOWHERE = PeerHoldings()
# After a recall, it leases nothing ahead of demand for this long, so that the caller gets its turn.
_YIELD_SECONDS = 1.0


class Meter:
    """One scope's use and lease on this gateway.

    Call `advance` first: the other methods act at the time last given to it.
    """

    def __init__(
        self, scope: str, tenant_id: str, spending: Spending, changed: set["Meter"]
    ) -> None:
        """It adds itself to `changed` when its lease is to be renewed."""
        self.scope = scope
        self.tenant_id = tenant_id
        self.quota = _NO_LIMITS
        self.is_limited = False
        self.requests = RateLimit()
        self.tokens = RateLimit()
        self.running_requests = 0
        self.unsettled_requests = 0  # the running ones, and those whose account is still to come
        self.reserved_tokens = 0  # by unsettled requests; not yet in the totals
        self.demands: list[LeaseDemand] = []  # of the requests that wait for a renewal
        self.elsewhere = _NOWHERE
        self.is_sole = False  # whether no other gateway holds any of it
        self.has_row = False  # whether the database may hold a lease for it
        self.used_at = -math.inf
        self.unix_now = 0.0
        self._now = -math.inf
        self._spending = spending
        self._changed = changed
        self._leased_tokens = 0
        self._leased_concurrency = 0
        self._lease_ends_at = math.inf
        self._was_used = False  # since the last renewal
        self._is_recalled = False
        self._yields_until = -math.inf
        self._includes_pool = False

    def advance(self, now: float, unix_now: float) -> None:
        self._now, self.unix_now = now, unix_now
        self.requests.drain(now)
        self.tokens.drain(now)
        if now > self._lease_ends_at:
            self._leased_tokens = 0

    def apply(self, quota: Quota) -> None:
        """Put limits in force. A lease from before a limit was lowered cannot be relied on."""
        if quota is self.quota:
            return
        if _is_tighter(quota.monthly_token_budget, self.quota.monthly_token_budget):
            self._leased_tokens = 0
        if _is_tighter(quota.max_concurrent_requests, self.quota.max_concurrent_requests):
            self._leased_concurrency = 0
        self.quota = quota
        self.requests.set_limit(quota.requests_per_minute, self._now)
        self.tokens.set_limit(quota.tokens_per_minute, self._now)
        self.is_limited = any(getattr(quota, name) is not None for name in Quota.__struct_fields__)

    # What is left.

    def spent_tokens(self) -> int:
        """The tokens spent this month.

        Other gateways may have stored more since the last renewal.
        """
        return self._spending.tokens((self.scope, month_of(self.unix_now)))

    def free_budget_tokens(self) -> float:
        """The budget that is neither spent nor reserved.

        Infinite without a budget, and negative past it.
        """
        budget = self.quota.monthly_token_budget
        if budget is None:
            return math.inf
        return budget - self.spent_tokens() - self.reserved_tokens - self.elsewhere.used_tokens

    def spendable_tokens(self) -> float:
        """The part of `free_budget_tokens` that this gateway has leased."""
        if self.quota.monthly_token_budget is None:
            return math.inf
        return min(self._leased_tokens - self._used_tokens(), self.free_budget_tokens())

    def covers(self, demand: LeaseDemand) -> bool:
        """Whether this gateway's lease has room."""
        if self.spendable_tokens() < demand.min_budget_tokens:
            return False
        if not demand.requests:
            return True
        is_capped = self.quota.max_concurrent_requests is not None
        if is_capped and self.running_requests >= self._leased_concurrency:
            return False
        return self.requests.covers(1) and self.tokens.covers(demand.tokens)

    def fits(self, demand: LeaseDemand) -> bool:
        """Whether the limits have room, on all gateways together, as of the last renewal."""
        if self.free_budget_tokens() < demand.min_budget_tokens:
            return False
        if not demand.requests:
            return True
        most = self.quota.max_concurrent_requests
        if most is not None and self.running_requests + self.elsewhere.running_requests >= most:
            return False
        waits = self.requests.seconds_until_room(1), self.tokens.seconds_until_room(demand.tokens)
        return not any(waits)

    @property
    def is_in_use(self) -> bool:
        """Whether forgetting it would lose anything but its lease."""
        if self.unsettled_requests or self.demands:
            return True
        if not self.is_limited:
            return False
        if self._spending.unstored_tokens(self.scope):
            return True
        return any(rate.own.size and rate.own.level for rate in (self.requests, self.tokens))

    # The lease.

    def note_use(self) -> None:
        """A request was admitted or topped up. Other gateways learn of it at the next renewal."""
        self.used_at = self._now
        self._was_used = True
        if not self.is_sole:
            self.schedule_renewal()

    def schedule_renewal(self) -> None:
        if self.is_limited or self.has_row:
            self._changed.add(self)

    def recall(self) -> None:
        """Give back what is not in use, at the next renewal."""
        self._is_recalled = True
        self.schedule_renewal()

    def hold_as_sole(self, inherited: Sequence[QuotaLease] = ()) -> None:
        """Hold what the lease for every scope gives. `inherited` have earlier gateways' levels."""
        self.is_sole = True
        self.elsewhere = _NOWHERE
        self._includes_pool |= bool(inherited)
        self._leased_concurrency = self.quota.max_concurrent_requests or 0
        for name, rate in (("requests", self.requests), ("tokens", self.tokens)):
            level = total_level(inherited, name, rate.limit or 0, self.unix_now) if inherited else 0
            rate.hold_whole(level)
        limit = self.quota.monthly_token_budget
        if limit is not None and not self.has_row:
            stored = self._spending.stored_tokens((self.scope, month_of(self.unix_now)))
            self._leased_tokens = 0 if stored is None else sole_budget_tokens(limit, stored)
            self._lease_ends_at = math.inf

    def levels(self) -> QuotaLease | None:
        """The state of its per-minute limits, for the journal. None if it has none."""
        if not (self.requests.limit or self.tokens.limit):
            return None
        return QuotaLease(
            at=self.unix_now, requests=self.requests.share(), tokens=self.tokens.share()
        )

    def begin_renewal(self, storing_tokens: int) -> LeaseRequest:
        """The request for this scope's renewal.

        `storing_tokens` are in the batch of usage that the same transaction stores.

        What is given back is given up here, before the database hears of it. So the meter never
        holds more than its row, whatever becomes of the transaction.
        """
        quota, is_recalled = self.quota, self._is_recalled
        used_tokens = 0 if quota.monthly_token_budget is None else self._used_tokens()
        running_requests = 0 if quota.max_concurrent_requests is None else self.running_requests
        if is_recalled:
            self._leased_tokens = min(self._leased_tokens, used_tokens)
            self._leased_concurrency = min(self._leased_concurrency, running_requests)
            self.requests.own.size = self.tokens.own.size = 0
            self._yields_until = self._now + _YIELD_SECONDS
        held = QuotaLease(
            at=self.unix_now,
            budget_tokens=max(self._leased_tokens - storing_tokens, 0),
            used_tokens=max(used_tokens - storing_tokens, 0),
            concurrency=self._leased_concurrency,
            running_requests=running_requests,
            requests=self.requests.share(),
            tokens=self.tokens.share(),
        )
        is_busy = self._was_used or bool(self.demands)
        self.has_row = True
        self._was_used = self._is_recalled = False
        return LeaseRequest(
            scope=self.scope,
            tenant_id=self.tenant_id,
            quota=quota,
            held=held,
            demands=() if is_recalled else tuple(self.demands),
            takes_spare=is_busy and self._now >= self._yields_until,
            includes_pool=self._includes_pool,
        )

    def finish_renewal(self, request: LeaseRequest, grant: Grant) -> None:
        lease, quota = grant.lease, self.quota
        budget_fell = _is_tighter(quota.monthly_token_budget, request.quota.monthly_token_budget)
        self._leased_tokens = 0 if budget_fell else lease.budget_tokens
        self._lease_ends_at = self._now + BUDGET_LEASE_SECONDS
        cap_fell = _is_tighter(quota.max_concurrent_requests, request.quota.max_concurrent_requests)
        self._leased_concurrency = 0 if cap_fell else lease.concurrency
        self.requests.renew(request.held.requests, lease.requests, grant.elsewhere.requests_level)
        self.tokens.renew(request.held.tokens, lease.tokens, grant.elsewhere.tokens_level)
        self.elsewhere = grant.elsewhere
        self.has_row = not lease.is_empty or bool(lease.used_tokens or lease.running_requests)
        if request.includes_pool:
            self._includes_pool = False
        if self.is_sole:
            self.hold_as_sole()

    def _used_tokens(self) -> int:
        return self.reserved_tokens + self._spending.unstored_tokens(self.scope)


def _is_tighter(limit: int | None, before: int | None) -> bool:
    return limit is not None and (before is None or limit < before)
