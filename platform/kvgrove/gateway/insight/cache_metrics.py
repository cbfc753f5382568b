"""The metrics of each tenant's part of the cache, and of the tiers below it."""

from collections import defaultdict
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvgrove.protocol import TierReport
from kvgrove_radix.report import TenantReport
from kvgrove_radix.tree.node import OPERATOR

PUBLISHED = "/published"  # stands where a tenant's name would, and none has a slash

# By the field of `TenantReport` that each shows.
_COUNTERS = {
    "evicted_tokens": "Cached tokens that gave way to others.",
    "expired_tokens": "Cached tokens whose session or idle time ran out.",
    "purged_tokens": "Cached tokens that were purged, or whose session was closed.",
}
_GAUGES = {
    "cached_tokens": "Tokens that are cached and that no request holds.",
    "held_tokens": "Tokens that running requests hold.",
    "leased_tokens": "Cached tokens that a session or a cache marker protects.",
    "pinned_tokens": "Tokens that are pinned.",
    "sessions": "Open sessions.",
}
_UNMET = TenantReport()


class CacheMetrics:
    def __init__(self, registry: CollectorRegistry, others_label: str) -> None:
        self._counters = {
            field: Counter(f"kvgrove_cache_{field}", meaning, ["tenant"], registry=registry)
            for field, meaning in _COUNTERS.items()
        }
        self._gauges = {
            field: Gauge(f"kvgrove_cache_{field}", meaning, ["tenant"], registry=registry)
            for field, meaning in _GAUGES.items()
        }
        self._others_label = others_label
        self._ids: dict[str, str | None] = {}  # by label, which a name's next holder takes over
        self._counted: Mapping[str, TenantReport] = {}
        self._add_series(others_label, None)
        self._add_series(PUBLISHED, OPERATOR.tenant_id)

    def label(self, tenant_id: str, label: str) -> None:
        if label != self._others_label and self._ids.get(label) != tenant_id:
            self._add_series(label, tenant_id)

    def forget(self, tenant_id: str) -> str | None:
        """Returns the label that the tenant had."""
        label = next((label for label, each in self._ids.items() if each == tenant_id), None)
        if label is not None:
            del self._ids[label]
            for metric in (*self._counters.values(), *self._gauges.values()):
                metric.remove(label)
        return label

    def update(self, reports: Mapping[str, TenantReport]) -> None:
        """The worker forgets a deleted tenant's totals, so counters grow by differences."""
        labels = {tenant_id: label for label, tenant_id in self._ids.items()}
        groups = defaultdict(list)
        for tenant_id, report in reports.items():
            before = self._counted.get(tenant_id, _UNMET)
            groups[labels.get(tenant_id, self._others_label)].append((before, report))
        for label in self._ids:
            for field, gauge in self._gauges.items():
                gauge.labels(label).set(sum(getattr(now, field) for _, now in groups[label]))
            for field, counter in self._counters.items():
                growth = (getattr(now, field) - getattr(old, field) for old, now in groups[label])
                counter.labels(label).inc(sum(max(each, 0) for each in growth))
        self._counted = reports

    def _add_series(self, label: str, tenant_id: str | None) -> None:
        self._ids[label] = tenant_id
        for metric in (*self._counters.values(), *self._gauges.values()):
            metric.labels(label)


# By the field of `TierReport` that each shows.
_TIER_GAUGES = {
    "capacity_bytes": "The size of the tier.",
    "used_bytes": "What its entries take.",
    "cached_tokens": "Tokens that it holds.",
}
_TIER_COUNTERS = {
    "written_tokens": "Tokens that went into it.",
    "restored_tokens": "Tokens that went from it into the pool.",
    "evicted_tokens": "Tokens that gave way to others.",
    "expired_tokens": "Tokens whose session or idle time ran out.",
    "purged_tokens": "Tokens that were purged, or whose session was closed.",
    "dropped_tokens": "Tokens not written, because the disk was behind, full or failing.",
    "damaged_tokens": "Tokens whose entry was missing or changed.",
}


class TierMetrics:
    """A tier that is off has no series."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._gauges = {
            field: Gauge(f"kvgrove_tier_{field}", meaning, ["tier"], registry=registry)
            for field, meaning in _TIER_GAUGES.items()
        }
        self._counters = {
            field: Counter(f"kvgrove_tier_{field}", meaning, ["tier"], registry=registry)
            for field, meaning in _TIER_COUNTERS.items()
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
