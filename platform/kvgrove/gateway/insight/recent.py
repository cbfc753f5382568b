"""The last few minutes of traffic, by tenant and over time."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from kvgrove.gateway.insight.records import MissReason, RequestRecord, amplification

SLOT_SECONDS = 5
KEPT_SECONDS = 300


class FirstToken(Struct, frozen=True):
    """The time to first token. The three parts are means, and add up to `mean_ms`."""

    mean_ms: float
    p50_ms: float
    p95_ms: float
    prepare_ms: float
    queue_ms: float
    prefill_ms: float


class Traffic(Struct, frozen=True, kw_only=True):
    """The totals of the requests that ended in some period."""

    requests: int
    cached_tokens: int
    computed_tokens: int
    output_tokens: int
    hit_rate: float | None
    prefill_amplification: float | None
    first_token: FirstToken | None
    lost_tokens: dict[MissReason, int]  # the costliest first
    rejections: dict[str, int]  # by cause, the commonest first


class Interval(Traffic, frozen=True, kw_only=True):
    start: int  # Unix seconds


class TrafficReport(Struct, frozen=True, kw_only=True):
    total: Traffic
    intervals: list[Interval]  # oldest first; the last is still open
    tenants: dict[str, Traffic]


@dataclass(slots=True)
class _Sums:
    """One tenant's totals in one time slot."""

    requests: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    prefill_tokens: int = 0
    necessary_tokens: int = 0
    prepare_ms: float = 0.0
    queue_ms: float = 0.0
    first_token_ms: list[float] = field(default_factory=list)
    lost_tokens: dict[MissReason, int] = field(default_factory=dict)
    rejections: dict[str, int] = field(default_factory=dict)


Window = list[tuple[int, dict[str, _Sums]]]  # each slot's start, and its sums by tenant id


class RecentTraffic:
    """Totals for each tenant and time slot. Lives on the event loop."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._slots = deque[tuple[int, dict[str, _Sums]]](maxlen=KEPT_SECONDS // SLOT_SECONDS)

    def finished(self, tenant_id: str, record: RequestRecord) -> None:
        use, timings, sums = record.cache, record.timings, self._open_sums(tenant_id)
        assert use is not None
        assert timings is not None
        sums.requests += 1
        sums.cached_tokens += use.cached_tokens
        sums.computed_tokens += use.computed_tokens + use.blended_tokens
        sums.prefill_tokens += use.prefill_tokens
        sums.necessary_tokens += use.necessary_tokens
        if use.miss_reason and use.lost_tokens:
            lost_tokens = sums.lost_tokens.get(use.miss_reason, 0) + use.lost_tokens
            sums.lost_tokens = {**sums.lost_tokens, use.miss_reason: lost_tokens}
        if record.output_tokens:
            sums.output_tokens += record.output_tokens
            sums.prepare_ms += timings.prepare_ms
            sums.queue_ms += timings.queue_ms
            sums.first_token_ms.append(timings.prepare_ms + timings.queue_ms + timings.prefill_ms)

    def rejected(self, tenant_id: str, cause: str) -> None:
        """Count a refusal. `tenant_id` is empty if the caller is unknown."""
        sums = self._open_sums(tenant_id)
        sums.rejections = {**sums.rejections, cause: sums.rejections.get(cause, 0) + 1}

    def window(self, seconds: int) -> Window:
        """A thread may read it: the dictionaries that it holds are replaced, and never changed."""
        last, slots = self._open_start(), dict(self._slots)
        starts = range(last, last - seconds, -SLOT_SECONDS)
        return [(start, dict(slots.get(start, {}))) for start in reversed(starts)]

    def _open_start(self) -> int:
        return int(self._clock()) // SLOT_SECONDS * SLOT_SECONDS

    def _open_sums(self, tenant_id: str) -> _Sums:
        start = self._open_start()
        if not self._slots or self._slots[-1][0] != start:
            self._slots.append((start, defaultdict(_Sums)))
        return self._slots[-1][1][tenant_id]


def traffic_report(window: Window, names: Mapping[str, str], only_id: str | None) -> TrafficReport:
    """Tenants that `names` lacks count in the totals alone."""
    by_tenant = defaultdict(list)
    intervals = []
    for start, slot in window:
        wanted = {key: sums for key, sums in slot.items() if only_id in (None, key)}
        intervals.append(Interval(start=start, **_fields(list(wanted.values()))))
        for tenant_id, sums in wanted.items():
            by_tenant[tenant_id].append(sums)
    return TrafficReport(
        total=Traffic(**_fields([sums for each in by_tenant.values() for sums in each])),
        intervals=intervals,
        tenants={
            names[key]: Traffic(**_fields(by_tenant[key])) for key in by_tenant.keys() & names
        },
    )


def _fields(parts: Sequence[_Sums]) -> dict[str, Any]:
    cached_tokens = sum(each.cached_tokens for each in parts)
    computed_tokens = sum(each.computed_tokens for each in parts)
    prompt_tokens = cached_tokens + computed_tokens
    return {
        "requests": sum(each.requests for each in parts),
        "cached_tokens": cached_tokens,
        "computed_tokens": computed_tokens,
        "output_tokens": sum(each.output_tokens for each in parts),
        "hit_rate": cached_tokens / prompt_tokens if prompt_tokens else None,
        "prefill_amplification": amplification(
            sum(each.prefill_tokens for each in parts), sum(each.necessary_tokens for each in parts)
        ),
        "first_token": _first_token(parts),
        "lost_tokens": _added(each.lost_tokens for each in parts),
        "rejections": _added(each.rejections for each in parts),
    }


def _first_token(parts: Sequence[_Sums]) -> FirstToken | None:
    if not (times := sorted(ms for each in parts for ms in each.first_token_ms)):
        return None
    mean_ms = sum(times) / len(times)
    p50_ms, p95_ms = (times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.95))
    prepare_ms = sum(each.prepare_ms for each in parts) / len(times)
    queue_ms = sum(each.queue_ms for each in parts) / len(times)
    figures = mean_ms, p50_ms, p95_ms, prepare_ms, queue_ms, mean_ms - prepare_ms - queue_ms
    return FirstToken(*(round(each, 3) for each in figures))


def _added(counts: Iterable[Mapping[Any, int]]) -> dict[Any, int]:
    total: Counter[Any] = Counter()
    for each in filter(None, counts):
        total.update(each)
    return dict(total.most_common())
