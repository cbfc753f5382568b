"""Counts each refusal once, under one of the few causes that the metrics know."""

from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.gateway.insight.recent import RecentTraffic
from kvgrove.gateway.refusal import CANCELLING_CAUSES, Cause, Refusal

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


class Rejections:
    def __init__(self, metrics: Metrics, recent: RecentTraffic) -> None:
        self._metrics = metrics
        self._recent = recent

    def count(self, tenant_id: str, refusal: Refusal) -> None:
        """`tenant_id` is empty if the key was not accepted."""
        if not refusal.counted:
            refusal.counted = True
            cause = _COUNTED_AS.get(refusal.cause, "invalid")
            self._metrics.rejected(cause)
            self._recent.rejected(tenant_id, cause)
