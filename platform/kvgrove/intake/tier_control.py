"""What the workers' tiers must know of tenants, and the purges that must reach every disk."""

import logging
from collections.abc import Iterable

from kvgrove.protocol import TierTerms, session_mark
from kvgrove_tenants.admin_keys import THE_TENANT
from kvgrove_tenants.cache_purges import record_purge
from kvgrove_tenants.callers import Admin
from kvgrove_tenants.directory import Directory
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.store import TenantStore

_NO_TERMS = TierTerms()


class TierControl:
    def __init__(self, store: TenantStore, directory: Directory, has_disk: bool) -> None:
        self.terms: dict[str, TierTerms] = {}  # those that differ from the default
        self._store = store
        self._directory = directory
        self._has_disk = has_disk
        self._has_warned = False

    def update(self, tenant_ids: Iterable[str]) -> set[str]:
        """Returns the tenants whose terms are not what they were."""
        changed = set()
        for tenant_id in tenant_ids:
            terms = self._terms_of(tenant_id)
            if terms != self.terms.pop(tenant_id, _NO_TERMS):
                changed.add(tenant_id)
            if terms != _NO_TERMS:
                self.terms[tenant_id] = terms
        return changed

    def persists(self, tenant_id: str) -> bool:
        return bool(self.terms.get(tenant_id, _NO_TERMS).key)

    async def record_purge(
        self, admin: Admin | None, tenant_id: str | None, tenant_name: str, session_id: str
    ) -> None:
        """Call it before the purge. A tenant's own is recorded only if a disk may need to hear."""
        key = self.terms.get(tenant_id or "", _NO_TERMS).key
        details = {"tenant": tenant_name or None, "session_id": session_id or None}
        if session_id and not key:
            if admin is not None:
                await self._store.audit(admin, "cache.purge", tenant_name, details)
        # One that has ceased to persist may have files on a disk that has not heard of that.
        elif admin is not None or key or self._has_disk:
            mark = session_mark(key, session_id) if session_id else b""
            if admin is None:
                details["session_id"] = mark.hex() or None  # the id is the tenant's own text
            await record_purge(self._store.log, admin or THE_TENANT, tenant_id, details, mark)

    def _terms_of(self, tenant_id: str) -> TierTerms:
        values = self._directory.cache_values(tenant_id)
        in_effect = {} if values is None else values.in_effect
        max_tokens = in_effect.get("cache_max_tier_tokens")
        if not in_effect.get("persist_cache"):
            return TierTerms(max_tokens=max_tokens)
        if not self._has_disk and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "A tenant has persist_cache, but --disk-cache-gb is 0, so no cache is persisted."
            )
        try:
            key, purges = self._directory.disk_secrets(tenant_id)
        except StoreError:  # its requests are refused with the cause
            return TierTerms(max_tokens=max_tokens)
        return TierTerms(
            max_tokens=max_tokens,
            key=key,
            generation=f"{purges.generation_of_all or ''}/{purges.generation or ''}",
            closes=purges.closes or 0,
            closed_sessions=purges.marks,
        )
