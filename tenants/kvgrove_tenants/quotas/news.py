"""What gateways tell each other of their quotas. Every dictionary is by scope."""

from collections.abc import Mapping

from msgspec import Struct


class Hold(Struct, frozen=True, array_like=True):
    """What one gateway's open requests hold."""

    running_requests: int
    reserved_tokens: int


class RateUse(Struct, frozen=True, array_like=True):
    """The limits come along, for a gateway that has served nobody in this scope."""

    requests_per_minute: int | None
    tokens_per_minute: int | None
    requests: float
    tokens: float


class QuotaNews(Struct, frozen=True, omit_defaults=True):
    holds: dict[str, Hold] = {}  # all of them, in place of those told before
    added: dict[str, RateUse] = {}  # since the last news, less what was given back
    levels: dict[str, RateUse] = {}  # every bucket, for a gateway that has missed news


def sum_of(holds: Mapping[str, Mapping[str, Hold]], scope: str) -> Hold:
    """`holds` is by gateway."""
    running_requests = reserved_tokens = 0
    for by_scope in holds.values():
        if (hold := by_scope.get(scope)) is not None:
            running_requests += hold.running_requests
            reserved_tokens += hold.reserved_tokens
    return Hold(running_requests, reserved_tokens)
