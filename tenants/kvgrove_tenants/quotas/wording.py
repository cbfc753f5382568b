"""What a client is told of a meter: why its request is denied, and what is left of each limit."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime

from kvgrove_tenants.quotas.bucket import RateLimit
from kvgrove_tenants.quotas.denial import Denial, DenialReason
from kvgrove_tenants.quotas.meter import Meter
from kvgrove_tenants.quotas.status import Allowance, Allowances
from kvgrove_tenants.usage.scopes import END_USER_PREFIX, key_scope

# Nobody knows when a running request will end, so this is only a fair time to ask again.
_UNKNOWN_WAIT_SECONDS = 1.0


def denials(meter: Meter, prompt_tokens: int, output_tokens: int) -> Iterator[Denial]:
    """Every limit that stands in the way of a request with this estimate of its output."""
    yield from _budget_denials(meter, prompt_tokens)
    quota, whose = meter.quota, f"This {_holder(meter)}"
    if quota.tokens_per_minute is not None and prompt_tokens > quota.tokens_per_minute:
        limit = f"{quota.tokens_per_minute} tokens a minute"
        yield _too_large(meter, prompt_tokens, quota.tokens_per_minute, limit)
    elif wait_seconds := meter.tokens.seconds_until_room(prompt_tokens + output_tokens):
        yield Denial(
            DenialReason.TOKEN_RATE,
            f"{whose} may use {quota.tokens_per_minute} tokens a minute and has "
            f"{meter.tokens.remaining} left. The request needs {prompt_tokens} for its prompt "
            f"and {output_tokens} to begin its reply.",
            wait_seconds,
            is_certain=meter.tokens.is_held_whole,
        )
    if wait_seconds := meter.requests.seconds_until_room(1):
        problem = f"{whose} has reached its `requests_per_minute` of {meter.requests.limit}."
        is_certain = meter.requests.is_held_whole
        yield Denial(DenialReason.REQUEST_RATE, problem, wait_seconds, is_certain=is_certain)
    for name in ("requests_per_minute", "tokens_per_minute", "max_concurrent_requests"):
        if getattr(quota, name) == 0:
            problem = f"{whose}'s `{name}` is 0, which allows nothing."
            yield Denial(DenialReason.NOTHING_ALLOWED, problem, None)
    most = quota.max_concurrent_requests
    if most and _running_requests(meter) >= most:
        problem = f"{whose} has reached its `max_concurrent_requests` of {most}."
        is_certain = meter.running_requests >= most
        yield Denial(
            DenialReason.CONCURRENCY, problem, _UNKNOWN_WAIT_SECONDS, is_certain=is_certain
        )


def not_leased(meter: Meter) -> Denial:
    problem = f"What is left of this {_holder(meter)}'s limits is in use on other gateways."
    return Denial(DenialReason.NOT_LEASED, problem, _UNKNOWN_WAIT_SECONDS, is_certain=False)


def no_database() -> Denial:
    problem = "The request's limits cannot be checked, because the database is unavailable."
    return Denial(DenialReason.NO_DATABASE, problem, _UNKNOWN_WAIT_SECONDS)


def allowances(meter: Meter) -> Allowances:
    unix_now = meter.unix_now
    concurrency = budget = None
    if (limit := meter.quota.max_concurrent_requests) is not None:
        concurrency = Allowance(limit, max(0, limit - _running_requests(meter)))
    if (limit := meter.quota.monthly_token_budget) is not None:
        resets_at = int(_next_month(unix_now).timestamp())
        remaining = int(max(0, meter.free_budget_tokens()))
        budget = Allowance(limit, remaining, round(resets_at - unix_now, 3), resets_at)
    return Allowances(
        rate_allowance(meter.requests, unix_now),
        rate_allowance(meter.tokens, unix_now),
        concurrency,
        budget,
    )


def rate_allowance(rate: RateLimit, unix_now: float) -> Allowance | None:
    if rate.limit is None:
        return None
    seconds = math.ceil(rate.seconds_until_room(rate.limit) * 1000) / 1000
    return Allowance(rate.limit, rate.remaining, seconds, math.ceil(unix_now + seconds))


def _budget_denials(meter: Meter, prompt_tokens: int) -> Iterator[Denial]:
    budget = meter.quota.monthly_token_budget
    if budget is None or prompt_tokens < meter.free_budget_tokens():
        return
    unspent = max(0, budget - meter.spent_tokens())
    problem = (
        f"This {_holder(meter)} has {unspent} of its monthly budget of {budget} tokens left, and "
        f"the request needs at least {prompt_tokens + 1}."
    )
    if prompt_tokens < unspent:
        problem += f" Running requests have reserved {meter.reserved_tokens}"
        if meter.elsewhere.used_tokens:
            problem += f" here, and other gateways hold {meter.elsewhere.used_tokens}"
        is_certain = prompt_tokens >= unspent - meter.reserved_tokens
        yield Denial(
            DenialReason.BUDGET_RESERVED,
            f"{problem}.",
            _UNKNOWN_WAIT_SECONDS,
            is_certain=is_certain,
        )
    elif unspent and prompt_tokens >= budget:
        limit = f"{budget} tokens a month, replies included"
        yield _too_large(meter, prompt_tokens, budget - 1, limit)
    else:
        problem += f" The budget resets on {_next_month(meter.unix_now):%Y-%m-%d} at 00:00 UTC."
        yield Denial(DenialReason.BUDGET_SPENT, problem, None)


def _too_large(meter: Meter, prompt_tokens: int, most_tokens: int, limit: str) -> Denial:
    return Denial(
        DenialReason.PROMPT_TOO_LARGE,
        f"The prompt counts as {prompt_tokens} tokens, and this {_holder(meter)} may use "
        f"{limit}, so it can never run. Shorten it.",
        None,
        most_tokens,
    )


def _running_requests(meter: Meter) -> int:
    return meter.running_requests + meter.elsewhere.running_requests


def _holder(meter: Meter) -> str:
    if meter.scope.startswith(END_USER_PREFIX):
        return "end user"
    return "key" if meter.scope.startswith(key_scope("")) else "tenant"


def _next_month(unix_now: float) -> datetime:
    today = datetime.fromtimestamp(unix_now, UTC)
    return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
