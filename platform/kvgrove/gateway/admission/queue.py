"""Bounds the admitted requests that still wait for a first token. The worker orders them."""

from collections.abc import Callable
from dataclasses import dataclass

from kvgrove.gateway.admission.shares import SharedPool
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.protocol import Urgency


@dataclass(frozen=True, slots=True, eq=False)
class Place:
    tenant_id: str
    urgency: Urgency
    choices: int
    tokens: int
    shed: Callable[[Refusal], None]  # ends its request

    def outranks(self, other: "Place") -> bool:
        if other.tenant_id == self.tenant_id:
            return self.urgency.priority > other.urgency.priority
        return self.urgency.tenant_priority > other.urgency.tenant_priority


class Queue:
    def __init__(self, limits: Limits) -> None:
        choices = limits.queued_requests * limits.queued_choices_per_request
        self._requests = SharedPool(limits.queued_requests)
        # However short the queue, the largest request fits and leaves room for another tenant's.
        self._choices = SharedPool(max(choices, 2 * limits.sequences))
        self._tokens = SharedPool(limits.queued_tokens)
        self._places: dict[Place, None] = {}  # oldest first

    def check_room(self, place: Place) -> list[Place]:
        """Those that would have to be shed for it. Raises `Refusal` if that would not be enough."""
        if self._has_room(place):
            return []
        shed: list[Place] = []
        try:
            for victim in self._sheddable_for(place):
                shed.append(victim)
                self._count(victim, -1)
                if self._has_room(place):
                    return shed
        finally:
            for victim in shed:
                self._count(victim, 1)
        raise Refusal(
            Cause.QUEUE_FULL,
            "The server's queue, or this tenant's share of it, is full. Try again shortly.",
        )

    def enter(self, place: Place) -> None:
        for victim in self.check_room(place):
            self.leave(victim)
            problem = "The queue is full, and a request of higher priority took this one's place."
            victim.shed(Refusal(Cause.QUEUE_FULL, f"{problem} Try again shortly."))
        self._places[place] = None
        self._count(place, 1)

    def leave(self, place: Place) -> None:
        """Does nothing if it has left."""
        if place in self._places:
            del self._places[place]
            self._count(place, -1)

    def _sheddable_for(self, newcomer: Place) -> list[Place]:
        """The lowest tenant priority first, and of each tenant its lowest and newest request."""
        places = [each for each in reversed(self._places) if newcomer.outranks(each)]
        by_tenant: dict[str, list[Place]] = {}
        for each in sorted(places, key=lambda each: each.urgency.priority):
            by_tenant.setdefault(each.tenant_id, []).append(each)
        # Tenants of one priority lose places from the longest queue down.
        ranks = {
            each: (each.urgency.tenant_priority, index - len(own))
            for own in by_tenant.values()
            for index, each in enumerate(own)
        }
        return sorted(places, key=ranks.__getitem__)

    def _has_room(self, place: Place) -> bool:
        return all(pool.has_room(place.tenant_id, size) for pool, size in self._needs(place))

    def _count(self, place: Place, sign: int) -> None:
        for pool, size in self._needs(place):
            pool.take(place.tenant_id, sign * size)

    def _needs(self, place: Place) -> list[tuple[SharedPool, int]]:
        return [(self._requests, 1), (self._choices, place.choices), (self._tokens, place.tokens)]
