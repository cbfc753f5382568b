"""What one tenant, key or end user has in use, and whether a further request fits."""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Literal, Protocol

from kvgrove_tenants.quotas.bucket import Bucket
from kvgrove_tenants.quotas.denial import Denial, Obstacle
from kvgrove_tenants.quotas.news import Hold, RateUse, sum_of
from kvgrove_tenants.quotas.status import Allowance, Allowances
from kvgrove_tenants.terms import Quota
from kvgrove_tenants.usage.scopes import END_USER_PREFIX, key_scope, month_of

Holder = Literal["tenant", "key", "end user"]

# Nobody knows when a running request will end, so this is only a fair time to ask again.
_UNKNOWN_WAIT_SECONDS = 1.0


class Totals(Protocol):
    """The part of the ledger that budgets rest on."""

    def spent_tokens(self, scope: str, month: str) -> int: ...
    async def load(self, scope: str, month: str) -> None: ...


class Meter:
    def __init__(
        self, scope: str, totals: Totals, elsewhere: Mapping[str, Mapping[str, Hold]]
    ) -> None:
        """`elsewhere` has the other gateways' holds, and goes on changing."""
        self.scope = scope
        self.quota = Quota()
        self.requests = Bucket()
        self.tokens = Bucket()
        self.running_requests = 0
        self.unsettled_requests = 0  # the running ones, and those whose account is still to come
        self.reserved_tokens = 0  # by unsettled requests; not yet in the totals
        self._holder = _holder_of(scope)
        self._elsewhere = elsewhere
        self._totals = totals

    @property
    def idle(self) -> bool:
        """Whether a new meter would say the same."""
        return not (self.unsettled_requests or self.requests.level or self.tokens.level)

    def drain(self, now: float) -> None:
        self.requests.drain(now)
        self.tokens.drain(now)

    def apply(self, quota: Quota) -> None:
        self.quota = quota
        self.requests.set_limit(quota.requests_per_minute)
        self.tokens.set_limit(quota.tokens_per_minute)

    def hold(self) -> Hold | None:
        """None if no other gateway has a use for it."""
        quota = self.quota
        limited = quota.max_concurrent_requests or quota.monthly_token_budget
        if not limited or not self.unsettled_requests:
            return None
        return Hold(self.running_requests, self.reserved_tokens)

    def rate_use(self, requests: float, tokens: float) -> RateUse:
        return RateUse(self.requests.limit, self.tokens.limit, requests, tokens)

    def free_budget_tokens(self, unix_now: float) -> float:
        """Neither spent nor reserved. Infinite without a budget, and negative past it."""
        budget = self.quota.monthly_token_budget
        if budget is None:
            return math.inf
        return budget - self._spent_tokens(unix_now) - self._held().reserved_tokens

    def denials(self, prompt_tokens: int, output_tokens: int, unix_now: float) -> Iterator[Denial]:
        """Every limit that stands in the way of a request with this estimate of its output."""
        yield from self._budget_denials(prompt_tokens, unix_now)
        quota, whose = self.quota, f"This {self._holder}"
        tokens = prompt_tokens + output_tokens
        if quota.tokens_per_minute is not None and prompt_tokens > quota.tokens_per_minute:
            limit = f"{quota.tokens_per_minute} tokens a minute"
            yield self._too_large(prompt_tokens, quota.tokens_per_minute, limit)
        elif wait_seconds := self.tokens.seconds_until_room(tokens):
            yield Denial(
                Obstacle.TOKEN_RATE,
                f"{whose} may use {quota.tokens_per_minute} tokens a minute and has "
                f"{_remaining(self.tokens)} left. The request needs {prompt_tokens} for its prompt "
                f"and {output_tokens} to begin its reply.",
                wait_seconds,
            )
        if wait_seconds := self.requests.seconds_until_room(1):
            problem = f"{whose} has reached its `requests_per_minute` of {self.requests.limit}."
            yield Denial(Obstacle.REQUEST_RATE, problem, wait_seconds)
        for name in ("requests_per_minute", "tokens_per_minute", "max_concurrent_requests"):
            if getattr(quota, name) == 0:
                problem = f"{whose}'s `{name}` is 0, which allows nothing."
                yield Denial(Obstacle.NOTHING_ALLOWED, problem, None)
        if 0 < (most := quota.max_concurrent_requests or 0) <= self._held().running_requests:
            problem = f"{whose} has reached its `max_concurrent_requests` of {most}."
            hearsay = self.running_requests < most
            yield Denial(Obstacle.CONCURRENCY, problem, _UNKNOWN_WAIT_SECONDS, by_hearsay=hearsay)

    def allowances(self, unix_now: float) -> Allowances:
        concurrency = budget = None
        if (limit := self.quota.max_concurrent_requests) is not None:
            concurrency = Allowance(limit, max(0, limit - self._held().running_requests))
        if (limit := self.quota.monthly_token_budget) is not None:
            resets_at = int(_next_month(unix_now).timestamp())
            remaining = int(max(0, self.free_budget_tokens(unix_now)))
            budget = Allowance(limit, remaining, round(resets_at - unix_now, 3), resets_at)
        return Allowances(
            rate_allowance(self.requests, unix_now),
            rate_allowance(self.tokens, unix_now),
            concurrency,
            budget,
        )

    def _budget_denials(self, prompt_tokens: int, unix_now: float) -> Iterator[Denial]:
        budget = self.quota.monthly_token_budget
        if budget is None or prompt_tokens < self.free_budget_tokens(unix_now):
            return
        unspent = max(0, budget - self._spent_tokens(unix_now))
        problem = (
            f"This {self._holder} has {unspent} of its monthly budget of {budget} tokens left, and "
            f"the request needs at least {prompt_tokens + 1}."
        )
        if prompt_tokens < unspent:
            problem += f" Running requests have reserved {self._held().reserved_tokens}."
            hearsay = prompt_tokens < unspent - self.reserved_tokens
            yield Denial(
                Obstacle.BUDGET_RESERVED, problem, _UNKNOWN_WAIT_SECONDS, by_hearsay=hearsay
            )
        elif unspent and prompt_tokens >= budget:
            limit = f"{budget} tokens a month, replies included"
            yield self._too_large(prompt_tokens, budget - 1, limit)
        else:
            problem += f" The budget resets on {_next_month(unix_now):%Y-%m-%d} at 00:00 UTC."
            yield Denial(Obstacle.BUDGET_SPENT, problem, None)

    def _too_large(self, prompt_tokens: int, most_tokens: int, limit: str) -> Denial:
        return Denial(
            Obstacle.PROMPT_TOO_LARGE,
            f"The prompt counts as {prompt_tokens} tokens, and this {self._holder} may use "
            f"{limit}, so it can never run. Shorten it.",
            None,
            most_tokens,
        )

    def _held(self) -> Hold:
        """On all gateways together."""
        others = sum_of(self._elsewhere, self.scope)
        return Hold(
            self.running_requests + others.running_requests,
            self.reserved_tokens + others.reserved_tokens,
        )

    def _spent_tokens(self, unix_now: float) -> int:
        return self._totals.spent_tokens(self.scope, month_of(unix_now))


def rate_allowance(bucket: Bucket, unix_now: float) -> Allowance | None:
    if bucket.limit is None:
        return None
    seconds = math.ceil(bucket.seconds_until_room(bucket.limit) * 1000) / 1000
    return Allowance(bucket.limit, _remaining(bucket), seconds, math.ceil(unix_now + seconds))


def _holder_of(scope: str) -> Holder:
    if scope.startswith(END_USER_PREFIX):
        return "end user"
    return "key" if scope.startswith(key_scope("")) else "tenant"


def _remaining(bucket: Bucket) -> int:
    return max(0, math.floor((bucket.limit or 0) - bucket.level))


def _next_month(unix_now: float) -> datetime:
    today = datetime.fromtimestamp(unix_now, UTC)
    return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
