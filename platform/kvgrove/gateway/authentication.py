"""Says who holds a key, from memory. The database tells it when keys have changed."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.crypto.api_keys import digest, is_well_formed
from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.callers import Admin, AdminScope, Caller, TenantScope
from kvgrove_tenants.directory.directory import TenantDirectory, TenantSecret
from kvgrove_tenants.directory.own_values import loaded, quota_of
from kvgrove_tenants.directory.revocations import Revocations
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.changes import AUDIT, AVAILABILITY

logger = logging.getLogger(__name__)

# How long known keys keep working after the database has stopped answering.
OUTAGE_GRACE_SECONDS = 3600
# The least time between two refreshes, and so the most queries that wrong keys can cause.
_REFRESH_PAUSE_SECONDS = 0.1
_UNKNOWN_KEY_WAIT_SECONDS = 2.0


class Authenticator:
    """Finds the tenant or admin that holds a key.

    An `admin_key` from the operator has every scope, and works beside the stored ones.
    """

    def __init__(
        self,
        store: TenantStore,
        admin_key: str | None,
        clock: Callable[[], float] = time.monotonic,
        *,
        data_dir: Path | None = None,
    ) -> None:
        """Revocations that the database cannot store yet are kept in `data_dir`."""
        self.directory = TenantDirectory(store.database, store.vault)
        self.revocations = Revocations(store, self.directory, data_dir)
        self.has_supplied_key = bool(admin_key)
        self._store = store
        self._admin_digest = digest(admin_key.strip()) if admin_key else ""
        self._clock = clock
        self.failing_since: float | None = None  # when the database's outage was noticed
        self._refresh_wanted = asyncio.Event()
        self._next_refresh = asyncio.Event()  # set when a refresh that has not yet begun is over
        self._running = AsyncExitStack()

    async def start(self) -> None:
        """Load every key, or raise `StoreError`."""
        changes = self._store.database.changes
        changes.subscribe(AUDIT, self._want_refresh)
        changes.subscribe(AVAILABILITY, self._want_refresh)
        self._running.push_async_callback(changes.unsubscribe, self._want_refresh)
        await self.directory.catch_up()
        await changes.start()
        self._store.log.followers.append(self._catch_up)
        self._running.callback(self._store.log.followers.remove, self._catch_up)
        refreshing = repeating(self._refresh, lambda: asyncio.sleep(_REFRESH_PAUSE_SECONDS))
        await self._running.enter_async_context(refreshing)
        await self._running.enter_async_context(self.revocations.running())

    async def close(self) -> None:
        await self._running.aclose()

    async def tenant(self, key: str | None) -> Caller:
        """The tenant whose key this is, even if suspended: some routes stay open to it."""
        holder = await self._holder(key)
        if isinstance(holder, Admin):
            raise Refusal(
                Cause.FORBIDDEN,
                "This route needs a tenant's key, and this is an admin key. "
                "POST /admin/tenants creates a tenant and its key.",
            )
        return self.directory.caller(holder)

    async def admin(self, key: str | None, scope: AdminScope | None) -> Admin:
        """The admin whose key this is, if it has the scope. No key has the scope None."""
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
        if holder is None and is_well_formed(key) and not self.directory.is_revoked(key_digest):
            await self._wait_for_refresh()
            holder = self.directory.holder(key_digest)
        if holder is None:
            raise Refusal(Cause.INVALID_KEY, "The API key is not valid.")
        failing_since = self.failing_since
        if failing_since is not None and self._clock() - failing_since > OUTAGE_GRACE_SECONDS:
            raise _cannot_check()
        expires_at = holder.expires_at if isinstance(holder, TenantSecret) else None
        if expires_at is not None and expires_at <= self._store.clock():
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(expires_at))
            raise Refusal(Cause.INVALID_KEY, f"The API key expired at {when} UTC.")
        return holder

    async def _wait_for_refresh(self) -> None:
        """Another gateway may just have made the key. All who wait share one query."""
        if self.failing_since is None:
            self._refresh_wanted.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNKNOWN_KEY_WAIT_SECONDS):
                    await self._next_refresh.wait()
                if self.failing_since is None:
                    return
        raise _cannot_check()

    async def _want_refresh(self) -> None:
        self._refresh_wanted.set()

    async def _refresh(self) -> None:
        await self._refresh_wanted.wait()
        self._refresh_wanted.clear()
        this_refresh, self._next_refresh = self._next_refresh, asyncio.Event()
        await self._catch_up()
        this_refresh.set()

    async def _catch_up(self) -> None:
        try:
            await self.directory.catch_up()
        except Exception as error:  # whatever went wrong, it must be tried again
            self._refresh_wanted.set()
            if self.failing_since is None:
                self.failing_since = self._clock()
                logger.error(
                    "%s Known keys keep working for %d minutes.",
                    error,
                    OUTAGE_GRACE_SECONDS // 60,
                    exc_info=not isinstance(error, StoreError),
                )
        else:
            if self.failing_since is not None:
                logger.warning("The database answers again, and keys are current.")
            self.failing_since = None


class CallerRef:
    """A tenant's key, as a reference to its `Caller`, which an admin may change at any time.

    Quota meters are shared, so one given an outdated `Caller` would undo a change for everybody.
    """

    def __init__(
        self, directory: TenantDirectory, key: str, needed_scopes: Sequence[TenantScope] = ()
    ) -> None:
        self._needed_scopes = needed_scopes
        self._directory = directory
        self._digest = digest(key)
        self._limits_read_at = -1  # a position in the directory's log

    def current(self) -> Caller | None:
        """The caller now, or None if the key is revoked. Between changes it is one object."""
        holder = self._directory.holder(self._digest)
        return self._directory.caller(holder) if isinstance(holder, TenantSecret) else None

    def limits(self, last: Caller) -> Caller:
        """The limits of a running request, which outlives its key. `last` if nothing changed."""
        if (caller := self.current()) is not None:
            return caller
        directory = self._directory
        if self._limits_read_at == directory.log_position:
            return last
        self._limits_read_at = directory.log_position
        if (config := directory.tenant_config(last.tenant_id)) is None:
            return last
        key_quota = last.key_quota
        for row in directory.key_rows(last.tenant_name) or ():
            if row.id == last.key_id:  # rotated, and not revoked
                key_quota = quota_of(loaded(row.quota_json))
        return replace(last, config=config, key_quota=key_quota)

    def require(self, *, while_suspended: bool = False) -> Caller:
        """The caller as of now, or the `Refusal` that a new request would get."""
        if (caller := self.current()) is None:
            raise Refusal(Cause.INVALID_KEY, "The API key is not valid.")
        if caller.config.suspended and not while_suspended:
            raise Refusal(
                Cause.SUSPENDED,
                f"The tenant {caller.tenant_name!r} is suspended. Only its usage can be read.",
            )
        for scope in self._needed_scopes:
            if scope not in caller.scopes:
                raise Refusal(
                    Cause.SCOPE_LACKING,
                    f"This route needs the scope `{scope}`, and the API key has: "
                    f"{', '.join(sorted(caller.scopes))}.",
                )
        return caller


def _cannot_check() -> Refusal:
    return Refusal(
        Cause.STORE_FAILED, "The API key cannot be checked, because the database is unavailable."
    )
