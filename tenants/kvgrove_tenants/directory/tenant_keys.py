"""A tenant's keys: adding, changing, rotating and revoking them."""

import uuid
from collections.abc import Collection
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, structs
from sqlalchemy import func, select

from kvgrove_tenants.crypto import api_keys as keys
from kvgrove_tenants.db.audit import AuditedChange, AuditLog
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import TenantKeyRow, TenantRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.callers import TENANT_SCOPES, Admin, TenantScope
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.directory.own_values import dumped, loaded, quota_of
from kvgrove_tenants.errors import Conflict, InvalidField, NotFound

MAX_KEYS = 1000
MAX_RETIRED_SECRETS = 10

# The year 9999 bounds it, which also catches milliseconds.
UnixSeconds = Annotated[int, Meta(ge=0, le=253_402_300_799, description="Unix seconds.")]
Scopes = Annotated[tuple[TenantScope, ...], Meta(min_length=1)]


class NewKey(Struct, forbid_unknown_fields=True):
    name: str = "default"
    expires_at: UnixSeconds | None = None
    quota: Quota | None = None
    scopes: Scopes = TENANT_SCOPES


class KeyChanges(Struct, forbid_unknown_fields=True):
    name: str | UnsetType = UNSET
    expires_at: UnixSeconds | UnsetType | None = UNSET
    quota: Quota | UnsetType | None = UNSET
    scopes: Scopes | UnsetType = UNSET


class Rotation(Struct, forbid_unknown_fields=True):
    grace_seconds: Annotated[int, Meta(ge=0, le=30 * 24 * 3600)] = 0
    expires_at: UnixSeconds | UnsetType | None = UNSET


class Key(Struct):
    id: str
    name: str
    hint: str
    created_at: int
    expires_at: int | None
    grace_ends_at: int | None
    quota: Quota
    scopes: list[TenantScope]


class CreatedKey(Key):
    api_key: str


class TenantKeys:
    def __init__(self, log: AuditLog) -> None:
        self._log = log

    async def create(self, admin: Admin, tenant_name: str, new: NewKey) -> CreatedKey:
        async with self._log.change(admin) as change:
            tenant = await names.require(change.session, TenantRow, tenant_name)
            count = select(func.count()).where(TenantKeyRow.tenant_id == tenant.id)
            if (await change.session.execute(count)).scalar_one() >= MAX_KEYS:
                raise Conflict(f"A tenant may have {MAX_KEYS:,} keys. Revoke one first.")
            return insert_key(change, tenant, new, keys.new_tenant_key())

    async def page(self, tenant_name: str, query: PageQuery) -> Page[Key]:
        rows = select(TenantKeyRow).where(TenantKeyRow.id > query.after()).order_by(TenantKeyRow.id)
        now = int(self._log.clock())
        async with self._log.database.reading() as session:
            tenant = await names.require(session, TenantRow, tenant_name)
            rows = rows.filter_by(tenant_id=tenant.id).limit(query.limit + 1)
            found = [key_of(row, now) for row in await session.scalars(rows)]
        return page_of(found, query, lambda key: key.id)

    async def update(self, admin: Admin, tenant_name: str, key_id: str, changes: KeyChanges) -> Key:
        async with self._log.change(admin) as change:
            row = await _require(change, tenant_name, key_id)
            before = key_of(row, change.now)
            if changes.name is not UNSET:
                names.check_name(changes.name)
                row.name = changes.name
            if changes.expires_at is not UNSET:
                row.expires_at = _in_future(changes.expires_at, change.now)
            if changes.quota is not UNSET:
                row.quota_json = dumped(changes.quota or Quota())
            if changes.scopes is not UNSET:
                row.scopes_json = encode_scopes(changes.scopes)
            after = key_of(row, change.now)
            change.record("key.update", tenant_name, row.tenant_id, before, after)
            return after

    async def rotate(
        self, admin: Admin, tenant_name: str, key_id: str, rotation: Rotation
    ) -> CreatedKey:
        """Give the key a new secret. No earlier one outlives the grace period or its own end."""
        async with self._log.change(admin) as change:
            row = await _require(change, tenant_name, key_id)
            before = key_of(row, change.now)
            end = change.now + rotation.grace_seconds
            end = min(end, row.expires_at or end)
            ends = {old: min(at, end) for old, at in loaded(row.retired_json).items()}
            retired = {old: at for old, at in {**ends, row.digest: end}.items() if at > change.now}
            if len(retired) > MAX_RETIRED_SECRETS:
                raise Conflict(
                    f"{MAX_RETIRED_SECRETS} earlier secrets of this key are still in their grace "
                    "periods. Wait for one to end, or end them all with `grace_seconds` 0."
                )
            expires_at = row.expires_at if rotation.expires_at is UNSET else rotation.expires_at
            row.expires_at = _in_future(expires_at, change.now)
            api_key = keys.new_tenant_key()
            row.digest, row.hint = keys.digest(api_key), keys.hint(api_key)
            row.retired_json = dumped(retired)
            after = key_of(row, change.now)
            # Not `record`: two secrets can share a hint, and the entry must not depend on that.
            details = {"before": before, "after": after}
            change.note("key.rotate", tenant_name, details, row.tenant_id)
            return CreatedKey(**structs.asdict(after), api_key=api_key)

    async def revoke(self, admin: Admin, tenant_name: str, key_id: str) -> None:
        async with self._log.change(admin) as change:
            await delete_key(change, await _require(change, tenant_name, key_id))


