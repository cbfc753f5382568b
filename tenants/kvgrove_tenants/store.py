"""Tenants and their keys. Any method may raise `StoreError`."""

from dataclasses import dataclass
from typing import Self

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants import keys
from kvgrove_tenants.database import Database
from kvgrove_tenants.errors import InvalidName, NameTaken
from kvgrove_tenants.tables import MAX_NAME_CHARS, AdminKeyRow, TenantKeyRow, TenantRow


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str  # the cache namespace; never reused
    name: str
    created_at: int  # Unix seconds


@dataclass(frozen=True, slots=True)
class Admin:
    """The holder of an admin key."""


@dataclass(frozen=True, slots=True)
class FirstKeys:
    """Secrets that were just made. They cannot be read again."""

    admin_key: str | None = None
    tenant_key: str | None = None


class TenantStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    @classmethod
    async def open(cls, url: str) -> Self:
        """Open the database at `url` and migrate it to this release's schema."""
        return cls(await Database.open(url))

    async def close(self) -> None:
        await self._database.close()

    async def create_tenant(self, name: str) -> tuple[Tenant, str]:
        """Return the new tenant and its first key. Raises `InvalidName` or `NameTaken`."""
        _check_name(name)
        async with self._database.writing() as session:
            return await _insert_tenant(session, name)

    async def add_key(self, tenant: Tenant) -> str:
        async with self._database.writing() as session:
            return _insert_key(session, tenant.id)

    async def ensure_admin_key(self, first_tenant: str) -> FirstKeys:
        """If there is no admin key, make one, and with it `first_tenant` if there is no tenant."""
        async with self._database.writing() as session:
            if await session.scalar(select(AdminKeyRow.id).limit(1)):
                return FirstKeys()
            admin_key = keys.new_admin_key()
            session.add(AdminKeyRow(digest=keys.digest(admin_key)))
            if await session.scalar(select(TenantRow.id).limit(1)):
                return FirstKeys(admin_key)
            _, tenant_key = await _insert_tenant(session, first_tenant)
            return FirstKeys(admin_key, tenant_key)

    async def tenant(self, name: str) -> Tenant | None:
        async with self._database.reading() as session:
            row = await session.scalar(select(TenantRow).where(TenantRow.name == name))
            return None if row is None else _tenant_of(row)

    async def tenants(self) -> list[Tenant]:
        """Every tenant, ordered by name."""
        query = select(TenantRow.id, TenantRow.name, TenantRow.created_at).order_by(TenantRow.name)
        async with self._database.reading() as session:
            return [Tenant(*row) for row in await session.execute(query)]

    async def key_holder(self, key_digest: str) -> Tenant | Admin | None:
        async with self._database.reading() as session:
            row = await session.scalar(
                select(TenantRow).join(TenantKeyRow).where(TenantKeyRow.digest == key_digest)
            )
            if row is not None:
                return _tenant_of(row)
            admin = select(AdminKeyRow.id).where(AdminKeyRow.digest == key_digest)
            return Admin() if await session.scalar(admin) else None


async def _insert_tenant(session: AsyncSession, name: str) -> tuple[Tenant, str]:
    row = TenantRow(name=name)
    session.add(row)
    try:
        await session.flush()
    except IntegrityError as error:
        raise NameTaken(f"A tenant named {name!r} already exists.") from error
    return _tenant_of(row), _insert_key(session, row.id)


def _insert_key(session: AsyncSession, tenant_id: str) -> str:
    key = keys.new_tenant_key()
    session.add(TenantKeyRow(tenant_id=tenant_id, digest=keys.digest(key)))
    return key


def _tenant_of(row: TenantRow) -> Tenant:
    return Tenant(row.id, row.name, row.created_at)


def _check_name(name: str) -> None:
    """A name must survive as one segment of a URL path and as one line of a log."""
    if not 1 <= len(name) <= MAX_NAME_CHARS:
        raise InvalidName(
            f"A tenant's name must have 1 to {MAX_NAME_CHARS} characters; got {len(name):,}."
        )
    if not name.isprintable() or "/" in name or name != name.strip() or name in (".", ".."):
        raise InvalidName(
            f"{name!r} cannot be a tenant's name. A name has no slashes, no control characters "
            "and no spaces at either end, and is not '.' or '..'."
        )
