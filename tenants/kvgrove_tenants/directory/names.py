"""The names of tenants, plans and keys, and finding a row by one."""

from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.db.tables import MAX_NAME_CHARS, AdminKeyRow, PlanRow, TenantRow
from kvgrove_tenants.errors import InvalidName, NameTaken, NotFound

Named = TypeVar("Named", TenantRow, PlanRow, AdminKeyRow)
_NOUNS = {TenantRow: "tenant", PlanRow: "plan", AdminKeyRow: "admin key"}


def is_name(text: str) -> bool:
    """Whether the text is valid as one segment of a URL path and as one line of a log."""
    return (
        1 <= len(text) <= MAX_NAME_CHARS
        and text.isprintable()
        and "/" not in text
        and text == text.strip()
        and text not in (".", "..")
    )


def check_name(name: str) -> None:
    if not is_name(name):
        raise InvalidName(
            f"{name!r:.140} cannot be a `name`. A name has 1 to {MAX_NAME_CHARS} characters, no "
            "slashes, no control characters and no spaces at either end, and is not '.' or '..'."
        )


async def find(session: AsyncSession, table: type[Named], name: str) -> Named | None:
    # What is not a name is not sent: PostgreSQL would fail on a NUL.
    return await session.scalar(select(table).where(table.name == name)) if is_name(name) else None


async def require(session: AsyncSession, table: type[Named], name: str) -> Named:
    row = await find(session, table, name)
    if row is None:
        raise NotFound(f"There is no {_NOUNS[table]} named {name!r:.140}.")
    return row


async def check_free(session: AsyncSession, table: type[Named], name: str) -> None:
    check_name(name)
    if await find(session, table, name):
        raise NameTaken(f"The {_NOUNS[table]} {name!r} already exists.")
