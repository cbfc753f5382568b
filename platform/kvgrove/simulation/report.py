"""Answers a what-if, with as many replays as it takes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from msgspec import UNSET, UnsetType

from kvgrove.simulation.answer import CurvePoint, HitRates, Question, Recommendation, Simulation
from kvgrove.simulation.optimal import OPTIMAL, replay_optimal
from kvgrove.simulation.outcome import HitCounts, Outcome
from kvgrove.simulation.recommend import AIM, recommend
from kvgrove.simulation.replay import Traffic, replay, replay_unbounded
from kvgrove.simulation.traces.setting import difference
from kvgrove.simulation.traces.trace import Trace
from kvgrove_radix.rules import Rules

_CURVE_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)
_OUT_OF_TIME = (
    "The recommendation is the best that was found in the time allowed. `kvgrove simulate "
    "--recommend` on the export has no limit."
)


def simulate(
    trace: Trace, question: Question, has_time: Callable[[], bool] = lambda: True
) -> Simulation:
    """The search for a recommendation stops once `has_time` is false."""
    rules, capacity_tokens = question.setting.applied_to(trace.rules), question.capacity_tokens
    server = question.server or trace.server
    recorded = Traffic.of(trace)
    traffic = replace(recorded, server=server)

    def optimal_at(tokens: int) -> Outcome:
        return replay_optimal(trace, server.total_tokens(tokens), rules)

    @cache
    def outcome_at(tokens: int) -> Outcome:
        return optimal_at(tokens) if question.optimal else replay(traffic, tokens, rules)

    then, least = outcome_at(capacity_tokens), replay_unbounded(trace)
    others: dict[str, Outcome] = {}
    # A trace from elsewhere has no setting in force, so advice starts from the one in question.
    base_setup = asked_setup = traffic, capacity_tokens, rules
    if trace.capacity_tokens is not None:
        base_setup = recorded, trace.capacity_tokens, trace.rules

    @cache
    def base() -> Outcome:
        is_asked = base_setup == asked_setup and not question.optimal
        return then if is_asked else replay(*base_setup)

    if trace.capacity_tokens is not None:
        others.update(now=base(), observed=_observed(trace))
    if question.ceiling:
        # The rule sees whole pages in the recorded order, so a replay can come out above it.
        optimal = then if question.optimal else optimal_at(capacity_tokens)
        others["optimal"] = max(optimal, then, key=lambda outcome: outcome.hit_rate)

    notes = _notes(then, rules, capacity_tokens)
    curve: list[CurvePoint] | UnsetType = UNSET
    if question.curve:
        sizes = sorted({int(capacity_tokens * factor) for factor in _CURVE_FACTORS})
        curve = [CurvePoint(each, *_rates(outcome_at(each), least)) for each in sizes]
    recommendation: Recommendation | UnsetType = UNSET
    if question.recommendation:
        best, outcome = recommend(*base_setup, base(), rules, has_time)
        setting = difference(base_setup[2], best)
        recommendation = Recommendation(AIM, setting, *_rates(outcome, least))
        if not has_time():
            notes.append(_OUT_OF_TIME)

    times = [request.at_seconds for request in trace.requests if request.counted]
    tenants = {name: _figures(then, least, others, name) for name in sorted(then.tenants)}
    return Simulation(
        **_figures(then, least, others, None),
        policy=OPTIMAL if question.optimal else rules.policy,
        capacity_tokens=capacity_tokens,
        replicas=server.replicas,
        host_cache_tokens=server.host_cache_tokens,
        disk_cache_tokens=server.disk_cache_tokens,
        span_seconds=round(max(times, default=0.0) - min(times, default=0.0), 3),
        tenants={name: HitRates(**figures) for name, figures in tenants.items()},
        curve=curve,
        recommendation=recommendation,
        notes=notes,
    )


def _figures(
    then: Outcome, least: Outcome, others: dict[str, Outcome], tenant: str | None
) -> dict[str, Any]:
    def part(outcome: Outcome) -> HitCounts:
        return outcome.total if tenant is None else outcome.tenants[tenant]

    counts = part(then)
    figures = {
        "requests": counts.requests,
        "prompt_tokens": counts.prompt_tokens,
        "refused_requests": counts.refused_requests,
        "hit_rate": counts.hit_rate,
        "prefill_amplification": counts.amplification_over(part(least)),
    }
    for name, outcome in others.items():
        figures[f"hit_rate_{name}"] = part(outcome).hit_rate
        if name != "optimal":
            figures[f"prefill_amplification_{name}"] = part(outcome).amplification_over(part(least))
    return figures


def _rates(outcome: Outcome, least: Outcome) -> tuple[float, dict[str, float], float]:
    tenants = {name: outcome.tenants[name].hit_rate for name in sorted(outcome.tenants)}
    return outcome.hit_rate, tenants, outcome.total.amplification_over(least.total)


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
