"""What each recent request cost and how long it took. A record holds no text of the request."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from kvgrove.gateway.refusal import Refusal
from kvgrove.protocol import Finish
from kvgrove_tenants.usage.entry import UsageEntry

Status = Literal["running", "completed", "cancelled", "failed"]
MissReason = Literal[
    "none",
    "first_seen",
    "tools_changed",
    "system_changed",
    "messages_changed",
    "evicted",
    "expired",
    "purged",
    "not_stored",
    "cache_off",
    "other_replica",
    "no_snapshot",
]


class Timings(Struct, frozen=True):
    """A request's phases. The first three add up to the time to first token."""

    prepare_ms: float
    queue_ms: float
    prefill_ms: float
    output_ms: float
    session_wait_ms: float = 0.0  # the part of `queue_ms` for which its session had no room


class MissingSnapshot(Struct, frozen=True):
    """A model that has state resumed before the end of the tokens that matched."""

    matched_tokens: int
    resumed_tokens: int
    cause: Literal["never_made", "evicted", "expired", "purged"]


class CacheUse(Struct, frozen=True):
    """What a request found in the cache. The first three counts add up to the prompt."""

    cached_tokens: int
    computed_tokens: int
    blended_tokens: int = 0
    miss_reason: MissReason | None = None  # None if the request never ran
    diverged_at: str | None = None
    diverged_at_token: int | None = None
    lost_tokens: int = 0
    remedy: str | None = None
    missing_snapshot: MissingSnapshot | None = None
    # The part of `computed_tokens` that an unbounded cache would have had.
    avoidable_tokens: int = 0
    recomputed_tokens: int = 0  # after preemptions or by a prefill replica, on top of the prompt

    @property
    def prefill_tokens(self) -> int:
        return self.computed_tokens + self.blended_tokens + self.recomputed_tokens

    @property
    def necessary_tokens(self) -> int:
        """What `prefill_tokens` would have been with an unbounded cache."""
        return self.computed_tokens + self.blended_tokens - self.avoidable_tokens


def amplification(prefill_tokens: int, necessary_tokens: int) -> float | None:
    return prefill_tokens / necessary_tokens if necessary_tokens else None


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # a part of `output_tokens`
    marked_write_tokens: int = 0  # the part of `cache_write_tokens` under a client's marker


class RequestRecord(Struct, kw_only=True):
    """One admitted request. Counts and timings are filled in when its last sequence has ended."""

    id: str
    created: int
    model: str
    prompt_tokens: int
    status: Status = "running"
    replica: str | None = None  # where its first prompt ran
    error_code: str | None = None
    output_tokens: int | None = None
    max_tokens_clamped_to: int | None = None
    cut_by_budget: bool = False
    canonical_tools: bool = False  # that setting rewrote the prompt
    dropped_images: int = 0  # those that `on_image = placeholder` replaced with a sentence
    timings: Timings | None = None
    cache: CacheUse | None = None

    def complete(
        self,
        entry: UsageEntry,
        finishes: Sequence[Finish],
        prepare_ms: float,
        failure: Refusal | None,
    ) -> None:
        self.status = "cancelled" if entry.outcome == "deadline" else entry.outcome
        self.error_code = None if failure is None else failure.cause.value
        self.output_tokens = entry.output_tokens
        self.cache = CacheUse(entry.cached_tokens, entry.computed_tokens)
        self.timings = timings(prepare_ms, finishes)


def leaders(finishes: Sequence[Finish], choices_per_prompt: int) -> list[Finish]:
    """For each prompt, the choice that computed it: the others only waited for it."""
    return [
        max(
            finishes[start : start + choices_per_prompt],
            key=lambda finish: (finish.computed_tokens, finish.cached_tokens),
        )
        for start in range(0, len(finishes), choices_per_prompt)
    ]


def cache_use(finishes: Sequence[Finish], choices_per_prompt: int) -> CacheUse:
    """Count each prompt once. Blended tokens count as computed, as they are billed."""
    counted = leaders(finishes, choices_per_prompt)
    return CacheUse(
        cached_tokens=sum(finish.cached_tokens for finish in counted),
        computed_tokens=sum(finish.computed_tokens for finish in counted),
    )


def timings(prepare_ms: float, finishes: Sequence[Finish]) -> Timings:
    """Follow the sequence that gave the first token, then run on to the last token of any."""
    first = min(
        finishes,
        key=lambda finish: (finish.output_tokens == 0, finish.queue_ms + finish.prefill_ms),
    )
    end_ms = max(finish.queue_ms + finish.prefill_ms + finish.output_ms for finish in finishes)
    output_ms = end_ms - (first.queue_ms + first.prefill_ms) if first.output_tokens else 0.0
    parts = (prepare_ms, first.queue_ms, first.prefill_ms, output_ms, first.session_wait_ms)
    return Timings(*(round(part, 3) for part in parts))


class RecordBook:
    """Each tenant's newest records. A tenant can push out only its own."""

    def __init__(self, records_per_tenant: int) -> None:
        self._limit = records_per_tenant
        self._by_tenant: defaultdict[str, OrderedDict[str, RequestRecord]] = defaultdict(
            OrderedDict
        )

    def add(self, tenant_id: str, record: RequestRecord) -> None:
        records = self._by_tenant[tenant_id]
        records[record.id] = record
        if len(records) > self._limit:
            records.popitem(last=False)

    def forget(self, tenant_id: str) -> None:
        self._by_tenant.pop(tenant_id, None)

    def find(self, tenant_id: str, request_id: str) -> RequestRecord | None:
        return self._by_tenant[tenant_id].get(request_id) if tenant_id in self._by_tenant else None
