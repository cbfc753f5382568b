"""Bounds the admitted requests that still wait for a first token. The worker orders them."""

from collections.abc import Callable

from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.shares import SharedPool


class Queue:
    def __init__(self, limits: Limits) -> None:
        self._requests = SharedPool(limits.queued_requests)
        self._tokens = SharedPool(limits.queued_tokens)

    def check_room(self, tenant_id: str, tokens: int) -> None:
        if not (self._requests.has_room(tenant_id, 1) and self._tokens.has_room(tenant_id, tokens)):
            raise Refusal(
                Cause.QUEUE_FULL,
                "The server's queue, or this tenant's share of it, is full. Try again shortly.",
            )

    def enter(self, tenant_id: str, tokens: int) -> Callable[[], None]:
        """Take a place or raise `Refusal`. Call what is returned, once, to leave."""
        self.check_room(tenant_id, tokens)
        self._requests.take(tenant_id, 1)
        self._tokens.take(tenant_id, tokens)

        def leave() -> None:
            self._requests.give_back(tenant_id, 1)
            self._tokens.give_back(tenant_id, tokens)

        return leave
