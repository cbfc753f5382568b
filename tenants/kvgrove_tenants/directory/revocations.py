"""Revoking keys and suspending tenants, which must work while the database does not.

A revocation acts on this gateway's directory before the database is asked. If the database does not
store it promptly, it is kept as a file, which outlasts a restart, and is stored when that works.
"""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from sqlalchemy import select

from kvgrove_tenants.db.audit import AuditedChange
from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.db.files import sync
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import MAX_NAME_CHARS, AdminKeyRow, AuditRow, TenantKeyRow, TenantRow
from kvgrove_tenants.directory.admin_keys import (
    SCOPES,
    check_within,
    delete_admin_key,
    last_key_conflict,
)
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.directory import Revocation, RevocationKind, TenantDirectory
from kvgrove_tenants.directory.own_values import loaded
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.directory.tenant_keys import Key, delete_key, key_of
from kvgrove_tenants.directory.tenants import Tenant, suspend_tenant
from kvgrove_tenants.errors import StoreError

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a caller waits for the database before it is told that the change is stored later.
STORE_WAIT_SECONDS = 3.0
_RETRY_SECONDS = 0.25
# The name says all that matters, because a full disk still has room for an empty file.
_FILE_NAME = re.compile(r"pending-revocation\.(key|admin_key|tenant)\.([0-9a-f]{32})")


class NotStoredYet(Exception):
    """The change is in force on this gateway alone, until the database takes it."""


class _Order(NamedTuple):
    """Who asked for a revocation, and when."""

    actor: str
    unix_seconds: float


