"""What a tenant's misses cost, by cause, and how its repeated tools and responses fared."""

from typing import Literal, NamedTuple, get_args

from msgspec import Struct, field
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter

from kvgrove.gateway.insight.records import CacheUse, MissReason, amplification
from kvgrove.prompts.comparison.divergence import Change
from kvgrove_radix.tree.removals import Cause as Removal

SnapshotKind = Literal[
    "snapshot_never_made", "snapshot_evicted", "snapshot_expired", "snapshot_purged"
]
MissKind = Literal[Change, Removal, SnapshotKind, "not_stored", "cache_off", "other_replica"]
RepeatKind = Literal["tool_set", "tool_response"]

ADVICE: dict[MissKind, tuple[MissReason, str]] = {
    "tools_reordered": (
        "tools_changed",
        "same tools in another order: turn on canonical_tools, or send the tools and their keys "
        "in one order",
    ),
    "tools_changed": (
        "tools_changed",
        "a tool was added, removed or edited: send the same tools on every turn, and narrow them "
        "with tool_choice",
    ),
    "system_changed": (
        "system_changed",
        "the system prompt changed: move what varies, such as a clock, into the newest message",
    ),
    "messages_changed": (
        "messages_changed",
        "earlier text was edited or dropped: only append, and shorten the history seldom",
    ),
    "messages_respelt": (
        "messages_changed",
        "same messages with other call ids or JSON spacing: turn on canonical_tools",
    ),
    "rendered_differently": (
        "messages_changed",
        "same messages, printed differently: keep chat_template_kwargs and reasoning the same, or "
        "ask the operator for a template that keeps tools and reasoning in place and has no date",
    ),
    "evicted": (
        "evicted",
        "other prompts took the room: use a session or cache_control, or ask the operator for more "
        "cache_reserved_tokens or cache_max_tokens",
    ),
    "expired": (
        "expired",
        "its protection ran out before it was used again: ask for a longer ttl, or for a longer "
        "session_ttl_seconds",
    ),
    "purged": ("purged", "the cache was purged: purge less often, and warm it up afterwards"),
    "not_stored": (
        "not_stored",
        "an earlier request had this prompt and did not store it: leave cache_store on, and let "
        "requests finish",
    ),
    "cache_off": (
        "cache_off",
        "prefix caching is off: ask the operator to start with --enable-prefix-caching",
    ),
    "other_replica": (
        "other_replica",
        "it was cached on a replica that was busy or drained: send an x-session-id, which keeps "
        "requests together",
    ),
    "snapshot_never_made": (
        "no_snapshot",
        "the tokens matched, but no snapshot of the model's state was made where they end: end "
        "the shared text with its message, and put cache_control on that",
    ),
    "snapshot_evicted": (
        "no_snapshot",
        "the tokens matched, but their snapshot was evicted: use a session or cache_control, or "
        "ask the operator for more cache_reserved_tokens or cache_max_tokens",
    ),
    "snapshot_expired": (
        "no_snapshot",
        "the tokens matched, but their snapshot had expired: ask for a longer ttl, or for a longer "
        "session_ttl_seconds",
    ),
    "snapshot_purged": (
        "no_snapshot",
        "the tokens matched, but their snapshot was purged: purge less often, and warm the cache "
        "up afterwards",
    ),
}


class Miss(NamedTuple):
    cause: MissKind
    diverged_at: str
    token_offset: int
    lost_tokens: int


class MissCause(Struct, kw_only=True):
    cause: MissKind
    miss_reason: MissReason
    requests: int = 0
    lost_tokens: int = 0
    diverged_at: str = ""  # in the latest such request
    remedy: str


class RepeatCounts(Struct):
    count: int = 0
    reused_tokens: int = 0
    recomputed_tokens: int = 0  # because what stood before them differed
    blended_tokens: int = 0


class Repeats(Struct):
    tool_sets: RepeatCounts = field(default_factory=RepeatCounts)
    tool_responses: RepeatCounts = field(default_factory=RepeatCounts)


class MissReport(Struct, frozen=True):
    """A tenant's misses and repeats since the server started."""

    misses: list[MissCause]  # the most tokens lost first
    repeats: Repeats
    prefill_amplification: float | None = None


