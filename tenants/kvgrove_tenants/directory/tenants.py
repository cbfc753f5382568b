"""Creating, reading, changing and deleting tenants."""

import asyncio
import uuid
from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.cache.reserves import Reserves
from kvgrove_tenants.cache.versions import CacheDifference, add_version, difference
from kvgrove_tenants.crypto import api_keys as keys
from kvgrove_tenants.crypto.master_key import recorded_fingerprint
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.audit import AuditedChange, AuditLog
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import PlanRow, TenantKeyRow, TenantRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.directory.erasure import begin_erasure
from kvgrove_tenants.directory.idempotency import Attempt
from kvgrove_tenants.directory.own_values import Values, changed, config_of, loaded
from kvgrove_tenants.directory.tenant_keys import NewKey, insert_key
from kvgrove_tenants.errors import Conflict, InvalidField
from kvgrove_tenants.stored.responses.store import ResponseStore


class Tenant(TenantConfig, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """A tenant's values in effect. `own` holds those that do not come from its plan."""

    id: str  # the cache namespace; never reused
    name: str
    created_at: int
    plan: str | None
    own: Values


class CreatedTenant(Tenant, frozen=True, kw_only=True):
    """A new tenant and its first key, which cannot be read again."""

    api_key: str


class Tenants:
    """The stored tenants. `values` and `changes` hold `plan` and fields of a `changes_shape`."""

    def __init__(self, log: AuditLog, vault: Vault, reserves: Reserves) -> None:
        self._log = log
        self._vault = vault
        self._reserves = reserves
        self.deleted = asyncio.Event()  # set when an erasure has begun

    async def create(
        self, admin: Admin, name: str, values: Mapping[str, object], idempotency_key: str = ""
    ) -> CreatedTenant:
        async with self._log.change(admin) as change:
            return await self.insert(change, name, values, idempotency_key)

    async def insert(
        self,
        change: AuditedChange,
        name: str,
        values: Mapping[str, object],
        idempotency_key: str = "",
    ) -> CreatedTenant:
        names.check_name(name)
        row = TenantRow(id=uuid.uuid4().hex, name=name, created_at=change.now)
        row.own_json = changed("{}", _without_plan(values))
        attempt = Attempt(change, self._vault, idempotency_key, [name, values])
        if (earlier := await attempt.earlier()) is not None:
            return await _repeated(change.session, *earlier)

        await names.check_free(change.session, TenantRow, name)
        plan = await _plan_named(change.session, values.get("plan"))
        row.plan_id = plan.id if plan else None
        fingerprint = await recorded_fingerprint(change.session)
        row.wrapped_data_key = self._vault.new_data_key(row.id, fingerprint)
        async with self._reserves.guarding(change.session, TenantRow.id == row.id, values):
            change.session.add(row)
            await change.session.flush()
        change.record("tenant.create", name, row.id, None, _state(row, _name_of(plan)))
        api_key = attempt.remember(row) if idempotency_key else keys.new_tenant_key()
        insert_key(change, row, NewKey(), api_key)
        return CreatedTenant(**structs.asdict(_tenant_of(row, plan)), api_key=api_key)

    async def get(self, name: str) -> Tenant:
        async with self._log.database.reading() as session:
            row = await names.require(session, TenantRow, name)
            return _tenant_of(row, await _plan_of(session, row))

    async def page(self, query: PageQuery) -> Page[Tenant]:
        rows = (
            select(TenantRow, PlanRow)
            .outerjoin(PlanRow)
            .where(TenantRow.name > query.after())
            .order_by(TenantRow.name)
            .limit(query.limit + 1)
        )
        async with self._log.database.reading() as session:
            tenants = [_tenant_of(row, plan) for row, plan in await session.execute(rows)]
        return page_of(tenants, query, lambda tenant: tenant.name)

    async def update(self, admin: Admin, name: str, changes: Mapping[str, object]) -> Tenant:
        async with self._log.change(admin) as change:
            row = await names.require(change.session, TenantRow, name)
            old_plan = plan = await _plan_of(change.session, row)
            if "plan" in changes:
                plan = await _plan_named(change.session, changes["plan"])
            async with self._reserves.guarding(change.session, TenantRow.id == row.id, changes):
                row.plan_id = plan.id if plan else None
                values = _without_plan(changes)
                edited = edit_tenant(change, row, values, _name_of(old_plan), _name_of(plan))
            await add_version(change, [edited])
            return _tenant_of(row, plan)

    async def delete(self, admin: Admin, name: str) -> None:
        """Delete a tenant with its keys, data key, responses and warmups, and erase its name."""
        database = self._log.database
        async with database.reading() as session:
            tenant_id = (await names.require(session, TenantRow, name)).id
        # In batches: all at once could hold up other writers, and need more log than a disk has.
        await ResponseStore(database).remove_all_of(tenant_id)
        await DiskSpace(database).freeing(lambda: self._delete_row(admin, name))
        self.deleted.set()

    async def _delete_row(self, admin: Admin, name: str) -> None:
        async with self._log.change(admin) as change:
            row = await names.require(change.session, TenantRow, name)
            await begin_erasure(change.session, row)
            await change.session.delete(row)
            change.note("tenant.delete", row.id, {}, row.id)


def edit_tenant(
    change: AuditedChange, row: TenantRow, values: Values, old_plan: str | None, plan: str | None
) -> CacheDifference:
    """Change a tenant's row.

    The plans' names are for the log. The caller guards the reserves, and adds the version.
    """
    before, before_json = _state(row, old_plan), row.own_json
    row.own_json = changed(before_json, values)
    change.record("tenant.update", row.name, row.id, before, _state(row, plan))
    return difference("tenant", row.id, row.name, before_json, row.own_json)


async def suspend_tenant(change: AuditedChange, row: TenantRow) -> None:
    plan = _name_of(await _plan_of(change.session, row))
    edit_tenant(change, row, {"suspended": True}, plan, plan)


async def _repeated(session: AsyncSession, row: TenantRow, api_key: str) -> CreatedTenant:
    if not await session.scalar(select(TenantKeyRow.id).filter_by(digest=keys.digest(api_key))):
        raise Conflict(
            f"This request has already created the tenant {row.name!r}, whose first key has "
            "since been rotated or revoked. Add a key to the tenant instead."
        )
    tenant = _tenant_of(row, await _plan_of(session, row))
    return CreatedTenant(**structs.asdict(tenant), api_key=api_key)


async def _plan_of(session: AsyncSession, row: TenantRow) -> PlanRow | None:
    return await session.get(PlanRow, row.plan_id) if row.plan_id else None


async def _plan_named(session: AsyncSession, name: object) -> PlanRow | None:
    if name is None:
        return None
    plan = await names.find(session, PlanRow, str(name))
    if plan is None:
        raise InvalidField("plan", f"must name a plan, and there is none named {name!r:.140}")
    return plan


def _without_plan(values: Mapping[str, object]) -> Values:
    return {field: value for field, value in values.items() if field != "plan"}


def _name_of(plan: PlanRow | None) -> str | None:
    return plan.name if plan else None


def _state(row: TenantRow, plan_name: str | None) -> Values:
    return {"id": row.id, "plan": plan_name, **loaded(row.own_json)}


def _tenant_of(row: TenantRow, plan: PlanRow | None) -> Tenant:
    return Tenant(
        id=row.id,
        name=row.name,
        created_at=row.created_at,
        plan=_name_of(plan),
        own=loaded(row.own_json),
        **structs.asdict(config_of(plan.own_json if plan else "{}", row.own_json)),
    )
