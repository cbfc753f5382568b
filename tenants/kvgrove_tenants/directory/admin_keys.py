"""Named admin keys and their scopes."""

import uuid
from collections.abc import Iterable
from typing import Annotated, get_args

import msgspec
from msgspec import Meta, Struct, structs
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.crypto import api_keys as keys
from kvgrove_tenants.db.audit import AuditedChange, AuditLog
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import AdminKeyRow
from kvgrove_tenants.directory import names
from kvgrove_tenants.directory.callers import Admin, AdminScope
from kvgrove_tenants.directory.own_values import dumped
from kvgrove_tenants.errors import Conflict, NameTaken, ScopeLacking

SCOPES: tuple[AdminScope, ...] = get_args(AdminScope)
# Actors in the audit log that are not stored keys.
SUPPLIED_ADMIN = Admin("KVGROVE_ADMIN_KEY", frozenset(SCOPES))
FIRST_START = Admin("first start", frozenset(SCOPES))
DB_COMMAND = Admin("kvgrove db", frozenset())
THE_TENANT = Admin("the tenant", frozenset())  # of a purge that a tenant makes itself


class NewAdminKey(Struct, forbid_unknown_fields=True):
    name: str
    scopes: Annotated[list[AdminScope], Meta(min_length=1)]


class AdminKey(Struct):
    name: str
    scopes: list[AdminScope]
    hint: str
    created_at: int


class CreatedAdminKey(AdminKey):
    api_key: str


class AdminKeys:
    def __init__(self, log: AuditLog) -> None:
        self._log = log

    async def create(self, admin: Admin, new: NewAdminKey) -> CreatedAdminKey:
        check_within(admin, new.scopes, "create")
        if new.name in (SUPPLIED_ADMIN.name, FIRST_START.name, DB_COMMAND.name, THE_TENANT.name):
            raise NameTaken(f"The name {new.name!r} is reserved for the audit log.")
        async with self._log.change(admin) as change:
            return await insert_admin_key(change, new)

    async def page(self, query: PageQuery) -> Page[AdminKey]:
        rows = select(AdminKeyRow).where(AdminKeyRow.name > query.after())
        rows = rows.order_by(AdminKeyRow.name).limit(query.limit + 1)
        async with self._log.database.reading() as session:
            found = [_key_of(row) for row in await session.scalars(rows)]
        return page_of(found, query, lambda key: key.name)

    async def revoke(self, admin: Admin, name: str, *, even_last: bool = False) -> None:
        async with self._log.change(admin) as change:
            row = await names.require(change.session, AdminKeyRow, name)
            check_within(admin, scopes_of(row.scopes_json), "revoke")
            if not even_last and await all_scope_names(change.session) == [name]:
                raise last_key_conflict(name)
            await delete_admin_key(change, row)


def last_key_conflict(name: str) -> Conflict:
    return Conflict(
        f"{name!r} is the last admin key with every scope, and no other key could "
        "create one. Create another first, or repeat this with `force=true`."
    )


async def delete_admin_key(change: AuditedChange, row: AdminKeyRow) -> None:
    await change.session.delete(row)
    change.record("admin_key.revoke", row.name, row.id, _key_of(row), None)


async def insert_admin_key(change: AuditedChange, new: NewAdminKey) -> CreatedAdminKey:
    await names.check_free(change.session, AdminKeyRow, new.name)
    api_key = keys.new_admin_key()
    row = AdminKeyRow(
        id=uuid.uuid4().hex,
        created_at=change.now,
        name=new.name,
        digest=keys.digest(api_key),
        hint=keys.hint(api_key),
        scopes_json=dumped(sorted({"read", *new.scopes})),
    )
    change.session.add(row)
    change.record("admin_key.create", row.name, row.id, None, _key_of(row))
    return CreatedAdminKey(**structs.asdict(_key_of(row)), api_key=api_key)


async def all_scope_names(session: AsyncSession) -> list[str]:
    rows = await session.scalars(select(AdminKeyRow))
    return [row.name for row in rows if len(scopes_of(row.scopes_json)) == len(SCOPES)]


def scopes_of(scopes_json: str) -> list[AdminScope]:
    stored = msgspec.json.decode(scopes_json)
    return [scope for scope in SCOPES if scope in stored]


def check_within(admin: Admin, scopes: Iterable[AdminScope], verb: str) -> None:
    if lacking := sorted(set(scopes) - admin.scopes):
        raise ScopeLacking(
            f"The admin key {admin.name!r} cannot {verb} a key with a scope that it lacks: "
            f"{', '.join(lacking)}."
        )


def _key_of(row: AdminKeyRow) -> AdminKey:
    return AdminKey(row.name, scopes_of(row.scopes_json), row.hint, row.created_at)
