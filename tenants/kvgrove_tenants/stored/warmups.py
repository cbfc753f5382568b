"""Stored warmup scripts. Each tenant's part of one is a sealed row, which goes with the tenant."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from sqlalchemy import ForeignKey, LargeBinary, String, delete, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.crypto.master_key import recorded_fingerprint
from kvgrove_tenants.crypto.sealing import seal, unseal
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.audit import AuditLog
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.db.tables import MAX_NAME_CHARS, Identified, PlanRow, Row, TenantRow
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.names import is_name
from kvgrove_tenants.errors import Conflict, NotFound
from kvgrove_tenants.peers.changes import publish

MAX_OPERATOR_SCRIPTS = 256
MAX_TENANT_SCRIPTS = 16

# Gateways follow this topic and not the audit log, which a tenant must not be able to fill.
WARMUPS = "warmups"


class WarmupRow(Identified, Row):
    __tablename__ = "warmups"

    owner_id: Mapped[str] = mapped_column(String(32), index=True)
    name: Mapped[str] = mapped_column(String(MAX_NAME_CHARS))
    version: Mapped[str] = mapped_column(String(32))  # the same in all of a script's rows
    # Whose cache it warms. Without one, it has the prompts that are published or for plans.
    tenant_id: Mapped[str | None] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), index=True
    )
    sealed: Mapped[bytes] = mapped_column(LargeBinary)


class ScriptKey(NamedTuple):
    owner_id: str  # a tenant's id, or empty for the operator
    name: str


class StoredScript(NamedTuple):
    version: str
    created_at: int
    parts: dict[str, bytes | None]  # by tenant id, empty for all; None is a damaged one


class WarmupStore:
    """The stored warmup scripts. A change by an `admin` is audited."""

    def __init__(self, log: AuditLog, vault: Vault) -> None:
        self._vault = vault
        self._log = log
        self._database = log.database

    async def versions(self) -> dict[ScriptKey, str]:
        """The stored scripts' versions.

        Scripts that publish come first, since others may continue their prefixes.
        """
        query = select(WarmupRow.owner_id, WarmupRow.name, WarmupRow.version).order_by(
            WarmupRow.tenant_id.is_not(None), WarmupRow.created_at
        )
        async with self._database.reading() as session:
            rows = await session.execute(query)
            return {ScriptKey(owner_id, name): version for owner_id, name, version in rows}

    async def get(self, key: ScriptKey) -> StoredScript | None:
        query = select(WarmupRow.__table__).filter_by(**key._asdict())
        async with self._database.reading() as session:
            rows = (await session.execute(query)).all()
            if not rows:
                return None
            storage_key = await self._storage_key(session, key.owner_id)
        sealed = {row.tenant_id or "": row.sealed for row in rows}
        parts = await asyncio.to_thread(
            lambda: {to: unseal(storage_key, _place(key, to), data) for to, data in sealed.items()}
        )
        return StoredScript(rows[0].version, rows[0].created_at, parts)

    async def plan_names(self) -> set[str]:
        """The plans that a script can name."""
        async with self._database.reading() as session:
            return set(await session.scalars(select(PlanRow.name)))

    async def check_room(self, key: ScriptKey) -> None:
        async with self._database.reading() as session:
            await _check_room(session, key)

    async def put(self, key: ScriptKey, parts: Mapping[str, bytes], admin: Admin | None) -> str:
        """Store it in place of the script with this key, and return its version."""
        size_bytes = sum(map(len, parts.values()))
        if key.owner_id and not DiskSpace(self._database).has_room(size_bytes):
            raise Conflict("The server's disk is too full to store a script. Tell its operator.")
        version = uuid.uuid4().hex
        async with self._changing(key, admin, "warmup.store") as session:
            await _check_room(session, key)
            # Inside the transaction, so that no rotation comes between the sealing and the storing.
            storage_key = await self._storage_key(session, key.owner_id)
            sealed = await asyncio.to_thread(
                lambda: {to: seal(storage_key, _place(key, to), data) for to, data in parts.items()}
            )
            living = await session.scalars(select(TenantRow.id).where(TenantRow.id.in_(parts)))
            session.add_all(
                WarmupRow(**key._asdict(), version=version, tenant_id=to or None, sealed=sealed[to])
                for to in sealed.keys() & {"", *living}
            )
        return version

    async def delete(self, key: ScriptKey, admin: Admin | None) -> bool:
        """Delete a script. Returns False if there is none."""
        # What is not a name is not sent: PostgreSQL would fail on a NUL.
        if not is_name(key.name):
            return False
        async with self._database.reading() as session:
            if not await session.scalar(select(WarmupRow.id).filter_by(**key._asdict()).limit(1)):
                return False

        async def remove() -> bool:
            async with self._changing(key, admin, "warmup.delete"):
                return True

        return await DiskSpace(self._database).freeing(remove)

    async def _storage_key(self, session: AsyncSession, owner_id: str) -> bytes:
        if not owner_id:
            return self._vault.scripts_key(await recorded_fingerprint(session))
        if (tenant := await session.get(TenantRow, owner_id)) is None:
            raise NotFound("The tenant was deleted.")
        return self._vault.derive(owner_id, tenant.wrapped_data_key, "storage")

    @asynccontextmanager
    async def _changing(
        self, key: ScriptKey, admin: Admin | None, action: str
    ) -> AsyncIterator[AsyncSession]:
        """A transaction in which the script's rows are gone."""
        async with self._log.change(admin or Admin("", frozenset())) as change:
            await change.session.execute(delete(WarmupRow).filter_by(**key._asdict()))
            await publish(change.session, WARMUPS)
            yield change.session
            if admin is not None:
                change.note(action, key.name, {"owner_id": key.owner_id or None})


async def reseal_operator_scripts(session: AsyncSession, old_key: bytes, new_key: bytes) -> None:
    """Encrypt the operator's scripts under a new key. A damaged part stays as it is."""
    for row in await session.scalars(select(WarmupRow).filter_by(owner_id="")):
        place = _place(ScriptKey(row.owner_id, row.name), row.tenant_id or "")
        if (data := unseal(old_key, place, row.sealed)) is not None:
            row.sealed = seal(new_key, place, data)


async def _check_room(session: AsyncSession, key: ScriptKey) -> None:
    query = select(WarmupRow.name).filter_by(owner_id=key.owner_id).distinct()
    others = set(await session.scalars(query)) - {key.name}
    if len(others) >= (limit := MAX_TENANT_SCRIPTS if key.owner_id else MAX_OPERATOR_SCRIPTS):
        raise Conflict(
            f"There are {len(others)} warmup scripts already, and the limit is {limit}. Delete "
            "one, or replace one by giving its name."
        )


def _place(key: ScriptKey, tenant_id: str) -> str:
    return f"warmup/{key.owner_id}/{tenant_id}/{key.name}"
