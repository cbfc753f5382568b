"""A lease, which is one gateway's part of a scope's limits, and the arithmetic of granting one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from kvgrove_tenants.directory.config import Quota

MINUTE_SECONDS = 60
# A gateway spends from a budget lease for this long after its last renewal.
BUDGET_LEASE_SECONDS = 3600
# Others respect it for this long after they have found its holder gone.
ABANDONED_LEASE_SECONDS = BUDGET_LEASE_SECONDS + 300


class RateShare(Struct, frozen=True, array_like=True):
    """A part of a per-minute limit: a bucket that holds `share` and drains at `share` a minute."""

    limit: int = 0
    share: int = 0
    level: float = 0.0
    # All the level that has ever come with shares from the pool. It is higher in the database than
    # in the holder's memory if the answer to a renewal was lost.
    moved_level: float = 0.0

    def level_after(self, seconds: float, limit: int) -> float:
        """The level under a new limit. Earlier use costs at most a minute under `limit`."""
        level = self.level if limit == self.limit else min(self.level, limit)
        drained = max(seconds, 0) * (self.share or self.limit) / MINUTE_SECONDS
        return max(level - drained, 0.0)

    def with_unseen_level(self, stored: "RateShare", age_seconds: float) -> "RateShare":
        """Add the level that a renewal moved into `stored` without the holder hearing of it."""
        unseen = stored.moved_level - self.moved_level
        unseen = min(unseen, stored.level_after(age_seconds, self.limit))
        if unseen <= 0:
            return self
        return replace(self, level=self.level + unseen, moved_level=stored.moved_level)


NO_SHARE = RateShare()


class QuotaLease(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One gateway's part of a scope's limits.

    It is stored as JSON, in the database and in the journal, so it may only gain fields.
    """

    at: float  # Unix seconds; when the levels were as given
    # What the holder may still add to the scope's monthly total. A lease has no month: the leases
    # together never exceed the budget, so they are as valid in a new month as in the old.
    budget_tokens: int = 0
    used_tokens: int = 0  # the part of them that is reserved, or spent and not yet stored
    concurrency: int = 0
    running_requests: int = 0
    requests: RateShare = NO_SHARE
    tokens: RateShare = NO_SHARE

    @property
    def is_empty(self) -> bool:
        rates = (self.requests, self.tokens)
        has_rates = any(rate.share or rate.level for rate in rates)
        return not (self.budget_tokens or self.concurrency or has_rates)

    def is_drained(self, unix_now: float) -> bool:
        rates = (self.requests, self.tokens)
        return not any(rate.level_after(unix_now - self.at, rate.limit) for rate in rates)

    def with_unseen_levels(self, stored: "QuotaLease") -> "QuotaLease":
        """A holder's own view, corrected by its row."""
        age_seconds = self.at - stored.at
        return replace(
            self,
            requests=self.requests.with_unseen_level(stored.requests, age_seconds),
            tokens=self.tokens.with_unseen_level(stored.tokens, age_seconds),
        )

    def used_up(self, unix_now: float) -> "QuotaLease":
        """The lease with full buckets, for a holder that has gone and may have used them."""

        def full(rate: RateShare) -> RateShare:
            level = rate.level_after(unix_now - self.at, rate.limit)
            return replace(rate, level=max(level, rate.share))

        return replace(self, at=unix_now, requests=full(self.requests), tokens=full(self.tokens))


