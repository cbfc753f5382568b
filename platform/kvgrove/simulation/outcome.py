"""What a replay counts."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from kvgrove.simulation.traces.trace import Request


@dataclass(slots=True)
class HitCounts:
    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    refused_requests: int = 0  # too long for the pool or their tenant's limit; they hit nothing
    recomputed_tokens: int = 0  # that preemptions lost

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    @property
    def computed_tokens(self) -> int:
        """All that was prefilled."""
        return self.prompt_tokens - self.hit_tokens + self.recomputed_tokens

    def amplification_over(self, least: "HitCounts") -> float:
        """`least` is of the same requests, in an unbounded cache."""
        return self.computed_tokens / least.computed_tokens if least.computed_tokens else 1.0


class Served(NamedTuple):
    """A counted request that ran, with its simulated times."""

    request: Request
    replica: int
    hit_tokens: int
    sent_at_seconds: float
    first_token_at_seconds: float
    ended_at_seconds: float


@dataclass(frozen=True, slots=True)
class Outcome:
    tenants: dict[str, HitCounts]

    @property
    def total(self) -> HitCounts:
        counts = self.tenants.values()
        names = (each.name for each in fields(HitCounts))
        return HitCounts(*(sum(getattr(each, name) for each in counts) for name in names))

    @property
    def hit_rate(self) -> float:
        return self.total.hit_rate
