"""Reduces runs to figures: latencies pooled over the repeats, the rest as their median."""

import itertools
import statistics
from collections.abc import Sequence

from msgspec import Struct

from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Headline

Figures = dict[str, float | None]  # None where a figure could not be measured


class Ratio(Struct):
    ratio: float  # the first target's figure / the peer's
    peer: str  # the best of the other targets at this figure


class Summary(Struct):
    """One scenario. `figures` and `repeats` are by target, `ratios` by figure."""

    figures: dict[str, Figures]
    ratios: dict[str, Ratio]
    repeats: dict[str, list[Figures]]


def summarise(runs: Sequence[Run], targets: Sequence[str]) -> dict[str, Summary]:
    """`targets` come first, and others in the order of their runs."""
    summaries = {}
    for name in dict.fromkeys(run.scenario.name for run in runs):
        figures = {}
        repeats = {}
        named = [run for run in runs if run.scenario.name == name]
        for target in dict.fromkeys([*targets, *(run.target for run in named)]):
            own = [run for run in named if run.target == target]
            repeats[target] = [_totals(run) for run in own]
            figures[target] = _medians(repeats[target]) | _latencies(own)
        ratios = _ratios(figures) if named[0].scenario.compares else {}
        summaries[name] = Summary(figures, ratios, repeats)
    return summaries


def _totals(run: Run) -> Figures:
    if not (replies := run.replies):
        return {**run.figures}
    prompt = sum(reply.prompt_tokens for reply in replies)
    output = sum(reply.output_tokens for reply in replies)
    # Some servers leave the count out when it is zero, so one report stands for the run.
    reported = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    computed = prompt - sum(reported)
    prefill_seconds = sum(reply.token_seconds[0] for reply in replies)
    decode_seconds = sum(reply.finish_seconds for reply in replies) - prefill_seconds
    first, last = replies[0].token_seconds[0], replies[-1].token_seconds[0]
    headlines: dict[Headline, float | None] = {
        "turns_per_second": len(replies) / run.seconds,
        "output_tokens_per_second": output / run.seconds,
        "total_tokens_per_second": (computed + output) / run.seconds,
        "prefill_tokens_per_second": computed / prefill_seconds,
        "decode_tokens_per_second": (
            (output - len(replies)) / decode_seconds if decode_seconds > 0 else None
        ),
        "uncached_ttft_ms": 1000 * first,
        "repeated_ttft_ms": 1000 * last,
        "repeated_to_uncached_ttft": last / first,
        "median_request_ms": 1000 * statistics.median(reply.finish_seconds for reply in replies),
        "hit_rate": sum(reported) / prompt if reported else None,
    }
    return {
        **{name: headlines[name] for name in run.scenario.headlines},
        "seconds": run.seconds,
        "requests": len(replies),
        "prompt_tokens": prompt,
        "cached_tokens": sum(reported) if reported else None,
        "computed_tokens": computed if reported else None,
        **run.figures,
        "output_tokens": output,
        "output_chunks": sum(len(reply.token_seconds) for reply in replies),
    }


def _medians(repeats: list[Figures]) -> Figures:
    known = {name: [v for each in repeats if (v := each[name]) is not None] for name in repeats[0]}
    return {name: statistics.median(values) if values else None for name, values in known.items()}


def _latencies(runs: Sequence[Run]) -> Figures:
    arrivals = [reply.token_seconds for run in runs for reply in run.replies]
    if not arrivals:
        return {}
    samples = {
        "ttft": [times[0] for times in arrivals],
        "itl": [b - a for times in arrivals for a, b in itertools.pairwise(times)],
    }
    return {
        f"{name}_p{percent}_ms": 1000 * percentile(seconds, percent) if seconds else None
        for name, seconds in samples.items()
        for percent in (50, 95, 99)
    }


def percentile(samples: list[float], percent: int) -> float:
    if len(samples) == 1:
        return samples[0]
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]


def _ratios(figures: dict[str, Figures]) -> dict[str, Ratio]:
    first, *others = figures
    ratios = {}
    for name, own in figures[first].items():
        peers = [(value, peer) for peer in others if (value := figures[peer][name])]
        if own is not None and peers and name.endswith(("_per_second", "_ms", "_us")):
            best, peer = max(peers) if name.endswith("_per_second") else min(peers)
            ratios[name] = Ratio(own / best, peer)
    return ratios
