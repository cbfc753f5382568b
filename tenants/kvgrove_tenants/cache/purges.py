"""Each tenant's purge generation. It reaches the workers and disks that missed a purge."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    ForeignKey,
    LargeBinary,
    String,
    delete,
    insert,
    select,
)
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.audit import EVERYTHING, AuditLog
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.db.tables import AuditRow, InstallationRow, Row, TenantRow
from kvgrove_tenants.directory.admin_keys import THE_TENANT
from kvgrove_tenants.directory.callers import Admin

KEPT_OWN_PURGES = 100  # in the audit log, which a tenant must not be able to fill
REMEMBERED_SESSIONS = 256
_MARK_BYTES = 8
_GENERATION = "cache_generation"  # in `installation`: that of the last purge of all tenants


class CachePurgeRow(Row):
    __tablename__ = "cache_purges"

    tenant_id: Mapped[str] = mapped_column(
        String(32), ForeignKey("tenants.id", ondelete="CASCADE"), primary_key=True
    )
    # Random, not counted: after a restore from backup, a count would come round again.
    generation: Mapped[str] = mapped_column(String(32))
    closes: Mapped[int] = mapped_column(BigInteger)
    closed_sessions: Mapped[bytes] = mapped_column(LargeBinary)  # the latest marks, oldest first


class Purges(NamedTuple):
    """One tenant's purge state, as `COLUMNS` reads it. Each field is None until a purge."""

    generation: str | None
    closes: int | None
    closed_sessions: bytes | None

    @property
    def marks(self) -> tuple[bytes, ...]:
        marks = self.closed_sessions or b""
        return tuple(marks[at : at + _MARK_BYTES] for at in range(0, len(marks), _MARK_BYTES))


COLUMNS = (CachePurgeRow.generation, CachePurgeRow.closes, CachePurgeRow.closed_sessions)


async def generation_of_all(session: AsyncSession) -> str:
    """The generation of the last purge of all tenants. It is empty before the first."""
    row = await session.get(InstallationRow, _GENERATION)
    return row.value if row else ""


def replace_generation_of_all(connection: Connection) -> None:
    """Purge all tenants, with no audit entry. Works at any revision."""
    connection.execute(delete(InstallationRow).filter_by(name=_GENERATION))
    connection.execute(insert(InstallationRow).values(name=_GENERATION, value=uuid.uuid4().hex))


async def record_purge(
    log: AuditLog,
    admin: Admin,
    tenant_id: str | None,
    details: Mapping[str, str | None],
    session_mark: bytes = b"",
) -> None:
    """Record a purge of all tenants, of one, or of one session. `details` go to the audit log."""
    record = partial(_record_purge, log, admin, tenant_id, details, session_mark)
    await DiskSpace(log.database).freeing(record)


async def _record_purge(
    log: AuditLog,
    admin: Admin,
    tenant_id: str | None,
    details: Mapping[str, str | None],
    session_mark: bytes,
) -> None:
    async with log.change(admin) as change:
        session = change.session
        if tenant_id is None:
            await (await session.connection()).run_sync(replace_generation_of_all)
        elif await session.get(TenantRow, tenant_id) is None:
            return
        else:
            row = await session.get(CachePurgeRow, tenant_id) or CachePurgeRow(
                tenant_id=tenant_id, generation="", closes=0, closed_sessions=b""
            )
            if session_mark:
                marks = row.closed_sessions + session_mark
                row.closed_sessions = marks[-REMEMBERED_SESSIONS * _MARK_BYTES :]
                row.closes += 1
            else:
                row.generation = uuid.uuid4().hex
                row.closed_sessions = b""
            session.add(row)
        target = details["tenant"] or "cache"
        change.note("cache.purge", target, details, tenant_id or EVERYTHING)
        if admin is THE_TENANT:
            own = select(AuditRow.id).filter_by(target=target, actor=admin.name)
            old = own.order_by(AuditRow.id.desc()).offset(KEPT_OWN_PURGES).correlate(None)
            await session.flush()
            await (await session.connection()).execute(delete(AuditRow).where(AuditRow.id.in_(old)))
