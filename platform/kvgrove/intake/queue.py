"""Bounds the admitted requests that still wait for a first token. The worker orders them."""

from collections.abc import Callable

from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.shares import SharedPool


class Queue:
    def __init__(self, limits: Limits) -> None:
        choices = limits.queued_requests * limits.queued_choices_per_request
        self._requests = SharedPool(limits.queued_requests)
        # However short the queue, the largest request fits and leaves room for another tenant's.
        self._choices = SharedPool(max(choices, 2 * limits.sequences))
        self._tokens = SharedPool(limits.queued_tokens)

    def check_room(self, tenant_id: str, choices: int, tokens: int) -> None:
        if not all(pool.has_room(tenant_id, size) for pool, size in self._needs(choices, tokens)):
            raise Refusal(
                Cause.QUEUE_FULL,
                "The server's queue, or this tenant's share of it, is full. Try again shortly.",
            )

    def enter(self, tenant_id: str, choices: int, tokens: int) -> Callable[[], None]:
        """Take a place or raise `Refusal`. Call what is returned, once, to leave."""
        self.check_room(tenant_id, choices, tokens)
        needs = self._needs(choices, tokens)
        for pool, size in needs:
            pool.take(tenant_id, size)

        def leave() -> None:
            for pool, size in needs:
                pool.give_back(tenant_id, size)

        return leave

    def _needs(self, choices: int, tokens: int) -> list[tuple[SharedPool, int]]:
        return [(self._requests, 1), (self._choices, choices), (self._tokens, tokens)]
