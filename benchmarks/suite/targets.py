"""What kvgrove aims for, and whether a result gets there."""

import math
from dataclasses import dataclass
from enum import Enum

from benchmarks.suite.contestants import (
    FIRST_COME,
    INT4,
    INT4_INT8_KV,
    INT8,
    OURS,
    SMALL_POOL,
    SPECULATING,
    UNCACHED,
    UNCHUNKED,
)
from benchmarks.suite.result import Entrant, Measurement, Result
from kvgrove.bench.mixed import IN_BATCHES

TURNS, OUTPUT = "turns_per_second", "output_tokens_per_second"
PREFILL, DECODE = "prefill_tokens_per_second", "decode_tokens_per_second"
TOTAL, COMPUTED = "total_tokens_per_second", "computed_tokens"
INSIDE_GOAL = "requests_inside_goal"
TTFT, TTFT_TAIL, ITL_TAIL = "ttft_p50_ms", "ttft_p95_ms", "itl_p99_ms"

LABELS = {
    TURNS: "Requests a second",
    OUTPUT: "Output tokens a second",
    PREFILL: "Prefill tokens a second",
    DECODE: "Decode tokens a second",
    TOTAL: "Tokens computed a second",
    COMPUTED: "Prompt tokens computed",
    INSIDE_GOAL: "Requests inside their goal",
    TTFT: "First token, median ms",
    TTFT_TAIL: "First token, p95 ms",
    ITL_TAIL: "Between tokens, p99 ms",
    "start_seconds": "Seconds until ready",
    "other_mb": "MB resident beyond weights and pool",
    "target_itl_ms": "`--target-itl-ms`",
    "ttft_bound_ms": "alone + 2 × `--target-itl-ms`",  # noqa: RUF001
}


class Best(Enum):
    PEER = "16-bit peer"
    INT8_PEER = "8-bit peer"
    INT4_PEER = "4-bit peer"
    ANY_PEER = "peer"

    def includes(self, peer: Entrant) -> bool:
        kind = Best.INT4_PEER if peer.int4 else Best.INT8_PEER if peer.int8 else Best.PEER
        return self in (kind, Best.ANY_PEER)


@dataclass(frozen=True)
class Aim:
    """Bounds on a figure, or on its ratio to another."""

    scenario: str
    figure: str
    contestant: str
    against: str | Best | None = None  # another contestant
    limit: str = ""  # or another figure of the same contestant
    least: float = 0
    most: float = math.inf

    @property
    def has_bounds(self) -> bool:
        return self.least > 0 or self.most < math.inf


AIMS = (
    Aim("agents", TURNS, OURS, Best.PEER, least=1.8),
    Aim("agents", TURNS, INT8, Best.PEER, least=2.5),
    Aim("agents", TURNS, INT4_INT8_KV, Best.ANY_PEER, least=3.5),
    Aim("agents", TTFT, OURS, Best.PEER, most=0.7),
    Aim("fanout", OUTPUT, OURS, Best.PEER, least=2.5),
    Aim("cold-512", PREFILL, OURS, Best.PEER, least=1.2),
    Aim("cold-4000", PREFILL, OURS, Best.PEER, least=1.2),
    Aim("cold-512", DECODE, OURS, Best.PEER, least=1.0),
    Aim("cold-4000", DECODE, OURS, Best.PEER, least=1.4),
    Aim("cold-512", PREFILL, INT8, Best.INT8_PEER, least=2.5),
    Aim("cold-4000", PREFILL, INT8, Best.INT8_PEER, least=2.5),
    Aim("cold-512", DECODE, INT8, Best.INT8_PEER, least=1.0),
    Aim("cold-4000", DECODE, INT8, Best.INT8_PEER, least=1.0),
    Aim("cold-4000", PREFILL, INT4, Best.INT4_PEER, least=3.0),
    Aim("cold-512", DECODE, INT4, Best.INT4_PEER, least=1.4),
    Aim("chat", COMPUTED, OURS, UNCACHED, most=0.4),
    Aim("chat", TTFT, OURS, UNCACHED, most=0.55),
    Aim("chat", COMPUTED, OURS, Best.PEER),
    Aim("chat", TTFT, OURS, Best.PEER),
    Aim("stall", ITL_TAIL, OURS, limit="target_itl_ms", most=1.3),
    Aim("stall", ITL_TAIL, OURS, UNCHUNKED, most=0.25),
    Aim("stall", TOTAL, OURS, UNCHUNKED, least=0.85),
    Aim("mixed", TURNS, OURS, IN_BATCHES, least=2.0),
    Aim("mixed", INSIDE_GOAL, OURS, FIRST_COME, least=1.2),
    Aim("fair-shares", TOTAL, "weight 3", "weight 1", least=2.7, most=3.3),
    Aim("fair-light", TTFT_TAIL, "flooded", limit="ttft_bound_ms", most=1.0),
    Aim("copy", OUTPUT, SPECULATING, OURS, least=1.5),
    Aim("copy-8", OUTPUT, SPECULATING, OURS, least=1.5),
    Aim("prose", OUTPUT, SPECULATING, OURS, least=0.97),
    Aim("prose-8", OUTPUT, SPECULATING, OURS, least=0.97),
    Aim("start", "start_seconds", OURS, most=10),
    Aim("memory", "other_mb", SMALL_POOL, most=700),
)


@dataclass(frozen=True)
class Verdict:
    aim: Aim
    own: float | None = None
    other: float | None = None
    other_name: str = ""

    @property
    def value(self) -> float | None:
        """What the bounds apply to. None if it was not measured."""
        if self.own is None or not (self.aim.against or self.aim.limit):
            return self.own
        if self.other is None or self.own == self.other == 0:
            return None
        return self.own / self.other if self.other else math.inf

    @property
    def is_met(self) -> bool:
        return self.value is not None and self.aim.least <= self.value <= self.aim.most


def judge(result: Result) -> list[Verdict]:
    runs = {scenario: run for run in result.values() for scenario in run.figures}
    return [
        _judge(aim, runs[aim.scenario]) if aim.scenario in runs else Verdict(aim) for aim in AIMS
    ]


def lower_is_better(figure: str) -> bool:
    return figure.endswith("_ms") or figure == COMPUTED


def _judge(aim: Aim, run: Measurement) -> Verdict:
    figures = run.figures[aim.scenario]
    own = figures.get(aim.contestant, {})
    if aim.limit:
        return Verdict(aim, own.get(aim.figure), own.get(aim.limit), LABELS[aim.limit])
    rivals = [aim.against] if isinstance(aim.against, str) else []
    if isinstance(aim.against, Best):
        rivals = [name for name, peer in run.peers.items() if aim.against.includes(peer)]
    known = [
        (v, name) for name in rivals if (v := figures.get(name, {}).get(aim.figure)) is not None
    ]
    best = min if lower_is_better(aim.figure) else max
    other, name = best(known) if known else (None, "")
    return Verdict(aim, own.get(aim.figure), other, name)
