"""Counts each refusal once, under one of the few causes that the metrics know."""

from kvgrove.intake.metrics import Metrics
from kvgrove.intake.refusal import CANCELLING_CAUSES, Cause, Refusal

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


def count_rejection(metrics: Metrics, refusal: Refusal) -> None:
    if not refusal.counted:
        refusal.counted = True
        metrics.rejected(_COUNTED_AS.get(refusal.cause, "invalid"))