class Revocations:
    """Revocations and suspensions that hold even during a database outage.

    Each change raises what the store's own method does, or `NotStoredYet`.
    """

    def __init__(self, store: TenantStore, directory: TenantDirectory, folder: Path | None) -> None:
        """Without a `folder`, pending revocations do not outlast the process."""
        self._store = store
        self._directory = directory
        self._folder = folder
        self._pending: dict[Revocation, _Order] = {}
        self._has_pending = asyncio.Event()
        self._storing = asyncio.Lock()
        self._attempts: set[asyncio.Task[object]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enforce what an earlier process left pending, and keep trying to store all of it."""
        for revocation, order in _read_files(self._folder).items():
            self._defer(revocation, order)
        try:
            async with repeating(self._retry, lambda: asyncio.sleep(_RETRY_SECONDS)):
                yield
        finally:
            for attempt in self._attempts:
                attempt.cancel()
            await asyncio.gather(*self._attempts, return_exceptions=True)

    async def revoke_key(self, admin: Admin, tenant_name: str, key_id: str) -> None:
        write = self._store.keys.revoke(admin, tenant_name, key_id)
        if any(row.id == key_id for row in self._directory.key_rows(tenant_name) or ()):
            write = self._enforcing(Revocation("key", key_id), admin, write)
        await write

    async def revoke_admin_key(self, admin: Admin, name: str, *, even_last: bool) -> None:
        known = self._directory.admins()
        key_id = next((each for each, holder in known.items() if holder.name == name), None)
        if key_id is None:
            await self._store.admin_keys.revoke(admin, name, even_last=even_last)
            return
        check_within(admin, known[key_id].scopes, "revoke")
        if not even_last and self._is_last_with_every_scope(key_id):
            with suppress(StoreError):  # another gateway may just have made a second one
                await self._directory.catch_up()
            if self._is_last_with_every_scope(key_id):
                raise last_key_conflict(name)
        write = self._store.admin_keys.revoke(admin, name, even_last=even_last)
        await self._enforcing(Revocation("admin_key", key_id), admin, write)

    async def suspend(self, admin: Admin, tenant_name: str) -> Tenant:
        write = self._store.tenants.update(admin, tenant_name, {"suspended": True})
        if (tenant_id := self._directory.tenant_id(tenant_name)) is None:
            return await write
        return await self._enforcing(Revocation("tenant", tenant_id), admin, write)

    async def list_keys(self, tenant_name: str, query: PageQuery) -> Page[Key]:
        """A tenant's keys.

        In an outage they come from memory, so that a key's id can still be found.
        """
        try:
            return await self._store.keys.page(tenant_name, query)
        except StoreError:
            if (rows := self._directory.key_rows(tenant_name)) is None:
                raise
        after = query.after()
        now = int(self._store.clock())
        keys = [
            key_of(row, now)
            for row in rows
            if row.id > after and Revocation("key", row.id) not in self._pending
        ]
        return page_of(sorted(keys, key=lambda key: key.id), query, lambda key: key.id)

    async def store_pending(self) -> None:
        """Store every pending revocation, or raise `StoreError`."""
        async with self._storing:
            for revocation, order in list(self._pending.items()):
                async with self._store.log.change(Admin(order.actor, frozenset())) as change:
                    await _apply(change, revocation, order)
                await self._directory.catch_up()
                if self._pending[revocation] is order:  # or else it was ordered again meanwhile
                    del self._pending[revocation]
                    self._directory.lift(revocation)
                    _remove_file(self._folder, revocation)

    def _is_last_with_every_scope(self, key_id: str) -> bool:
        complete = [
            each
            for each, holder in self._directory.admins().items()
            if len(holder.scopes) == len(SCOPES)
            and Revocation("admin_key", each) not in self._pending
        ]
        return complete == [key_id]

    async def _enforcing(self, revocation: Revocation, admin: Admin, write: Awaitable[T]) -> T:
        """Enforce the revocation from now on, while `write` stores it."""

        async def write_and_follow() -> T:
            result = await write
            await self._directory.catch_up()
            return result

        order = _Order(admin.name, self._store.clock())
        attempt = asyncio.create_task(write_and_follow())
        self._attempts.add(attempt)
        attempt.add_done_callback(self._forget_attempt)
        self._directory.enforce(revocation)
        try:
            # It is shielded, since cancelling it would wait for a database that hangs.
            return await asyncio.wait_for(asyncio.shield(attempt), STORE_WAIT_SECONDS)
        except (StoreError, TimeoutError):
            self._defer(revocation, order)
        except asyncio.CancelledError:
            self._defer(revocation, order)
            raise
        finally:
            self._directory.lift(revocation)
        logger.warning("The revocation of %s %s waits for the database.", *revocation)
        await asyncio.to_thread(_write_file, self._folder, revocation, order)
        if revocation not in self._pending:  # it was stored while the file was written
            _remove_file(self._folder, revocation)
        raise NotStoredYet

    def _forget_attempt(self, attempt: asyncio.Task[object]) -> None:
        self._attempts.discard(attempt)
        if not attempt.cancelled():
            attempt.exception()  # its caller has had it, or has left the rest to `_retry`

    def _defer(self, revocation: Revocation, order: _Order) -> None:
        if revocation not in self._pending:
            self._directory.enforce(revocation)
        self._pending[revocation] = order
        self._has_pending.set()

    async def _retry(self) -> None:
        await self._has_pending.wait()
        with suppress(StoreError):
            await self.store_pending()
        if not self._pending:
            self._has_pending.clear()


async def _apply(change: AuditedChange, revocation: Revocation, order: _Order) -> None:
    """Store one revocation.

    It is safe to repeat, and goes by id, since the name may have been reused.
    """
    session = change.session
    if revocation.kind == "key":
        if key := await session.get(TenantKeyRow, revocation.id):
            await delete_key(change, key)
    elif revocation.kind == "admin_key":
        if admin_key := await session.get(AdminKeyRow, revocation.id):
            await delete_admin_key(change, admin_key)
    elif tenant := await session.get(TenantRow, revocation.id):
        if await _resumed_since(change, tenant.id, int(order.unix_seconds)):
            return
        await suspend_tenant(change, tenant)


async def _resumed_since(change: AuditedChange, tenant_id: str, unix_seconds: int) -> bool:
    """Whether the tenant was resumed later. An old suspension must not undo that."""
    updates = select(AuditRow.details_json).filter_by(subject_id=tenant_id, action="tenant.update")
    for text in await change.session.scalars(updates.where(AuditRow.created_at > unix_seconds)):
        details = loaded(text)
        if details["before"].get("suspended") and not details["after"].get("suspended"):
            return True
    return False


def _file(folder: Path, revocation: Revocation) -> Path:
    return folder / f"pending-revocation.{revocation.kind}.{revocation.id}"


def _write_file(folder: Path | None, revocation: Revocation, order: _Order) -> None:
    if folder is None:
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(
            _file(folder, revocation), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600
        )
        try:
            with suppress(OSError):
                os.write(descriptor, order.actor.encode())
                os.fsync(descriptor)
            os.utime(descriptor, (order.unix_seconds, order.unix_seconds))
        finally:
            os.close(descriptor)
        sync(folder)
    except OSError as error:
        raise StoreError(
            f"A revocation is in force, but would not outlast a restart: neither the database nor "
            f"{folder} takes it ({error.strerror})."
        ) from error


def _remove_file(folder: Path | None, revocation: Revocation) -> None:
    if folder is not None:
        with suppress(OSError):  # the next start then applies it again, to no effect
            _file(folder, revocation).unlink()


def _read_files(folder: Path | None) -> dict[Revocation, _Order]:
    orders = {}
    for path in folder.glob("pending-revocation.*") if folder else ():
        if name := _FILE_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # a gateway that shares the folder has stored it
                actor = path.read_text("utf-8", errors="ignore")[:MAX_NAME_CHARS].strip("\0")
                revocation = Revocation(cast(RevocationKind, name[1]), name[2])
                orders[revocation] = _Order(actor or "unknown", path.stat().st_mtime)
    return orders
