"""Bounded amounts that tenants take and give back, such as the bytes of request bodies."""

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

# A tenant may hold this many times what it leaves free: alone, three quarters of the whole.
_HELD_PER_FREE = 3


class SharedCapacity:
    """A capacity that tenants share.

    The more is taken, the less each may hold, so there is room for a tenant that has none.
    """

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._held: dict[str, int] = {}

    def has_room(self, tenant_id: str, amount: int) -> bool:
        held, left_free = self._held.get(tenant_id, 0), self._free - amount
        return left_free >= 0 and (not held or held + amount <= _HELD_PER_FREE * left_free)

    def held_by(self, tenant_id: str) -> int:
        return self._held.get(tenant_id, 0)

    def take(self, tenant_id: str, amount: int) -> None:
        self._free -= amount
        if held := self._held.pop(tenant_id, 0) + amount:
            self._held[tenant_id] = held

    def give_back(self, tenant_id: str, amount: int) -> None:
        self.take(tenant_id, -amount)


class UploadBudget:
    """The bytes of bodies that are being read, or wait to be parsed and tokenised.

    Only bytes that have arrived count. Small bodies have a capacity of their own, so that no flood
    of large ones can shed them.
    """

    def __init__(self, limits: Limits) -> None:
        self._small_bytes = limits.small_body_bytes
        self._small = SharedCapacity(limits.upload_bytes)
        self._large = SharedCapacity(limits.upload_bytes)
        self._held: dict[str, tuple[SharedCapacity, str, int]] = {}  # by request id

    def check_room(self, tenant_id: str, size_bytes: int, declared_bytes: int) -> SharedCapacity:
        """Returns the capacity that such a body counts against, or raises `Refusal`."""
        is_small = max(size_bytes, declared_bytes) <= self._small_bytes
        capacity = self._small if is_small else self._large
        if not capacity.has_room(tenant_id, size_bytes):
            raise Refusal(
                Cause.QUEUE_FULL,
                "The server is already reading as many request bodies as it has room for. "
                "Try again shortly.",
            )
        return capacity

    def hold(self, request_id: str, tenant_id: str, size_bytes: int, declared_bytes: int) -> None:
        """Set what a request holds. If that raises `Refusal`, it holds nothing."""
        self.release(request_id)
        capacity = self.check_room(tenant_id, size_bytes, declared_bytes)
        capacity.take(tenant_id, size_bytes)
        self._held[request_id] = capacity, tenant_id, size_bytes

    def release(self, request_id: str) -> None:
        if request_id in self._held:
            capacity, tenant_id, size_bytes = self._held.pop(request_id)
            capacity.give_back(tenant_id, size_bytes)
