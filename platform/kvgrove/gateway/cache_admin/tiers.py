"""What the workers' tiers must know of tenants."""

import logging
from collections.abc import Iterable

from kvgrove.protocol import TierTerms
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.errors import StoreError

_NO_TERMS = TierTerms()


class TierControl:
    def __init__(self, directory: TenantDirectory, has_disk: bool) -> None:
        self.terms: dict[str, TierTerms] = {}  # those that differ from the default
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
            return TierTerms(max_tokens=max_tokens, key=self._directory.cache_key(tenant_id))
        except StoreError:  # its requests are refused with the cause
            return TierTerms(max_tokens=max_tokens)
