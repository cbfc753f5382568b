"""The metrics of the tiers below the pool. A tier that is off has no series."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvgrove.protocol import TierReport

# By the field of `TierReport` that each shows.
_GAUGES = {
    "capacity_bytes": "The size of the tier.",
    "used_bytes": "What its entries take.",
    "cached_tokens": "Tokens that it holds.",
}
_COUNTERS = {
    "written_tokens": "Tokens that went into it.",
    "restored_tokens": "Tokens that went from it into the pool.",
    "evicted_tokens": "Tokens that gave way to others.",
    "expired_tokens": "Tokens whose session or idle time ran out.",
    "purged_tokens": "Tokens that were purged, or whose session was closed.",
    "dropped_tokens": "Tokens not written, because the disk was behind, full or failing.",
    "damaged_tokens": "Tokens whose entry was missing or changed.",
}


class TierMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._gauges = {
            field: Gauge(f"kvgrove_tier_{field}", meaning, ["tier"], registry=registry)
            for field, meaning in _GAUGES.items()
        }
        self._counters = {
            field: Counter(f"kvgrove_tier_{field}", meaning, ["tier"], registry=registry)
            for field, meaning in _COUNTERS.items()
        }
        self._counted: dict[str, TierReport] = {}

    def update(self, reports: Mapping[str, TierReport]) -> None:
        for tier, report in reports.items():
            for field, gauge in self._gauges.items():
                gauge.labels(tier).set(getattr(report, field))
            for field, counter in self._counters.items():
                before = getattr(self._counted.get(tier), field, 0)
                counter.labels(tier).inc(max(getattr(report, field) - before, 0))
            self._counted[tier] = report
