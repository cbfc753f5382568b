"""Named defaults for tenants."""

import uuid
from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import func, select

from kvgrove_tenants.cache.reserves import Reserves, check_plan
from kvgrove_tenants.cache.versions import CacheDifference, add_version, difference
from kvgrove_tenants.db.audit import AuditedChange, AuditLog
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import PlanRow, TenantRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.directory.own_values import Values, changed, config_of, loaded
from kvgrove_tenants.errors import Conflict


class Plan(TenantConfig, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """A plan's values in effect. `own` holds those that it sets itself."""

    name: str
    created_at: int
    own: Values


class Plans:
    def __init__(self, log: AuditLog, reserves: Reserves) -> None:
        self._log = log
        self._reserves = reserves

    async def create(self, admin: Admin, name: str, values: Mapping[str, object]) -> Plan:
        own_json = changed("{}", values)
        check_plan(name, "{}", own_json)
        self._reserves.check_plan_blending("{}", own_json)
        async with self._log.change(admin) as change:
            await names.check_free(change.session, PlanRow, name)
            row = PlanRow(id=uuid.uuid4().hex, name=name, own_json=own_json, created_at=change.now)
            change.session.add(row)
            change.record("plan.create", name, row.id, None, loaded(own_json))
            return _plan_of(row)

    async def get(self, name: str) -> Plan:
        async with self._log.database.reading() as session:
            return _plan_of(await names.require(session, PlanRow, name))

    async def page(self, query: PageQuery) -> Page[Plan]:
        rows = select(PlanRow).where(PlanRow.name > query.after()).order_by(PlanRow.name)
        async with self._log.database.reading() as session:
            plans = [_plan_of(row) for row in await session.scalars(rows.limit(query.limit + 1))]
        return page_of(plans, query, lambda plan: plan.name)

    async def update(self, admin: Admin, name: str, changes: Mapping[str, object]) -> Plan:
        async with self._log.change(admin) as change:
            row = await names.require(change.session, PlanRow, name)
            async with self._reserves.guarding(
                change.session, TenantRow.plan_id == row.id, changes
            ):
                before_json = row.own_json
                edited = edit_plan(change, row, changes)
                self._reserves.check_plan_blending(before_json, row.own_json)
            await add_version(change, [edited])
            return _plan_of(row)

    async def delete(self, admin: Admin, name: str) -> None:
        async with self._log.change(admin) as change:
            row = await names.require(change.session, PlanRow, name)
            users = select(func.count(), func.min(TenantRow.name)).where(
                TenantRow.plan_id == row.id
            )
            count, example = (await change.session.execute(users)).one()
            if count:
                raise Conflict(
                    f"The plan {name!r} is in use by {count:,} tenant{'s' if count > 1 else ''}, "
                    f"such as {example!r}. Move them to another plan first."
                )
            await change.session.delete(row)
            change.record("plan.delete", name, row.id, loaded(row.own_json), None)


def edit_plan(
    change: AuditedChange, row: PlanRow, changes: Mapping[str, object]
) -> CacheDifference:
    """Change a plan's row. The caller guards the reserves, and adds the version."""
    before_json, row.own_json = row.own_json, changed(row.own_json, changes)
    check_plan(row.name, before_json, row.own_json)
    change.record("plan.update", row.name, row.id, loaded(before_json), loaded(row.own_json))
    return difference("plan", row.id, row.name, before_json, row.own_json)


def _plan_of(row: PlanRow) -> Plan:
    config = structs.asdict(config_of(row.own_json))
    return Plan(name=row.name, created_at=row.created_at, own=loaded(row.own_json), **config)
