"""Start-time fair queueing of tenants' reads from the tiers, or of their writes."""

from collections.abc import Collection

from kvgrove_radix.accounting.accounts import Accounts


class FairQueue:
    """Picks tenants so that those with work get pages in proportion to their weights."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._virtual_time = 0.0
        self._finish_times: dict[str, float] = {}  # by tenant id

    def pick(self, tenant_ids: Collection[str]) -> str:
        """The next of the tenants that have work. Call `charge` for what it then gets."""
        tenant_id = min(tenant_ids, key=self._start_time)
        self._virtual_time = now = self._start_time(tenant_id)
        if len(self._finish_times) > 2 * len(tenant_ids):
            self._finish_times = {key: at for key, at in self._finish_times.items() if at > now}
        return tenant_id

    def charge(self, tenant_id: str, pages: int) -> None:
        weight = self._accounts.rules.share_of(tenant_id).weight
        self._finish_times[tenant_id] = self._start_time(tenant_id) + pages / weight

    def _start_time(self, tenant_id: str) -> float:
        return max(self._finish_times.get(tenant_id, 0.0), self._virtual_time)