class MissCounters:
    """Counts of misses and repeats, by tenant. Its metrics add up all tenants."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(stem: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvgrove_{stem}", meaning, labels, registry=registry)

        self._misses: dict[str, dict[MissKind, MissCause]] = {}
        self._repeats: dict[str, Repeats] = {}
        self._prefill_tokens: dict[str, int] = {}
        self._necessary_tokens: dict[str, int] = {}
        self._prefill = counter("prefill_tokens", "Prompt tokens computed, or recomputed.")
        self._necessary = counter(
            "prefill_necessary_tokens", "Prompt tokens that an unbounded cache would compute."
        )
        self._reasons = counter("cache_miss_requests", "Requests by their miss_reason.", "reason")
        self._lost = counter("cache_lost_tokens", "Prompt tokens computed again.", "cause")
        self._repeated = counter("repeated_segments", "Tool sets and responses sent again.", "kind")
        self._repeated_tokens = counter(
            "repeated_segment_tokens", "Their tokens, by what became of them.", "kind", "outcome"
        )
        for reason in get_args(MissReason):
            self._reasons.labels(reason)
        for cause in ADVICE:
            self._lost.labels(cause)
        for kind in get_args(RepeatKind):
            self._count_repeats(kind, RepeatCounts())

    def add_misses(self, tenant_id: str, reason: MissReason, misses: list[Miss]) -> None:
        """Count one request's misses."""
        self._reasons.labels(reason).inc()
        causes = self._misses.setdefault(tenant_id, {})
        for cause in {miss.cause for miss in misses}:
            if cause not in causes:
                its_reason, remedy = ADVICE[cause]
                causes[cause] = MissCause(cause=cause, miss_reason=its_reason, remedy=remedy)
            causes[cause].requests += 1
        for miss in misses:
            causes[miss.cause].lost_tokens += miss.lost_tokens
            causes[miss.cause].diverged_at = miss.diverged_at
            self._lost.labels(miss.cause).inc(miss.lost_tokens)

    def add_prefill(self, tenant_id: str, use: CacheUse) -> None:
        prefill, necessary = self._prefill_tokens, self._necessary_tokens
        prefill[tenant_id] = prefill.get(tenant_id, 0) + use.prefill_tokens
        necessary[tenant_id] = necessary.get(tenant_id, 0) + use.necessary_tokens
        self._prefill.inc(use.prefill_tokens)
        self._necessary.inc(use.necessary_tokens)

    def add_repeats(self, tenant_id: str, kind: RepeatKind, counts: RepeatCounts) -> None:
        repeats = self._repeats.setdefault(tenant_id, Repeats())
        total = repeats.tool_sets if kind == "tool_set" else repeats.tool_responses
        total.count += counts.count
        total.reused_tokens += counts.reused_tokens
        total.recomputed_tokens += counts.recomputed_tokens
        total.blended_tokens += counts.blended_tokens
        self._count_repeats(kind, counts)

    def report(self, tenant_id: str) -> MissReport:
        causes = self._misses.get(tenant_id, {}).values()
        repeats = self._repeats.get(tenant_id, Repeats())
        return MissReport(
            sorted(map(replace, causes), key=lambda cause: -cause.lost_tokens),
            Repeats(replace(repeats.tool_sets), replace(repeats.tool_responses)),
            amplification(
                self._prefill_tokens.get(tenant_id, 0), self._necessary_tokens.get(tenant_id, 0)
            ),
        )

    def forget(self, tenant_id: str) -> None:
        self._misses.pop(tenant_id, None)
        self._repeats.pop(tenant_id, None)
        self._prefill_tokens.pop(tenant_id, None)
        self._necessary_tokens.pop(tenant_id, None)

    def _count_repeats(self, kind: RepeatKind, counts: RepeatCounts) -> None:
        self._repeated.labels(kind).inc(counts.count)
        self._repeated_tokens.labels(kind, "reused").inc(counts.reused_tokens)
        self._repeated_tokens.labels(kind, "recomputed").inc(counts.recomputed_tokens)
        self._repeated_tokens.labels(kind, "blended").inc(counts.blended_tokens)
