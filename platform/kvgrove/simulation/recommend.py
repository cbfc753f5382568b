"""Looks for a better setting. Every candidate is replayed, so nothing is recommended on a guess."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean

from kvgrove.simulation.outcome import Outcome
from kvgrove.simulation.replay import UNBOUNDED_TOKENS, Traffic, replay
from kvgrove.simulation.traces.trace import Trace
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules, Share

AIM = (
    "The highest sum of the overall hit rate and the mean of the tenants' hit rates, so that a "
    "quiet tenant counts too. The overall rate may not fall, no more requests may be refused, and "
    "no reserve is given up."
)
# In the mean of those two rates. A smaller gain may well be an accident of the trace.
_LEAST_GAIN = 0.005
# Of the pool. The rest stays open to long requests and to tenants that the trace does not have.
_MOST_RESERVED = 3 / 4
_RESERVE_SIZES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
_TTL_FACTORS = (4, 1 / 4)
_TTL_SECONDS = (1.0, 86400.0)


def recommend(
    traffic: Traffic,
    capacity_tokens: int,
    rules: Rules,
    now: Outcome,
    proposal: Rules,
    has_time: Callable[[], bool],
) -> tuple[Rules, Outcome]:
    """The best rules found and their outcome, or else `rules` and theirs, which is `now`.

    Small changes are tried first, and a later one must be clearly better to win. Nothing is
    tried once `has_time` is false.
    """
    best = rules, now
    tried = [rules]

    def consider(candidate: Rules) -> None:
        nonlocal best
        if candidate in tried or not _keeps_reserves(rules, candidate, capacity_tokens):
            return
        if not has_time():
            return
        tried.append(candidate)
        outcome = replay(traffic, capacity_tokens, candidate)
        if (
            outcome.total.hit_tokens >= now.total.hit_tokens
            and outcome.total.refused_requests <= now.total.refused_requests
            and _score(outcome) >= _score(best[1]) + _LEAST_GAIN
        ):
            best = candidate, outcome

    if not now.total.prompt_tokens:
        return best
    consider(proposal)
    for policy in POLICIES:
        consider(replace(rules, policy=policy))
    if shares := _planned_shares(traffic, capacity_tokens, rules, now, has_time):
        for policy in sorted(POLICIES, key=lambda name: name != "elastic"):
            if POLICIES[policy].keeps_reserves:
                consider(replace(rules, policy=policy, shares=rules.shares | shares))
    for candidate in _other_ttls(traffic.trace, best[0]):
        consider(candidate)
    return best


def _score(outcome: Outcome) -> float:
    return (outcome.hit_rate + fmean(each.hit_rate for each in outcome.tenants.values())) / 2


def _keeps_reserves(rules: Rules, candidate: Rules, capacity_tokens: int) -> bool:
    """A reserve is a promise to a tenant, which may be quiet today. The pool must hold them all."""
    before, after = _reserves(rules), _reserves(candidate)
    if before != after and sum(after.values()) > capacity_tokens:
        return False
    if any(each.reserves_above_cap for each in candidate.shares.values()):
        return False  # PATCH would refuse it
    if before and POLICIES[rules.policy].keeps_reserves > POLICIES[candidate.policy].keeps_reserves:
        return False
    return all(after.get(tenant, 0) >= tokens for tenant, tokens in before.items())


def _reserves(rules: Rules) -> dict[str, int]:
    return {key: each.reserved_tokens for key, each in rules.shares.items() if each.reserved_tokens}


def _planned_shares(
    traffic: Traffic, capacity_tokens: int, rules: Rules, now: Outcome, has_time: Callable[[], bool]
) -> dict[str, Share]:
    """Hand out reserves one step at a time, each where it gains the most for a token."""
    if len(now.tenants) < 2:
        return {}
    page_tokens = traffic.trace.page_tokens
    pages = capacity_tokens // page_tokens
    sizes = sorted({int(pages * part) * page_tokens for part in _RESERVE_SIZES} - {0})
    alone = {size: _each_alone(traffic, rules, now, size) for size in sizes if has_time()}
    reserves, total_tokens = _reserves(rules), now.total.prompt_tokens
    rates = {tenant: counts.hit_rate for tenant, counts in now.tenants.items()}
    shares: dict[str, Share] = {}
    while True:
        left_tokens = capacity_tokens * _MOST_RESERVED - sum(reserves.values())
        steps = []
        for tenant, counts in now.tenants.items():
            worth = (counts.prompt_tokens / total_tokens + 1 / len(rates)) / 2
            cap = rules.share_of(tenant).max_tokens
            for size in alone:
                more_tokens = size - reserves.get(tenant, 0)
                gain = worth * (alone[size].tenants[tenant].hit_rate - rates[tenant])
                fits = 0 < more_tokens <= left_tokens and (cap is None or size <= cap)
                if fits and gain >= _LEAST_GAIN / len(rates):
                    steps.append((gain / more_tokens, tenant, size))
        if not steps:
            return shares
        _, tenant, size = max(steps)
        reserves[tenant], rates[tenant] = size, alone[size].tenants[tenant].hit_rate
        shares[tenant] = replace(rules.share_of(tenant), reserved_tokens=size)


def _each_alone(traffic: Traffic, rules: Rules, now: Outcome, size_tokens: int) -> Outcome:
    """As if every tenant had a pool of this size to itself."""
    shares = {each: replace(rules.share_of(each), max_tokens=size_tokens) for each in now.tenants}
    return replay(traffic, UNBOUNDED_TOKENS, replace(rules, policy="lru", shares=shares))


def _other_ttls(trace: Trace, rules: Rules) -> Iterator[Rules]:
    tenants = {request.tenant for request in trace.requests if request.session}
    shortest, longest = _TTL_SECONDS
    for factor in _TTL_FACTORS:
        shares = dict(rules.shares)
        for tenant in tenants:
            share = rules.share_of(tenant)
            if shortest <= (seconds := share.session_ttl_seconds * factor) <= longest:
                shares[tenant] = replace(share, session_ttl_seconds=seconds)
        yield replace(rules, shares=shares)
