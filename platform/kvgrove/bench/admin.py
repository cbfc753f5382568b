"""A kvgrove server's admin routes, for workloads that need tenants and settings of their own."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from msgspec import Struct

from kvgrove.bench.client import Target
from kvgrove.bench.errors import BenchError


class _Occupancy(Struct):
    cached_tokens: int


class Pool(Struct):
    policy: str
    capacity_tokens: int
    sources: dict[str, Any]
    tenants: dict[str, _Occupancy]


class _Pacing(Struct):
    target_itl_ms: float | None


class AdminClient:
    """A client of kvgrove's admin routes."""

    def __init__(self, target: Target, key: str) -> None:
        target.require_kvgrove()
        self._target = target
        self._key = key

    @contextmanager
    def tenants(self, config: list[dict[str, object]], model: str | None) -> Iterator[list[str]]:
        """Create tenants for the block, and have the target use their keys in this order.

        They are deleted afterwards, with all that they hold.
        """
        stem = f"bench-{secrets.token_hex(4)}"
        keys = []
        names = [f"{stem}-{index}" for index in range(len(config))]
        with ExitStack() as cleanup:
            for name, fields in zip(names, config, strict=True):
                keys.append(self._target.create_tenant(self._key, {"name": name, **fields}))
                cleanup.callback(self._send, "DELETE", f"/admin/tenants/{name}", None)
            self._target.prepare(keys, None, model)
            yield names

    @contextmanager
    def keeping_policy(self) -> Iterator[Pool]:
        """Restore the eviction policy, and where it was set, when the block ends."""
        pool = self.pool()
        try:
            yield pool
        finally:
            self.configure(pool.policy if pool.sources.get("policy") == "rest" else None, {})

    def pool(self) -> Pool:
        return self._target.call("/admin/cache", self._key, None, Pool)

    def target_itl_seconds(self) -> float:
        target_ms = self._target.call("/admin/cache", self._key, None, _Pacing).target_itl_ms
        if target_ms is None:
            raise BenchError(f"{self._target.name} has chunks off, and so no latency target.")
        return target_ms / 1000

    def configure(self, policy: str | None, tenants: Mapping[str, Mapping[str, object]]) -> None:
        self._send("PATCH", "/admin/cache", {"policy": policy, "tenants": tenants})

    def purge(self, tenant: str) -> None:
        self._send("POST", "/admin/cache/purge", {"tenant": tenant})

    def _send(self, method: str, path: str, body: object) -> None:
        with self._target.open(path, self._key, body, method) as response:
            response.read()
