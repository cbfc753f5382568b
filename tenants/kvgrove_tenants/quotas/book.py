"""Every meter in use, and the one step that reserves from a request's three."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from kvgrove_tenants.callers import Caller
from kvgrove_tenants.quotas.denial import Denial, Obstacle
from kvgrove_tenants.quotas.meter import Meter, Totals, rate_allowance
from kvgrove_tenants.quotas.news import Hold, QuotaNews
from kvgrove_tenants.quotas.reservation import OUTPUT_STEP_TOKENS, Reservation
from kvgrove_tenants.quotas.status import Allowance, QuotaStatus, Rates
from kvgrove_tenants.terms import Quota
from kvgrove_tenants.usage.scopes import end_user_scope, key_scope, month_of, tenant_scope

# Twice what a reservation can add, so idle meters go faster than new ones come.
_SWEPT_METERS = 6


class Quotas:
    """Limits are read from each `Caller`, so give the newest. `end_user` is an `end_user_hash`."""

    def __init__(
        self,
        totals: Totals,
        clock: Callable[[], float] = time.monotonic,
        unix_clock: Callable[[], float] = time.time,
    ) -> None:
        self._totals = totals
        self._clock = clock
        self._unix_clock = unix_clock
        self._meters: OrderedDict[str, Meter] = OrderedDict()  # by scope, in the order of the sweep
        self._busy: set[Meter] = set()  # those that may have news for the other gateways
        self._elsewhere: dict[str, dict[str, Hold]] = {}  # by gateway and scope

    @property
    def tracked_scopes(self) -> int:
        return len(self._meters)

    async def load(self, caller: Caller, end_user: str) -> None:
        """Fetch the totals that `reserve` will read. Raises StoreError."""
        for scope, quota in _scopes(caller, end_user):
            if quota.monthly_token_budget is not None:
                await self._totals.load(scope, month_of(self._unix_clock()))

    def reserve(
        self, caller: Caller, end_user: str, prompt_tokens: int, max_output_tokens: int
    ) -> Reservation:
        """Reserve from every scope, or from none and raise the `Denial` that lasts longest."""
        meters, unix_now = self._current(caller, end_user), self._unix_clock()
        # The estimate never makes a request larger than a limit, or it would be refused for ever.
        estimate = min(max_output_tokens, OUTPUT_STEP_TOKENS)
        for meter in meters:
            if meter.tokens.limit is not None:
                estimate = max(0, min(estimate, meter.tokens.limit - prompt_tokens))
            estimate = int(
                min(estimate, max(1, meter.free_budget_tokens(unix_now) - prompt_tokens))
            )
        denials = [d for meter in meters for d in meter.denials(prompt_tokens, estimate, unix_now)]
        if denials:
            raise max(denials, key=_severity)
        self._meters.update((meter.scope, meter) for meter in meters)
        self._busy.update(meters)
        reservation = Reservation(
            meters, prompt_tokens, estimate, max_output_tokens, self._clock, self._unix_clock
        )
        self._forget_idle()
        return reservation

    def apply(self, caller: Caller, end_user: str) -> None:
        """Put changed limits in force for running requests."""
        self._current(caller, end_user)

    def rates(self, caller: Caller, end_user: str) -> Rates:
        meters, unix_now = self._current(caller, end_user), self._unix_clock()
        return Rates(
            _tightest(rate_allowance(meter.requests, unix_now) for meter in meters),
            _tightest(rate_allowance(meter.tokens, unix_now) for meter in meters),
        )

    async def status(self, caller: Caller) -> QuotaStatus:
        await self.load(caller, "")
        tenant, key = self._current(caller, "")
        unix_now = self._unix_clock()
        return QuotaStatus(tenant.allowances(unix_now), key.allowances(unix_now))

    def news(self, *, with_levels: bool = False) -> QuotaNews:
        """For the other gateways. What was added is in the news only once."""
        news = QuotaNews()
        for meter in self._busy:
            if hold := meter.hold():
                news.holds[meter.scope] = hold
            added = meter.requests.take_untold(), meter.tokens.take_untold()
            if any(added):
                news.added[meter.scope] = meter.rate_use(*added)
        self._busy = {meter for meter in self._busy if meter.unsettled_requests}
        now = self._clock()
        for meter in self._meters.values() if with_levels else ():
            meter.drain(now)
            if any(levels := (meter.requests.level, meter.tokens.level)):
                news.levels[meter.scope] = meter.rate_use(*levels)
        return news

    def hear(self, gateway: str, news: QuotaNews, *, late: bool = False) -> None:
        """Of news that is `late`, only the holds are still true."""
        self._elsewhere[gateway] = news.holds
        if late:
            return
        for scope, use in news.added.items():
            meter = self._tracked(scope)
            meter.requests.hear(use.requests_per_minute, use.requests, 0)
            meter.tokens.hear(use.tokens_per_minute, use.tokens, 0)
        for scope, use in news.levels.items():
            meter = self._tracked(scope)
            meter.requests.hear(use.requests_per_minute, 0, use.requests)
            meter.tokens.hear(use.tokens_per_minute, 0, use.tokens)

    def release(self, gateway: str) -> None:
        """Free what a gateway held. What it added to the buckets drains as usual."""
        self._elsewhere.pop(gateway, None)

    def _tracked(self, scope: str) -> Meter:
        self._forget_idle()
        meter = self._meters[scope] = self._drained(scope)
        return meter

    def _drained(self, scope: str) -> Meter:
        meter = self._meters.get(scope) or Meter(scope, self._totals, self._elsewhere)
        meter.drain(self._clock())
        return meter

    def _current(self, caller: Caller, end_user: str) -> list[Meter]:
        """The caller's meters, brought up to date. One that is not tracked stays untracked."""
        meters = []
        for scope, quota in _scopes(caller, end_user):
            meter = self._drained(scope)
            meter.apply(quota)
            meters.append(meter)
        return meters

    def _forget_idle(self) -> None:
        now = self._clock()
        for _ in range(min(_SWEPT_METERS, len(self._meters))):
            scope, meter = self._meters.popitem(last=False)
            meter.drain(now)
            if not meter.idle:
                self._meters[scope] = meter


def _scopes(caller: Caller, end_user: str) -> list[tuple[str, Quota]]:
    scopes: list[tuple[str, Quota]] = [
        (tenant_scope(caller.tenant_id), caller.terms),
        (key_scope(caller.key_id), caller.key_quota),
    ]
    if end_user:
        scope = end_user_scope(caller.tenant_id, end_user)
        scopes.append((scope, caller.terms.end_user_quota))
    return scopes


def _severity(denial: Denial) -> tuple[float, bool]:
    """A shorter prompt is no remedy for a caller who can run nothing, so that is said first."""
    seconds = math.inf if denial.retry_seconds is None else denial.retry_seconds
    return seconds, denial.obstacle is not Obstacle.PROMPT_TOO_LARGE


def _tightest(allowances: Iterable[Allowance | None]) -> Allowance | None:
    return min(filter(None, allowances), key=lambda each: each.remaining, default=None)
