"""The answer to a what-if. A hit rate is the share of prompt tokens found cached."""

from collections import defaultdict
from functools import cache
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from kvgrove_radix.rules import Rules
from kvgrove_radix.simulation.optimal import OPTIMAL, replay_optimal
from kvgrove_radix.simulation.recommend import AIM, recommend
from kvgrove_radix.simulation.replay import HitCounts, Outcome, replay
from kvgrove_radix.simulation.setting import Setting, difference
from kvgrove_radix.simulation.trace import Trace

_CURVE_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)


class Question(Struct, frozen=True, kw_only=True):
    """`setting` changes the rules of the trace."""

    capacity_tokens: int
    setting: Setting = Setting()
    optimal: bool = False  # in place of the policy
    ceiling: bool = False
    curve: bool = False
    recommendation: bool = False


class HitRates(Struct, frozen=True, kw_only=True):
    requests: int
    prompt_tokens: int
    hit_rate: float  # under the setting in question
    refused_requests: int  # under it, as too long for the pool or their tenant's limit
    hit_rate_now: float | UnsetType = UNSET  # replayed under the setting in force
    hit_rate_observed: float | UnsetType = UNSET  # what the requests really found
    hit_rate_optimal: float | UnsetType = UNSET


class CurvePoint(Struct, frozen=True):
    capacity_tokens: int
    hit_rate: float
    tenants: dict[str, float]


class Recommendation(Struct, frozen=True):
    aim: str
    setting: Setting  # empty if nothing better was found
    hit_rate: float
    tenants: dict[str, float]


class Simulation(HitRates, frozen=True, kw_only=True):
    policy: str
    capacity_tokens: int
    span_seconds: float
    tenants: dict[str, HitRates]
    curve: list[CurvePoint] | UnsetType = UNSET
    recommendation: Recommendation | UnsetType = UNSET
    notes: list[str] = []


def simulate(trace: Trace, question: Question) -> Simulation:
    rules, capacity_tokens = question.setting.applied_to(trace.rules), question.capacity_tokens

    @cache
    def outcome_at(tokens: int) -> Outcome:
        return (replay_optimal if question.optimal else replay)(trace, tokens, rules)

    then = outcome_at(capacity_tokens)
    others: dict[str, Outcome] = {}
    # A trace from elsewhere has no setting in force, so advice starts from the one in question.
    base_rules, base_tokens = rules, capacity_tokens
    if trace.capacity_tokens is not None:
        base_rules, base_tokens = trace.rules, trace.capacity_tokens

    @cache
    def base() -> Outcome:
        is_asked = (base_rules, base_tokens) == (rules, capacity_tokens) and not question.optimal
        return then if is_asked else replay(trace, base_tokens, base_rules)

    if trace.capacity_tokens is not None:
        others.update(hit_rate_now=base(), hit_rate_observed=_observed(trace))
    if question.ceiling:
        # The rule sees whole pages, so parts of pages can put a policy a little above it.
        optimal = then if question.optimal else replay_optimal(trace, capacity_tokens, rules)
        others["hit_rate_optimal"] = max(optimal, then, key=lambda outcome: outcome.hit_rate)

    curve: list[CurvePoint] | UnsetType = UNSET
    if question.curve:
        sizes = sorted({int(capacity_tokens * factor) for factor in _CURVE_FACTORS})
        curve = [CurvePoint(each, *_rates(outcome_at(each))) for each in sizes]
    recommendation: Recommendation | UnsetType = UNSET
    if question.recommendation:
        best, outcome = recommend(trace, base_tokens, base_rules, base(), rules)
        recommendation = Recommendation(AIM, difference(base_rules, best), *_rates(outcome))

    times = [request.at_seconds for request in trace.requests if request.counted]
    return Simulation(
        **_figures(then, others, None),
        policy=OPTIMAL if question.optimal else rules.policy,
        capacity_tokens=capacity_tokens,
        span_seconds=round(max(times, default=0.0) - min(times, default=0.0), 3),
        tenants={name: HitRates(**_figures(then, others, name)) for name in sorted(then.tenants)},
        curve=curve,
        recommendation=recommendation,
        notes=_notes(then, rules, capacity_tokens),
    )


def _figures(then: Outcome, others: dict[str, Outcome], tenant: str | None) -> dict[str, Any]:
    def part(outcome: Outcome) -> HitCounts:
        return outcome.total if tenant is None else outcome.tenants[tenant]

    counts = part(then)
    return {
        "requests": counts.requests,
        "prompt_tokens": counts.prompt_tokens,
        "refused_requests": counts.refused_requests,
        "hit_rate": counts.hit_rate,
        **{name: part(outcome).hit_rate for name, outcome in others.items()},
    }


def _rates(outcome: Outcome) -> tuple[float, dict[str, float]]:
    tenants = outcome.tenants
    return outcome.hit_rate, {name: tenants[name].hit_rate for name in sorted(tenants)}


def _observed(trace: Trace) -> Outcome:
    counts_by_tenant: dict[str, HitCounts] = defaultdict(HitCounts)
    for request in trace.requests:
        if request.counted:
            counts_by_tenant[request.tenant].prompt_tokens += request.prompt_tokens
            counts_by_tenant[request.tenant].hit_tokens += request.cached_tokens or 0
    return Outcome(counts_by_tenant)


def _notes(then: Outcome, rules: Rules, capacity_tokens: int) -> list[str]:
    notes = []
    if not then.total.requests:
        notes.append("The trace has no requests, so every hit rate is 0.")
    if refused := then.total.refused_requests:
        notes.append(
            f"Requests too long for the pool or their tenant's limit: {refused:,}. They count as "
            "misses, and a server would refuse them."
        )
    if (reserved := sum(each.reserved_tokens for each in rules.shares.values())) > capacity_tokens:
        notes.append(
            f"Reserves add up to {reserved:,} tokens, and the pool holds {capacity_tokens:,}. The "
            "replay scales them down, as a server does at its start; PATCH would refuse them."
        )
    for tenant, share in rules.shares.items():
        if share.reserves_above_cap:
            notes.append(f"The reserve of {tenant!r} is above its cap; PATCH would refuse that.")
    return notes