@dataclass(frozen=True, slots=True)
class LeaseDemand:
    """What an admission or a top-up needs of a lease."""

    requests: int  # 1 for an admission. A top-up has 0, and per-minute limits never refuse it.
    tokens: int
    min_budget_tokens: int  # near the end of a budget, it can do with this many

    @property
    def budget_tokens(self) -> int:
        return max(self.tokens, self.min_budget_tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseRequest:
    """One scope's part in a renewal."""

    scope: str
    tenant_id: str
    quota: Quota
    held: QuotaLease
    demands: Sequence[LeaseDemand]  # of the requests that wait for this renewal
    takes_spare: bool  # whether to lease ahead of demand
    includes_pool: bool  # whether `held` already counts the levels of the unleased shares


@dataclass(frozen=True, slots=True)
class PeerHoldings:
    """What the other gateways have of a scope, as of a renewal."""

    holds_leases: bool = False
    used_tokens: int = 0
    running_requests: int = 0
    requests_level: float = 0.0
    tokens_level: float = 0.0


@dataclass(frozen=True, slots=True)
class Grant:
    lease: QuotaLease
    elsewhere: PeerHoldings
    pool: QuotaLease  # the shares of per-minute limits that nobody holds, with their levels


def sole_budget_tokens(budget: int, spent_tokens: int) -> int:
    """What the only gateway holds of a budget for which it has no row."""
    return max(budget - spent_tokens, 0) // 2


def grant(
    request: LeaseRequest,
    spent_tokens: int,
    others: Sequence[QuotaLease],
    unowned: Sequence[QuotaLease],
    gateways: int,
) -> Grant:
    """Renew a lease so that it and the other leases together stay within the limits.

    `others` are held by live gateways. Of the `unowned` ones, only budget tokens are still held.
    A lease shrinks only if the limits are overcommitted, as after one of them was lowered.
    """
    quota, held = request.quota, request.held
    admissions = [demand for demand in request.demands if demand.requests]
    spare_divisor = gateways if request.takes_spare else 0
    stranded_tokens = sum(lease.budget_tokens for lease in unowned)

    budget_tokens = 0
    if quota.monthly_token_budget is not None:
        leased_tokens = stranded_tokens + sum(lease.budget_tokens for lease in others)
        budget_tokens = _amount(
            available=quota.monthly_token_budget - spent_tokens - leased_tokens,
            held=held.budget_tokens,
            needed=held.used_tokens + sum(demand.budget_tokens for demand in request.demands),
            # Half stays in the database, so that a gateway that is lost strands at most half.
            spare_divisor=2 * spare_divisor,
        )
    concurrency = 0
    if quota.max_concurrent_requests is not None:
        concurrency = _amount(
            available=quota.max_concurrent_requests - sum(lease.concurrency for lease in others),
            held=held.concurrency,
            needed=held.running_requests + len(admissions),
            spare_divisor=spare_divisor,
        )

    def split(name: str, limit: int | None, wanted: int) -> _RateSplit:
        if not limit:
            return _RateSplit(NO_SHARE, NO_SHARE, 0.0)
        own: RateShare = getattr(held, name)
        pool_level = total_level(unowned, name, limit, held.at)
        if request.includes_pool:
            pool_level = max(pool_level - own.level, 0.0)
        available = limit - sum(getattr(lease, name).share for lease in others)
        fair_share = limit // spare_divisor if spare_divisor else 0
        own, pool = _take_share(own, max(available, 0), pool_level, fair_share, wanted)
        return _RateSplit(own, pool, pool.level + total_level(others, name, limit, held.at))

    requests = split("requests", quota.requests_per_minute, len(admissions))
    tokens = split("tokens", quota.tokens_per_minute, sum(each.tokens for each in admissions))
    lease = QuotaLease(
        at=held.at,
        budget_tokens=budget_tokens,
        used_tokens=held.used_tokens,
        concurrency=concurrency,
        running_requests=held.running_requests,
        requests=requests.own,
        tokens=tokens.own,
    )
    elsewhere = PeerHoldings(
        holds_leases=bool(others or stranded_tokens),
        used_tokens=stranded_tokens + sum(each.used_tokens for each in others),
        running_requests=sum(each.running_requests for each in others),
        requests_level=requests.level_elsewhere,
        tokens_level=tokens.level_elsewhere,
    )
    return Grant(
        lease, elsewhere, QuotaLease(at=held.at, requests=requests.pool, tokens=tokens.pool)
    )


def total_level(leases: Sequence[QuotaLease], name: str, limit: int, unix_now: float) -> float:
    """The leases' levels of one per-minute limit together. `name` is "requests" or "tokens"."""
    levels: list[float] = [
        getattr(lease, name).level_after(unix_now - lease.at, limit) for lease in leases
    ]
    return sum(levels)


@dataclass(frozen=True, slots=True)
class _RateSplit:
    own: RateShare
    pool: RateShare
    level_elsewhere: float


def _amount(*, available: int, held: int, needed: int, spare_divisor: int) -> int:
    spare = max(available - needed, 0) // spare_divisor if spare_divisor else 0
    return max(min(available, max(held, needed + spare)), 0)


def _take_share(
    own: RateShare, available: int, pool_level: float, fair_share: int, wanted: int
) -> tuple[RateShare, RateShare]:
    """Move share from the pool to a gateway. Returns the gateway's bucket and the pool's.

    A share comes with its part of the pool's level, so moving one refills nothing.
    """
    share, level = min(own.share, available), own.level
    if not share:
        pool_level += level
        level = 0.0
    pool_share = available - share
    taken = max(fair_share - share, 0)
    lacking = level + wanted - share
    if wanted and lacking > 0:
        pool_room = pool_share - pool_level
        needed = math.ceil(lacking * pool_share / pool_room) + 1 if pool_room > 0 else pool_share
        # Doubling keeps the number of renewals small while a tenant's traffic grows.
        taken = max(taken, needed, share)
    taken = min(taken, pool_share)
    if taken < pool_share:
        moved_level = pool_level * taken / pool_share
    else:
        moved_level = pool_level if share + taken else 0.0
    return (
        RateShare(own.limit, share + taken, level + moved_level, own.moved_level + moved_level),
        RateShare(own.limit, pool_share - taken, pool_level - moved_level),
    )
