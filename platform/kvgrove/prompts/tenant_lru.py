"""An LRU cache for each tenant, with one bound on each and one on all together.

A request writes hundreds of keys, which takes twice as long with cachetools as with OrderedDict.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class TenantLRU(Generic[Value]):
    """A thread-safe cache. Past `total_size`, it evicts from the tenant that wrote longest ago."""

    def __init__(self, tenant_size: int, total_size: int) -> None:
        self._tenant_size, self._total_size = tenant_size, total_size
        self._entries: OrderedDict[str, OrderedDict[Hashable, tuple[Value, int]]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._lock = threading.Lock()

    def get(self, tenant_id: str, key: Hashable) -> Value | None:
        with self._lock:
            entries = self._entries.get(tenant_id)
            if entries is None or key not in entries:
                return None
            entries.move_to_end(key)
            return entries[key][0]

    def put(self, tenant_id: str, keys: Iterable[Hashable], value: Value, size: int = 1) -> None:
        """Keep `value` under each of the keys, at `size` for each."""
        if size > self._tenant_size:
            return
        with self._lock:
            entries = self._entries.setdefault(tenant_id, OrderedDict())
            self._entries.move_to_end(tenant_id)
            added = 0
            for key in keys:
                added += size - entries.pop(key, (value, 0))[1]
                entries[key] = value, size
            self._resize(tenant_id, added)
            while self._sizes.get(tenant_id, 0) > self._tenant_size:
                self._drop_oldest(tenant_id)
            while self._size > self._total_size:
                self._drop_oldest(next(iter(self._entries)))

    def forget(self, tenant_id: str | None) -> None:
        """Drop one tenant's entries, or with None those of all."""
        with self._lock:
            for each in list(self._sizes) if tenant_id is None else [tenant_id]:
                self._entries.pop(each, None)
                self._size -= self._sizes.pop(each, 0)

    def _drop_oldest(self, tenant_id: str) -> None:
        _, (_, size) = self._entries[tenant_id].popitem(last=False)
        self._resize(tenant_id, -size)

    def _resize(self, tenant_id: str, change: int) -> None:
        self._size += change
        self._sizes[tenant_id] = self._sizes.get(tenant_id, 0) + change
        if not self._entries[tenant_id]:
            del self._entries[tenant_id], self._sizes[tenant_id]
