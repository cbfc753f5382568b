"""Says who holds a key, asking the database at most once a second for each key in use."""

import hmac
import time
from collections import OrderedDict
from collections.abc import Callable

from kvgrove.intake.refusal import Cause, Refusal
from kvgrove_tenants.keys import digest
from kvgrove_tenants.store import Admin, Tenant, TenantStore

_TRUST_SECONDS = 1.0


class Authenticator:
    """An `admin_key` from the operator stands in place of the stored ones."""

    def __init__(
        self,
        store: TenantStore,
        admin_key: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._admin_digest = digest(admin_key.strip()) if admin_key else ""
        self._clock = clock
        # By digest, oldest first. Wrong keys never enter, so they cannot make it grow.
        self._known: OrderedDict[str, tuple[float, Tenant | Admin]] = OrderedDict()

    async def tenant(self, key: str | None) -> Tenant:
        holder = await self._holder(key)
        if isinstance(holder, Admin):
            raise Refusal(
                Cause.FORBIDDEN,
                "This route needs a tenant's key, and this is the admin key. "
                "POST /admin/tenants creates a tenant and its key.",
            )
        return holder

    async def admin(self, key: str | None) -> Admin:
        holder = await self._holder(key)
        if isinstance(holder, Tenant):
            raise Refusal(Cause.FORBIDDEN, "This route needs the admin key, not a tenant's key.")
        return holder

    async def _holder(self, key: str | None) -> Tenant | Admin:
        if not key:
            raise Refusal(
                Cause.INVALID_KEY, "No API key was given. Send it as `Authorization: Bearer KEY`."
            )
        key_digest = digest(key)
        if hmac.compare_digest(key_digest, self._admin_digest):
            return Admin()
        self._forget_expired()
        if known := self._known.get(key_digest):
            return known[1]
        holder = await self._store.key_holder(key_digest)
        if holder is None or (self._admin_digest and isinstance(holder, Admin)):
            raise Refusal(Cause.INVALID_KEY, "The API key is not valid.")
        self._known.setdefault(key_digest, (self._clock() + _TRUST_SECONDS, holder))
        return holder

    def _forget_expired(self) -> None:
        now = self._clock()
        while self._known and next(iter(self._known.values()))[0] <= now:
            self._known.popitem(last=False)
