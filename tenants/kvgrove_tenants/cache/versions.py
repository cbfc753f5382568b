"""The history of the cache's values. Each version says what it changed, so it can be undone."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct
from sqlalchemy import BigInteger, String, Text, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.cache.values import CACHE_FIELDS, SETTINGS
from kvgrove_tenants.db.audit import AuditedChange
from kvgrove_tenants.db.tables import MAX_NAME_CHARS, Row
from kvgrove_tenants.directory.own_values import Values, dumped, loaded

Kind = Literal["settings", "tenant", "plan"]


class CacheVersionRow(Row):
    __tablename__ = "cache_versions"

    version: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    created_at: Mapped[int] = mapped_column(BigInteger)
    actor: Mapped[str] = mapped_column(String(MAX_NAME_CHARS))
    reverts_to: Mapped[int | None] = mapped_column(BigInteger)
    settings_json: Mapped[str] = mapped_column(Text)  # all that is set over REST from now on
    changes_json: Mapped[str] = mapped_column(Text)


class CacheDifference(Struct, frozen=True):
    """The values that changed. Null is one that was not set."""

    kind: Kind
    id: str
    name: str
    before: Values
    after: Values


class CacheVersion(Struct, frozen=True):
    version: int
    created_at: int
    actor: str
    reverts_to: int | None
    changes: list[CacheDifference]


def difference(
    kind: Kind, subject_id: str, name: str, before_json: str, after_json: str
) -> CacheDifference:
    before, after = loaded(before_json), loaded(after_json)
    fields = SETTINGS if kind == "settings" else CACHE_FIELDS
    changed = [field for field in fields if before.get(field) != after.get(field)]
    return CacheDifference(
        kind, subject_id, name, *({f: each.get(f) for f in changed} for each in (before, after))
    )


async def last_version(session: AsyncSession) -> tuple[int, str]:
    """The newest version's number, and its settings as JSON. Version 0 precedes any change."""
    row = CacheVersionRow
    query = select(row.version, row.settings_json).order_by(row.version.desc()).limit(1)
    last = (await session.execute(query)).first()
    return (last.version, last.settings_json) if last else (0, "{}")


async def add_version(
    change: AuditedChange,
    differences: Iterable[CacheDifference],
    settings_json: str | None = None,
    reverts_to: int | None = None,
) -> CacheVersion | None:
    """Add a version to the history, unless no cache value has changed."""
    if not (changes := [each for each in differences if each.after]):
        return None
    version, last_json = await last_version(change.session)
    row = CacheVersionRow(
        version=version + 1,
        created_at=change.now,
        actor=change.admin.name,
        reverts_to=reverts_to,
        settings_json=settings_json or last_json,
        changes_json=dumped(changes),
    )
    change.session.add(row)
    return version_of(row)


def version_of(row: CacheVersionRow) -> CacheVersion:
    changes = msgspec.json.decode(row.changes_json, type=list[CacheDifference])
    return CacheVersion(row.version, row.created_at, row.actor, row.reverts_to, changes)
