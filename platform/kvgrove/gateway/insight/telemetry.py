"""Reports each request to the parts that learn from traffic. None may keep its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.gateway.insight.recent import RecentTraffic
from kvgrove.gateway.insight.records import RecordBook, RequestRecord
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.refusal import CANCELLING_CAUSES, Cause, Refusal
from kvgrove.protocol import Finish
from kvgrove_radix.tree.tokens import Tokens
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.usage.entry import UsageEntry

_COUNTED_AS = {
    Cause.INVALID_KEY: "auth",
    Cause.FORBIDDEN: "auth",
    Cause.SCOPE_LACKING: "auth",
    Cause.SUSPENDED: "auth",
    Cause.RATE_LIMITED: "quota",
    Cause.BUDGET_SPENT: "quota",
    Cause.TOO_LONG: "too_long",
    Cause.BODY_TOO_LARGE: "too_long",
    Cause.QUEUE_FULL: "queue_full",
    Cause.DEADLINE: "deadline",
    **dict.fromkeys(CANCELLING_CAUSES, "cancelled"),
    Cause.LOADING: "unavailable",
    Cause.DRAINING: "unavailable",
    Cause.ENGINE_FAILED: "unavailable",
    Cause.STORE_FAILED: "unavailable",
    Cause.INTERNAL: "unavailable",
}


class RequestObserver(Protocol):
    """Follows one request on the event loop. One that is refused hears nothing."""

    def admitted(self, record: RequestRecord) -> None:
        """Its sequences are about to be submitted."""

    def settled(self, finishes: Sequence[Finish], outputs: Sequence[Tokens]) -> None:
        """Its record is complete, and the client has yet to hear of the end. Both go by choice."""


class TrafficObserver(Protocol):
    """Follows all traffic, as the explainer of misses and the trace do."""

    def watch(self, caller: Caller, prepared: PreparedRequest) -> RequestObserver:
        """Called in a thread, for the work that grows with the prompt. It changes nothing."""

    def purged(self, tenant_id: str | None, session_id: str = "") -> None:
        """The cache of a session, of a tenant or of all is being emptied."""

    def forget(self, tenant_id: str) -> None:
        """The tenant was deleted."""


@dataclass(frozen=True)
class Telemetry:
    """The metrics, recent traffic, request records and observers, which hear of the same events."""

    metrics: Metrics
    recent: RecentTraffic
    records: RecordBook
    observers: Sequence[TrafficObserver]

    def watch(self, caller: Caller, prepared: PreparedRequest) -> list[RequestObserver]:
        """Each observer's view of one request. Call it in a thread."""
        return [observer.watch(caller, prepared) for observer in self.observers]

    def admitted(
        self, tenant_id: str, record: RequestRecord, observers: Sequence[RequestObserver]
    ) -> None:
        self.records.add(tenant_id, record)
        for observer in observers:
            observer.admitted(record)

    def settled(
        self,
        entry: UsageEntry,
        record: RequestRecord,
        observers: Sequence[RequestObserver],
        finishes: Sequence[Finish],
        outputs: Sequence[Tokens],
    ) -> None:
        assert record.timings is not None
        self.metrics.finished(entry, record.timings)
        for observer in observers:
            observer.settled(finishes, outputs)
        self.recent.finished(entry.tenant_id, record)  # which now has the reason for a miss

    def rejected(self, tenant_id: str, refusal: Refusal) -> None:
        """Count a refusal, unless it has been counted. `tenant_id` is empty for a bad key."""
        if not refusal.counted:
            refusal.counted = True
            cause = _COUNTED_AS.get(refusal.cause, "invalid")
            self.metrics.rejected(cause)
            self.recent.rejected(tenant_id, cause)

    def forget(self, tenant_id: str) -> None:
        """Drop all that is known of a deleted tenant."""
        self.records.forget(tenant_id)
        self.metrics.forget(tenant_id)
        for observer in self.observers:
            observer.forget(tenant_id)
