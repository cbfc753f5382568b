"""A bounded amount of something that tenants take and give back."""

# A tenant may hold this many times what it leaves free: alone, three quarters of the whole.
_HELD_PER_FREE = 3


class SharedPool:
    """The more is taken, the less each may hold, so there is room for a tenant that has none."""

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