async def delete_key(change: AuditedChange, row: TenantKeyRow) -> None:
    tenant = await change.session.get_one(TenantRow, row.tenant_id)
    await change.session.delete(row)
    change.record("key.revoke", tenant.name, tenant.id, key_of(row, change.now), None)


def insert_key(change: AuditedChange, tenant: TenantRow, new: NewKey, api_key: str) -> CreatedKey:
    names.check_name(new.name)
    row = TenantKeyRow(
        id=uuid.uuid4().hex,
        created_at=change.now,
        tenant_id=tenant.id,
        name=new.name,
        digest=keys.digest(api_key),
        hint=keys.hint(api_key),
        expires_at=_in_future(new.expires_at, change.now),
        quota_json=dumped(new.quota or Quota()),
        retired_json="{}",
        scopes_json=encode_scopes(new.scopes),
    )
    change.session.add(row)
    key = key_of(row, change.now)
    change.record("key.create", tenant.name, tenant.id, None, key)
    return CreatedKey(**structs.asdict(key), api_key=api_key)


async def _require(change: AuditedChange, tenant_name: str, key_id: str) -> TenantKeyRow:
    tenant = await names.require(change.session, TenantRow, tenant_name)
    row = await change.session.get(TenantKeyRow, key_id) if names.is_name(key_id) else None
    if row is None or row.tenant_id != tenant.id:
        # The text is not repeated, because it may be the secret instead of the id.
        raise NotFound(f"The tenant {tenant_name!r} has no key with that `id`.")
    return row


def _in_future(expires_at: int | None, now: int) -> int | None:
    if expires_at is not None and expires_at <= now:
        raise InvalidField(
            "expires_at", f"must be in the future; it is {expires_at} and the Unix time is {now}"
        )
    return expires_at


def key_of(row: TenantKeyRow, now: int) -> Key:
    ends = (min(at, row.expires_at or at) for at in loaded(row.retired_json).values())
    grace_ends_at = max((at for at in ends if at > now), default=None)
    quota = quota_of(loaded(row.quota_json))
    scopes = decode_scopes(row.scopes_json)
    return Key(
        row.id, row.name, row.hint, row.created_at, row.expires_at, grace_ends_at, quota, scopes
    )


def encode_scopes(scopes: Collection[str]) -> str:
    return msgspec.json.encode(sorted(set(scopes))).decode()


def decode_scopes(scopes_json: str | None) -> list[TenantScope]:
    """A key's scopes, less any that only a later release knows."""
    stored = TENANT_SCOPES if scopes_json is None else msgspec.json.decode(scopes_json)
    return [scope for scope in TENANT_SCOPES if scope in stored]
