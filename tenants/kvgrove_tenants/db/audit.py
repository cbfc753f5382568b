"""The one way to change the store: a transaction that holds the change and its audit entry."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.db.tables import MAX_NAME_CHARS, AuditRow
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.own_values import dumped, loaded
from kvgrove_tenants.peers.changes import AUDIT, publish

# As an entry's subject, it has gateways read all rows again. It is no row's id.
EVERYTHING = "everything"


class AuditEntry(Struct):
    id: int
    created_at: int
    actor: str
    action: str
    target: str
    details: dict[str, Any]


class AuditQuery(PageQuery, frozen=True, kw_only=True, forbid_unknown_fields=True):
    target: Annotated[str, Meta(description="Only entries with this target.")] = ""


@dataclass(frozen=True, slots=True)
class AuditedChange:
    """A write transaction, with the audit entries that it adds."""

    session: AsyncSession
    admin: Admin
    now: int

    def record(
        self, action: str, target: str, subject_id: str, before: object, after: object
    ) -> None:
        """Add an audit entry, unless nothing has changed. The states must hold no secret."""
        if dumped(before) != dumped(after):
            self.note(action, target, {"before": before, "after": after}, subject_id)

    def note(
        self, action: str, target: str, details: Mapping[str, object], subject_id: str | None = None
    ) -> None:
        row = AuditRow(
            created_at=self.now,
            actor=self.admin.name,
            action=action,
            target=_storable(target),
            details_json=dumped(details),
            subject_id=subject_id,
        )
        self.session.add(row)


class AuditLog:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self.database = database
        self.clock = clock
        # Awaited after each commit, before the change is acknowledged. They must not raise.
        self.followers: list[Callable[[], Awaitable[None]]] = []

    @asynccontextmanager
    async def change(self, admin: Admin) -> AsyncIterator[AuditedChange]:
        async with self.database.writing() as session:
            yield AuditedChange(session, admin, int(self.clock()))
            await publish(session, AUDIT)
        for follow in self.followers:
            await follow()

    async def page(self, query: AuditQuery) -> Page[AuditEntry]:
        """One page of audit entries, newest first."""
        rows = select(AuditRow).order_by(AuditRow.id.desc()).limit(query.limit + 1)
        if (after := query.after_number()) is not None:
            rows = rows.where(AuditRow.id < after)
        if query.target:
            rows = rows.where(AuditRow.target == _storable(query.target))
        async with self.database.reading() as session:
            entries = [_entry_of(row) for row in await session.scalars(rows)]
        return page_of(entries, query, lambda entry: str(entry.id))


def _entry_of(row: AuditRow) -> AuditEntry:
    details = loaded(row.details_json)
    return AuditEntry(row.id, row.created_at, row.actor, row.action, row.target, details)


def _storable(target: str) -> str:
    return (target if target.isprintable() else ascii(target))[:MAX_NAME_CHARS]
