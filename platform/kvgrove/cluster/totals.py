"""Adds up workers' statistics, over replicas and over restarts."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.cluster.client import WorkerClient, WorkerUnavailable
from kvgrove.protocol import Stats, StatsQuery
from kvgrove_radix.report import SessionReport

T = TypeVar("T")

# Fields that count since a start. What a worker had counted outlives it.
_COUNTERS = {
    *("steps", "forward_tokens", "preemptions", "prompt_tokens", "hit_tokens"),
    *("evicted_tokens", "expired_tokens", "purged_tokens", "evicted_by"),
    *("written_tokens", "restored_tokens", "dropped_tokens", "damaged_tokens"),
    *("drafted_tokens", "accepted_tokens"),
}
# Fields that are equal on each replica, and do not add up.
_EACH = {"query_id", "reserved_tokens", "limit_tokens"}


class ReplicaStats:
    """One replica's statistics. Its counters never fall."""

    def __init__(self) -> None:
        self._client: WorkerClient | None = None
        self._latest: Stats | None = None  # from that client's worker
        self._earlier: Stats | None = None  # the counters of the workers before it

    async def refresh(self, client: WorkerClient | None, tenant_id: str | None = None) -> None:
        if client is None:
            return
        with suppress(WorkerUnavailable):
            stats = await client.ask(lambda id_: StatsQuery(id_, tenant_id), Stats)
            # A worker that has outlived its link goes on with its own counters.
            if self._client is None or self._client.info.worker_id != client.info.worker_id:
                self._earlier = total([_counters(each) for each in self._known()] or [None])
                self._latest = None
            self._client = client
            if tenant_id is not None and self._latest is not None:
                stats = replace(stats, tenants=self._latest.tenants | stats.tenants)
            self._latest = stats

    def parts(self, tenant_id: str | None = None) -> list[Stats]:
        """What adds up to the replica as it last answered. A dead worker's pool is empty."""
        parts = self._known()
        if tenant_id is not None:
            parts = [_only(each, {tenant_id}) for each in parts]
        if parts and self._client is not None and not self._client.alive:
            size = parts[0].capacity_tokens
            parts[0] = replace(_counters(parts[0]), capacity_tokens=size, free_tokens=size)
        return parts

    def forget(self, tenant_id: str) -> None:
        self._latest, self._earlier = (
            each and _only(each, each.tenants.keys() - {tenant_id})
            for each in (self._latest, self._earlier)
        )

    def lasting(self) -> list[Stats]:
        """What stays of a replica that leaves the fleet."""
        return [_counters(_only(each, set())) for each in self._known()]

    def _known(self) -> list[Stats]:
        return [each for each in (self._latest, self._earlier) if each is not None]


def total(parts: Sequence[T]) -> T:
    """Numbers add up, also inside structs and dictionaries. Other values are the first's."""
    first: Any = parts[0]
    present: list[Any] = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else first  # type: ignore[no-any-return]
    result: Any = present[0]
    if isinstance(result, int | float):
        result = sum(present)
    elif isinstance(result, dict):
        groups: dict[object, list[object]] = {}
        for part in present:
            for key, value in part.items():
                groups.setdefault(key, []).append(value)
        result = {key: total(values) for key, values in groups.items()}
    elif names := _fields(result):
        columns = {name: [getattr(part, name) for part in present] for name in names}
        result = type(result)(
            **{name: _largest(c) if name in _EACH else total(c) for name, c in columns.items()}
        )
    return result  # type: ignore[no-any-return]


def whole_session(parts: Sequence[SessionReport]) -> SessionReport:
    """One session that has been on several replicas."""
    return dataclasses.replace(
        total(parts),
        age_seconds=max(part.age_seconds for part in parts),
        idle_seconds=min(part.idle_seconds for part in parts),
        expires_in_seconds=max(part.expires_in_seconds for part in parts),
    )


def _counters(value: T) -> T:
    """The same with all other numbers at zero."""
    fields: dict[str, object] = {}
    for name in _fields(value):
        field = getattr(value, name)
        if name in _COUNTERS:
            fields[name] = field
        elif isinstance(field, dict):
            fields[name] = {key: _counters(each) for key, each in field.items()}
        else:
            fields[name] = _counters(field)
    if fields:
        return type(value)(**fields)
    return type(value)() if isinstance(value, int | float) else value


def _fields(value: object) -> Sequence[str]:
    if isinstance(value, Struct):
        return value.__struct_fields__
    return list(getattr(value, "__dataclass_fields__", ()))


def _largest(values: list[int | None]) -> int | None:
    """The first is a live worker's, if there is one."""
    return None if values[0] is None else max(value or 0 for value in values)


def _only(stats: Stats, tenant_ids: set[str]) -> Stats:
    return replace(stats, tenants={k: stats.tenants[k] for k in tenant_ids & stats.tenants.keys()})
