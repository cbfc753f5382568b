"""Bounds the admitted requests that still wait for a first token. The worker orders them."""

from dataclasses import dataclass

from kvgrove.gateway.admission.shares import SharedCapacity
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.protocol import Urgency


@dataclass(frozen=True, slots=True, eq=False)
class QueueEntry:
    request_id: str
    tenant_id: str
    urgency: Urgency
    choices: int
    tokens: int

    def outranks(self, other: "QueueEntry") -> bool:
        if other.tenant_id == self.tenant_id:
            return self.urgency.priority > other.urgency.priority
        return self.urgency.tenant_priority > other.urgency.tenant_priority


class Queue:
    def __init__(self, limits: Limits) -> None:
        choices = limits.queued_requests * limits.queued_choices_per_request
        self._requests = SharedCapacity(limits.queued_requests)
        # However short the queue, the largest request fits and leaves room for another tenant's.
        self._choices = SharedCapacity(max(choices, 2 * limits.sequences))
        self._tokens = SharedCapacity(limits.queued_tokens)
        self._entries: dict[str, QueueEntry] = {}  # by request id, oldest first

    def check_room(self, entry: QueueEntry) -> list[QueueEntry]:
        """The entries to shed for a new one. Raises `Refusal` if shedding would not be enough."""
        if self._has_room(entry):
            return []
        shed: list[QueueEntry] = []
        try:
            for victim in self._sheddable_for(entry):
                shed.append(victim)
                self._count(victim, -1)
                if self._has_room(entry):
                    return shed
        finally:
            for victim in shed:
                self._count(victim, 1)
        raise Refusal(
            Cause.QUEUE_FULL,
            "The server's queue, or this tenant's share of it, is full. Try again shortly.",
        )

    def enter(self, entry: QueueEntry) -> list[QueueEntry]:
        """Returns those that were shed for it, whose requests the caller must end."""
        shed = self.check_room(entry)
        for victim in shed:
            self.leave(victim.request_id)
        self._entries[entry.request_id] = entry
        self._count(entry, 1)
        return shed

    def leave(self, request_id: str) -> None:
        """Does nothing if the request has left."""
        if request_id in self._entries:
            self._count(self._entries.pop(request_id), -1)

    def _sheddable_for(self, newcomer: QueueEntry) -> list[QueueEntry]:
        """The lowest tenant priority first, and of each tenant its lowest and newest request."""
        entries = [each for each in reversed(self._entries.values()) if newcomer.outranks(each)]
        by_tenant: dict[str, list[QueueEntry]] = {}
        for each in sorted(entries, key=lambda each: each.urgency.priority):
            by_tenant.setdefault(each.tenant_id, []).append(each)
        # Tenants of one priority lose entries from the longest queue down.
        ranks = {
            each: (each.urgency.tenant_priority, index - len(own))
            for own in by_tenant.values()
            for index, each in enumerate(own)
        }
        return sorted(entries, key=ranks.__getitem__)

    def _has_room(self, entry: QueueEntry) -> bool:
        return all(
            capacity.has_room(entry.tenant_id, size) for capacity, size in self._needs(entry)
        )

    def _count(self, entry: QueueEntry, sign: int) -> None:
        for capacity, size in self._needs(entry):
            capacity.take(entry.tenant_id, sign * size)

    def _needs(self, entry: QueueEntry) -> list[tuple[SharedCapacity, int]]:
        return [(self._requests, 1), (self._choices, entry.choices), (self._tokens, entry.tokens)]
