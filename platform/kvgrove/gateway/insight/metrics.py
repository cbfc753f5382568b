"""The Prometheus metrics. No label takes a client's text, so the number of series is bounded."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.handoff import HandoffCounts, HandoffOutcome
from kvgrove.cluster.replica import State
from kvgrove.gateway.insight.records import Timings
from kvgrove.protocol import Stats, TierReport
from kvgrove_radix.report import TenantReport
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.usage.entry import Outcome, UsageEntry

REJECTION_CAUSES = (
    "auth",
    "invalid",
    "quota",
    "too_long",
    "queue_full",
    "deadline",
    "cancelled",
    "unavailable",
)
OTHER_TENANTS = "/other"  # no tenant's name has a slash

_SECONDS = (*(step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)), 1000, 3600)
_ENGINE_PATIENCE_SECONDS = 0.5
# The counter for each field of Stats that only grows.
_ENGINE_TOTALS = {
    "forward_tokens": ("forward_tokens", "Tokens that went through the model."),
    "preemptions": ("num_preemptions", "Sequences that lost their pages."),
    "drafted_tokens": ("spec_decode_num_draft_tokens", "Tokens that speculation guessed."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Guesses that were right."),
}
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
    "snapshots": "Snapshots of the model's state.",
    "snapshot_tokens": "The tokens of KV that the snapshots' pages could hold.",
}
_UNMET = TenantReport()


class Metrics:
    """The registry that /metrics serves, and all that updates it. Lives on the event loop."""

    def __init__(
        self,
        most_tenant_labels: int = 100,
        tenant_exists: Callable[[str], bool] = lambda tenant_id: True,
        ray_deployment: str | None = None,
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._most_tenant_labels = most_tenant_labels
        self._labelled_tenants: set[str] = set()
        self._tenant_exists = tenant_exists  # a deleted one's last requests may still settle
        self._engine_query: asyncio.Task[None] | None = None

        self._cache = CacheMetrics(self.registry)
        self._tiers = TierMetrics(self.registry)
        self._rejections = self._counter("request_rejections", "Requests not served.", "cause")
        self._requests = self._counter("requests", "Admitted requests that ended.", "outcome")
        for cause in REJECTION_CAUSES:
            self._rejections.labels(cause)
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        self._successes = self._counter("request_success", "Completed requests.", "tenant")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens.", "tenant")
        self._output = self._counter("generation_tokens", "Output tokens.", "tenant")
        self._queries = self._counter(
            "prefix_cache_queries", "Prompt tokens that were found cached or computed.", "tenant"
        )
        self._hits = self._counter("prefix_cache_hits", "Prompt tokens found cached.", "tenant")
        self._overhead = self._counter("overhead_tokens", "Tokens computed and never billed.")
        self._history = self._counter(
            "history_prefill_tokens", "Overhead tokens that were computed for chats' next turns."
        )
        self._totals = {field: self._counter(*named) for field, named in _ENGINE_TOTALS.items()}
        self._counted = dict.fromkeys(_ENGINE_TOTALS, 0)

        self._prepare = self._seconds("request_prepare_time", "From arrival to the queue.")
        self._queue = self._seconds("request_queue_time", "From the queue to the first step.")
        self._prefill = self._seconds("request_prefill_time", "From then to the first token.")
        self._decode = self._seconds("request_decode_time", "From the first token to the last.")
        self._first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self._whole = self._seconds("e2e_request_latency", "From arrival to the last token.")
        self._gap = self._seconds("inter_token_latency", "Between two tokens of a sequence.")

        self._running = self._gauge("num_requests_running", "Sequences that hold pages.")
        self._waiting = self._gauge("num_requests_waiting", "Sequences that wait to run.")
        self._kv_held = self._gauge("kv_cache_usage_perc", "Share of the pool held by requests.")
        self._kv_cached = self._gauge("kv_cache_cached_perc", "Share of the pool cached and idle.")
        self.usage_backlog = self._gauge("usage_backlog_requests", "Usage rows not yet written.")
        self._replicas = self._gauge("replicas", "Replicas by their state.", "state")
        self._restarts = self._counter("replica_restarts", "Workers started in another's place.")
        self._counted_restarts = 0
        self._handoffs = HandoffMetrics(self.registry)
        if ray_deployment is not None:
            meaning = "Gateways with the same label report the same workers."
            self._gauge("ray_info", meaning, "ray_deployment").labels(ray_deployment).set(1)

    def count_replicas(self, fleet: Fleet) -> None:
        states = [replica.state for replica in fleet.replicas]
        for state in get_args(State):
            self._replicas.labels(state).set(states.count(state))
        self._restarts.inc(fleet.restarts - self._counted_restarts)
        self._counted_restarts = fleet.restarts
        self._handoffs.update(fleet.handoffs)

    def rejected(self, cause: str) -> None:
        """Count a refusal under one of `REJECTION_CAUSES`."""
        self._rejections.labels(cause).inc()

    def finished(self, entry: UsageEntry, timings: Timings) -> None:
        deleted = entry.tenant_id != OPERATOR.tenant_id and not self._tenant_exists(entry.tenant_id)
        tenant = OTHER_TENANTS if deleted else self._tenant_label(entry.tenant_name)
        self._cache.label(entry.tenant_id, tenant)
        self._requests.labels(entry.outcome).inc()
        self._successes.labels(tenant).inc(entry.outcome == "completed")
        self._prompt.labels(tenant).inc(entry.prompt_tokens)
        self._output.labels(tenant).inc(entry.output_tokens)
        self._queries.labels(tenant).inc(entry.cached_tokens + entry.computed_tokens)
        self._hits.labels(tenant).inc(entry.cached_tokens)
        self._overhead.inc(max(entry.overhead_tokens, 0))

        self._prepare.observe(timings.prepare_ms / 1000)
        self._queue.observe(timings.queue_ms / 1000)
        first_token_ms = timings.prepare_ms + timings.queue_ms + timings.prefill_ms
        if entry.output_tokens:
            self._prefill.observe(timings.prefill_ms / 1000)
            self._first_token.observe(first_token_ms / 1000)
        if entry.outcome == "completed":
            self._decode.observe(timings.output_ms / 1000)
            self._whole.observe((first_token_ms + timings.output_ms) / 1000)

    def history_prefilled(self, tokens: int) -> None:
        self._history.inc(tokens)
        self._overhead.inc(tokens)

    def forget(self, tenant_id: str) -> None:
        """Remove the series that bear a deleted tenant's name."""
        if (label := self._cache.forget(tenant_id)) is not None:
            self._labelled_tenants.discard(label)
            for counter in (self._successes, self._prompt, self._output, self._queries, self._hits):
                counter.remove(label)

    def token_gap(self, seconds: float) -> None:
        self._gap.observe(seconds)

    async def refresh_engine(self, ask: Callable[[], Awaitable[Stats]]) -> None:
        """The engine answers between steps. An answer that comes late serves the next scrape."""
        if self._engine_query is None or self._engine_query.done():
            self._engine_query = asyncio.create_task(self._read_engine(ask))
        await asyncio.wait([self._engine_query], timeout=_ENGINE_PATIENCE_SECONDS)

    async def _read_engine(self, ask: Callable[[], Awaitable[Stats]]) -> None:
        stats = await ask()
        self._cache.update(stats.tenants)
        self._tiers.update(stats.tiers)
        self._running.set(stats.running_sequences)
        self._waiting.set(stats.waiting_sequences)
        self._kv_held.set(stats.held_tokens / stats.capacity_tokens)
        self._kv_cached.set(stats.cached_tokens / stats.capacity_tokens)
        for field, counter in self._totals.items():
            total = getattr(stats, field)
            counter.inc(total - self._counted[field])
            self._counted[field] = total

    def _tenant_label(self, name: str) -> str:
        if len(self._labelled_tenants) < self._most_tenant_labels:
            self._labelled_tenants.add(name)
        return name if name in self._labelled_tenants else OTHER_TENANTS

    def _counter(self, stem: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvgrove_{stem}", meaning, labels, registry=self.registry)

    def _gauge(self, stem: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"kvgrove_{stem}", meaning, labels, registry=self.registry)

    def _seconds(self, stem: str, meaning: str) -> Histogram:
        name = f"kvgrove_{stem}_seconds"
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)


class HandoffMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, registry=registry)
        self._prompts = counter(
            "kvgrove_remote_prefills", "Prompts that waited for a prefill replica.", ["outcome"]
        )
        self._moved = counter(
            "kvgrove_remote_prefill_moved_tokens", "Tokens whose KV came from a prefill replica."
        )
        self._counted = HandoffCounts()

    def update(self, counts: HandoffCounts) -> None:
        counted, self._counted = self._counted, deepcopy(counts)
        for outcome in get_args(HandoffOutcome):
            self._prompts.labels(outcome).inc(counts.outcomes[outcome] - counted.outcomes[outcome])
        self._moved.inc(counts.moved_tokens - counted.moved_tokens)


class CacheMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._counters = {
            field: Counter(f"kvgrove_cache_{field}", meaning, ["tenant"], registry=registry)
            for field, meaning in _COUNTERS.items()
        }
        self._gauges = {
            field: Gauge(f"kvgrove_cache_{field}", meaning, ["tenant"], registry=registry)
            for field, meaning in _GAUGES.items()
        }
        self._ids: dict[str, str | None] = {}  # by label, which a name's next holder takes over
        self._counted: Mapping[str, TenantReport] = {}
        self._add_series(OTHER_TENANTS, None)
        self._add_series(PUBLISHED, OPERATOR.tenant_id)

    def label(self, tenant_id: str, label: str) -> None:
        if label != OTHER_TENANTS and self._ids.get(label) != tenant_id:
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
            groups[labels.get(tenant_id, OTHER_TENANTS)].append((before, report))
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
