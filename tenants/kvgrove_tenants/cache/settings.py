"""Changes the pool's settings and tenants' cache values together, and takes changes back."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

from sqlalchemy import select, true
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.cache.reserves import Reserves
from kvgrove_tenants.cache.values import SETTINGS
from kvgrove_tenants.cache.versions import (
    CacheVersion,
    CacheVersionRow,
    Kind,
    add_version,
    difference,
    last_version,
    version_of,
)
from kvgrove_tenants.db.audit import AuditedChange, AuditLog
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import PlanRow, TenantRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.own_values import Values, changed
from kvgrove_tenants.directory.plans import edit_plan
from kvgrove_tenants.directory.tenants import edit_tenant
from kvgrove_tenants.errors import Conflict, InvalidField

# The target and the subject of audit entries. It is no row's id.
_SUBJECT = "cache"
_ROWS_A_QUERY = 1000


class CacheSettings:
    """The stored cache settings of the pool and of each tenant, with their versions."""

    def __init__(self, log: AuditLog, reserves: Reserves) -> None:
        self._log = log
        self._reserves = reserves

    async def update(self, admin: Admin, changes: Mapping[str, Any]) -> None:
        """Store the changes as a new version.

        `changes` have been checked against `CacheChanges`.
        """
        settings = {name: changes[name] for name in SETTINGS if name in changes}
        tenants = changes.get("tenants", {})
        async with self._log.change(admin) as change:
            await _check_version(change.session, changes.get("if_version"))
            rows = await _tenants(change.session, TenantRow.name, [*filter(names.is_name, tenants)])
            if unknown := tenants.keys() - {row.name for row in rows}:
                raise InvalidField("tenants", f"names {min(unknown)!r:.140}, which is no tenant")
            await self._apply(change, settings, {row: tenants[row.name] for row in rows}, {})

    async def revert(self, admin: Admin, version: int, if_version: int | None = None) -> None:
        """Undo every later version, as a new one. What has been deleted since stays deleted."""
        async with self._log.change(admin) as change:
            session = change.session
            if version > (last := await _check_version(session, if_version)):
                raise InvalidField("version", f"is {version}, but the last version is {last}")
            wanted: dict[Kind, dict[str, Values]] = defaultdict(lambda: defaultdict(dict))
            later = select(CacheVersionRow).where(CacheVersionRow.version > version)
            for row in await session.scalars(later.order_by(CacheVersionRow.version.desc())):
                for each in version_of(row).changes:
                    wanted[each.kind][each.id].update(each.before)
            tenants = await _tenants(session, TenantRow.id, list(wanted["tenant"]))
            plans = [await session.get(PlanRow, plan_id) for plan_id in wanted["plan"]]
            await self._apply(
                change,
                wanted["settings"][""],
                {tenant: wanted["tenant"][tenant.id] for tenant in tenants},
                {plan: wanted["plan"][plan.id] for plan in plans if plan is not None},
                version,
            )

    async def page(self, query: PageQuery) -> Page[CacheVersion]:
        """One page of versions, newest first."""
        rows = select(CacheVersionRow).order_by(CacheVersionRow.version.desc())
        if (after := query.after_number()) is not None:
            rows = rows.where(CacheVersionRow.version < after)
        async with self._log.database.reading() as session:
            found = [version_of(row) for row in await session.scalars(rows.limit(query.limit + 1))]
        return page_of(found, query, lambda each: str(each.version))

    async def _apply(
        self,
        change: AuditedChange,
        settings: Values,
        tenants: Mapping[TenantRow, Values],
        plans: Mapping[PlanRow, Values],
        reverts_to: int | None = None,
    ) -> None:
        session = change.session
        _, before_json = await last_version(session)
        after_json = changed(before_json, settings)
        differences = [difference("settings", "", "", before_json, after_json)]
        plan_names = {row.id: row.name for row in await session.scalars(select(PlanRow))}
        fields = chain(*tenants.values(), *plans.values())
        async with self._reserves.guarding(session, true(), fields):
            differences += [edit_plan(change, row, values) for row, values in plans.items()]
            for row, values in tenants.items():
                plan = plan_names.get(row.plan_id or "")
                differences.append(edit_tenant(change, row, values, plan, plan))
        if made := await add_version(change, differences, after_json, reverts_to):
            details = {"before": differences[0].before, "after": differences[0].after}
            numbers = {"version": made.version, "reverts_to": reverts_to}
            action = "cache.update" if reverts_to is None else "cache.revert"
            change.note(action, _SUBJECT, {**details, **numbers}, _SUBJECT)


async def _check_version(session: AsyncSession, expected: int | None) -> int:
    version, _ = await last_version(session)
    if expected is not None and expected != version:
        raise Conflict(
            f"The cache's values are at version {version}, and `if_version` is {expected}. "
            "Nothing was changed. GET /admin/cache/versions shows what has happened since."
        )
    return version


async def _tenants(session: AsyncSession, column: Any, keys: list[str]) -> list[TenantRow]:
    rows: list[TenantRow] = []
    for start in range(0, len(keys), _ROWS_A_QUERY):
        query = select(TenantRow).where(column.in_(keys[start : start + _ROWS_A_QUERY]))
        rows += await session.scalars(query.order_by(TenantRow.name))
    return rows
