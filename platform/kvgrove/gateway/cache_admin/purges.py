"""A gateway's side of purges: it records them, and passes tenants' purge generations on.

A purge is a change of generation in the database. Every gateway reads that change like any other,
and every worker compares what it is told with what it had. Nothing else orders a purge.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import structs

from kvgrove.gateway.cache_admin.tiers import TierControl
from kvgrove.gateway.insight.telemetry import TrafficObserver
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.protocol import NEVER_PURGED, PurgeGeneration, session_mark
from kvgrove.settings import Settings
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.cache.purges import REMEMBERED_SESSIONS, record_purge
from kvgrove_tenants.directory.admin_keys import THE_TENANT
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError

# By tenant id. None is a tenant that was deleted.
Changes = Mapping[str, PurgeGeneration | None]


class _Unrecorded(NamedTuple):
    """A tenant's purges that the database could not take, and that no later server needs."""

    id_suffix: str
    stored_closes: int  # the database's count, when the tenant's generation was last made


class PurgeControl:
    """Every tenant's purge generation, as this gateway knows it. Lives on the event loop."""

    def __init__(
        self,
        store: TenantStore,
        directory: TenantDirectory,
        tiers: TierControl,
        observers: Sequence[TrafficObserver],
        forget_tokens: Callable[[str], None],
        on_change: Callable[[Changes], None],
        settings: Settings,
    ) -> None:
        """`forget_tokens` drops a tenant's tokenised text. `on_change` tells the workers."""
        self.generations: dict[str, PurgeGeneration] = {OPERATOR.tenant_id: NEVER_PURGED}
        self._store = store
        self._directory = directory
        self._tiers = tiers
        self._observers = observers
        self._forget_tokens = forget_tokens
        self._on_change = on_change
        self._settings = settings
        self._unrecorded: dict[str, _Unrecorded] = {}
        self._locks: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

    def start(self) -> None:
        """Read every tenant's generation, and tell the workers."""
        for tenant_id, generation in self._read(self._directory.tenant_names()):
            if generation is not None:
                self.generations[tenant_id] = generation
        self._on_change(self.generations)

    def current(self, tenant_id: str) -> PurgeGeneration:
        return self.generations.get(tenant_id, NEVER_PURGED)

    def stamped(
        self, prepared: PreparedRequest, tenant_id: str, arrived_in: PurgeGeneration
    ) -> PreparedRequest:
        """The request with the generation of its arrival, which a worker compares with its own."""
        if arrived_in != self.current(tenant_id):
            self._forget_tokens(tenant_id)  # it may have been tokenised after the purge
        if arrived_in == NEVER_PURGED:
            return prepared
        stamp = {"generation_id": arrived_in.id, "closes": arrived_in.closes}
        prompts = [
            structs.replace(each, caching=structs.replace(each.caching, **stamp))
            for each in prepared.prompts
        ]
        return structs.replace(prepared, prompts=prompts)

    def follow(self, tenant_ids: Iterable[str]) -> None:
        """Take over the directory's generations of these tenants."""
        changes = dict(self._read(tenant_ids))
        self._apply({key: new for key, new in changes.items() if new != self.generations.get(key)})

    async def catch_up(self) -> None:
        """Follow every purge that was recorded before the call. Raises StoreError."""
        await self._directory.catch_up()

    async def purge(
        self,
        admin: Admin | None,
        tenant_id: str | None,
        tenant_name: str,
        session_id: str,
        *,
        is_alone: bool,
    ) -> None:
        """Purge all tenants, one, or one of its sessions. Raises StoreError.

        With no `admin`, it is the tenant's own purge. `is_alone`: no other gateway is running.
        """
        if tenant_id is not None and not self._directory.has_tenant(tenant_id):
            await self._directory.catch_up()
            if not self._directory.has_tenant(tenant_id):
                return
        key = self._directory.cache_key(tenant_id) if tenant_id and session_id else b""
        mark = session_mark(key, session_id) if session_id else b""
        # A session's id is the tenant's own text, so its own purges are logged without it.
        logged_id = session_id if admin is not None else mark.hex()
        details = {"tenant": tenant_name or None, "session_id": logged_id or None}
        # One tenant's purges take one place in the queue of the database's writers.
        async with self._locks.setdefault(tenant_id, asyncio.Lock()):
            try:
                await record_purge(self._store.log, admin or THE_TENANT, tenant_id, details, mark)
                await self._directory.catch_up()
            except StoreError:
                if admin is not None or tenant_id is None or not is_alone:
                    raise
                if self._outlasts_gateway(tenant_id, session_id):
                    raise
                self._purge_unrecorded(tenant_id, key, mark)

    def note_closed(self, tenant_id: str, session_id: str) -> None:
        """Tell the observers which session it was. A generation has only its mark."""
        for observer in self._observers:
            observer.purged(tenant_id, session_id)

    def _outlasts_gateway(self, tenant_id: str, session_id: str) -> bool:
        """Whether what is to be purged could still be somewhere after this gateway has ended."""
        # A tenant that has ceased to persist may have files on a disk that has not heard of that.
        may_have_files = self._settings.disk_cache_gb > 0 and not session_id
        return bool(self._settings.ray_address) or self._tiers.persists(tenant_id) or may_have_files

    def _purge_unrecorded(self, tenant_id: str, key: bytes, mark: bytes) -> None:
        if (old := self.generations.get(tenant_id)) is None:
            return
        unrecorded = self._unrecorded.get(tenant_id, _Unrecorded("", old.closes))
        if mark:
            new = _with_closes(old, 1, (mark,), key)
        else:
            stored_id = old.id.removesuffix(unrecorded.id_suffix)
            unrecorded = unrecorded._replace(id_suffix=secrets.token_hex(16))
            new = structs.replace(old, id=stored_id + unrecorded.id_suffix)
        self._unrecorded[tenant_id] = unrecorded
        self._apply({tenant_id: new})

    def _read(self, tenant_ids: Iterable[str]) -> Iterable[tuple[str, PurgeGeneration | None]]:
        for tenant_id in tenant_ids:
            if not self._directory.has_tenant(tenant_id):
                self._unrecorded.pop(tenant_id, None)
                yield tenant_id, None
                continue
            stored = self._stored(tenant_id)
            yield tenant_id, self._with_unrecorded(tenant_id, stored)
        yield OPERATOR.tenant_id, PurgeGeneration(id=f"{self._directory.generation_of_all}/")

    def _stored(self, tenant_id: str) -> PurgeGeneration:
        purges = self._directory.purges(tenant_id)
        generation = PurgeGeneration(
            id=f"{self._directory.generation_of_all}/{purges.generation or ''}",
            closes=purges.closes or 0,
        )
        if purges.marks:
            # Without the key there are no marks, and a worker closes all the tenant's sessions.
            with suppress(StoreError):
                key = self._directory.cache_key(tenant_id)
                generation = structs.replace(generation, closed_sessions=purges.marks, mark_key=key)
        return generation

    def _with_unrecorded(self, tenant_id: str, stored: PurgeGeneration) -> PurgeGeneration:
        unrecorded = self._unrecorded.pop(tenant_id, None)
        if unrecorded is None or self._tiers.persists(tenant_id):
            return stored  # files must be under the generation that a later start will read
        self._unrecorded[tenant_id] = unrecorded._replace(stored_closes=stored.closes)
        generation = self.generations[tenant_id]
        if (closes := stored.closes - unrecorded.stored_closes) > 0:
            marks = stored.closed_sessions[-closes:]
            generation = _with_closes(generation, closes, marks, stored.mark_key)
        return structs.replace(generation, id=stored.id + unrecorded.id_suffix)

    def _apply(self, changes: Changes) -> None:
        purges_all = OPERATOR.tenant_id in changes
        if purges_all:
            for observer in self._observers:
                observer.purged(None)
        for tenant_id, new in changes.items():
            old = self.generations.pop(tenant_id, None)
            if new is not None:
                self.generations[tenant_id] = new
            if old is None or new is None or purges_all:
                continue
            if old.id != new.id:
                for observer in self._observers:
                    observer.purged(tenant_id)
            else:
                self._forget_tokens(tenant_id)  # it is not filed by session
        self._on_change(changes)


def _with_closes(
    generation: PurgeGeneration, closes: int, marks: tuple[bytes, ...], key: bytes
) -> PurgeGeneration:
    return structs.replace(
        generation,
        closes=generation.closes + closes,
        closed_sessions=(*generation.closed_sessions, *marks)[-REMEMBERED_SESSIONS:],
        mark_key=key or generation.mark_key,
    )
