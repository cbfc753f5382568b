"""Says who holds a key, from memory. One background poll is all that it asks of the database."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from kvgrove.intake.refusal import Cause, Refusal
from kvgrove_tenants.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.callers import Admin, AdminScope, Caller
from kvgrove_tenants.directory import Directory, TenantSecret
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.keys import digest, is_well_formed
from kvgrove_tenants.store import TenantStore

# How long known keys keep working after the database last answered.
OUTAGE_GRACE_SECONDS = 3600
_POLL_SECONDS = 0.25
_UNKNOWN_KEY_WAIT_SECONDS = 2.0


class Authenticator:
    """An `admin_key` from the operator has every scope, and works beside the stored ones."""

    def __init__(
        self,
        store: TenantStore,
        admin_key: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.directory = Directory(store.database, store.vault)
        self.has_supplied_key = bool(admin_key)
        self._store = store
        self._admin_digest = digest(admin_key.strip()) if admin_key else ""
        self._clock = clock
        self._current_at = clock()
        self._failing = False
        self._next_poll = asyncio.Event()  # set when a poll that has not yet begun is over
        self._polling: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Load every key, or raise `StoreError`."""
        await self.directory.catch_up()
        self._current_at = self._clock()
        self._store.log.followers.append(self._catch_up)
        self._polling = asyncio.create_task(self._poll())

    async def close(self) -> None:
        if polling := self._polling:
            self._polling = None
            self._store.log.followers.remove(self._catch_up)
            polling.cancel()
            await asyncio.wait([polling])

    async def tenant(self, key: str | None) -> Caller:
        """A suspended tenant is returned too: some routes stay open to it."""
        holder = await self._holder(key)
        if isinstance(holder, Admin):
            raise Refusal(
                Cause.FORBIDDEN,
                "This route needs a tenant's key, and this is an admin key. "
                "POST /admin/tenants creates a tenant and its key.",
            )
        return self.directory.caller(holder)

    async def admin(self, key: str | None, scope: AdminScope | None) -> Admin:
        """No key has the scope None."""
        holder = await self._holder(key)
        if not isinstance(holder, Admin):
            raise Refusal(Cause.FORBIDDEN, "This route needs an admin key, not a tenant's key.")
        if scope not in holder.scopes:
            raise Refusal(
                Cause.SCOPE_LACKING,
                f"This route needs the scope `{scope}`, and the admin key {holder.name!r} has: "
                f"{', '.join(sorted(holder.scopes))}.",
            )
        return holder

    async def _holder(self, key: str | None) -> TenantSecret | Admin:
        if not key:
            raise Refusal(
                Cause.INVALID_KEY, "No API key was given. Send it as `Authorization: Bearer KEY`."
            )
        key_digest = digest(key)
        if hmac.compare_digest(key_digest, self._admin_digest):
            return SUPPLIED_ADMIN
        holder = self.directory.holder(key_digest)
        if holder is None and is_well_formed(key):
            await self._wait_for_news()
            holder = self.directory.holder(key_digest)
        if holder is None:
            raise Refusal(Cause.INVALID_KEY, "The API key is not valid.")
        if self._clock() - self._current_at > OUTAGE_GRACE_SECONDS:
            raise _cannot_check()
        expires_at = holder.expires_at if isinstance(holder, TenantSecret) else None
        if expires_at is not None and expires_at <= self._store.clock():
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(expires_at))
            raise Refusal(Cause.INVALID_KEY, f"The API key expired at {when} UTC.")
        return holder

    async def _wait_for_news(self) -> None:
        """Another gateway may just have made the key. Waiting for the poll costs no query."""
        if not self._failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNKNOWN_KEY_WAIT_SECONDS):
                    await self._next_poll.wait()
                if not self._failing:
                    return
        raise _cannot_check()

    async def _poll(self) -> None:
        # The test is for a cancellation that a database driver turned into an error.
        while self._polling is not None:
            await asyncio.sleep(_POLL_SECONDS)
            this_poll, self._next_poll = self._next_poll, asyncio.Event()
            await self._catch_up()
            this_poll.set()

    async def _catch_up(self) -> None:
        log = logging.getLogger(__name__)
        try:
            await self.directory.catch_up()
        except Exception as error:  # whatever went wrong, the poll must go on
            if not self._failing:
                log.error(
                    "%s Known keys keep working for %d minutes.",
                    error,
                    OUTAGE_GRACE_SECONDS // 60,
                    exc_info=not isinstance(error, StoreError),
                )
            self._failing = True
        else:
            if self._failing:
                log.warning("The database answers again, and keys are current.")
            self._failing, self._current_at = False, self._clock()


def _cannot_check() -> Refusal:
    return Refusal(
        Cause.STORE_FAILED, "The API key cannot be checked, because the database is unavailable."
    )
