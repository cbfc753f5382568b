"""Stores, finds and removes responses. Any method may raise `StoreError`."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from sqlalchemy import ColumnElement, and_, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.callers import Caller
from kvgrove_tenants.database import Database
from kvgrove_tenants.responses.parts import PartName, SealedPart
from kvgrove_tenants.responses.tables import ResponseRow, ResponseTotalsRow
from kvgrove_tenants.tables import TenantRow
from kvgrove_tenants.terms import Terms

# Rows that one transaction removes. All other writers wait for it.
BATCH_ROWS = 100
_Footprint = tuple[int, str, int]  # position, tenant id, stored bytes
_FOOTPRINTS = select(ResponseRow.position, ResponseRow.tenant_id, ResponseRow.stored_bytes)


class ResponseStore:
    """It keeps nothing in memory, so every gateway on the database sees the same responses."""

    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._database = database
        self._clock = clock

    async def add(self, caller: Caller, parts: Sequence[SealedPart]) -> bool:
        """Store one response, in place of the tenant's oldest if need be.

        False if it alone passes a cap, or the tenant is gone.
        """
        terms, stored_bytes = caller.terms, sum(len(part.data) for part in parts)
        if not within_caps(1, stored_bytes, terms):
            return False
        row = insert(ResponseRow).values(
            id=parts[0].response_id,
            tenant_id=caller.tenant_id,
            expires_at=math.ceil(self._clock() + terms.response_ttl_seconds),
            stored_bytes=stored_bytes,
            **{f"{part.name}_bytes": part.opened_bytes for part in parts},
            **{f"sealed_{part.name}": part.data for part in parts},
        )
        async with self._database.writing() as session:
            totals = await _add_to_totals(session, caller.tenant_id, 1, stored_bytes)
            if totals is None:
                if await session.get(TenantRow, caller.tenant_id) is None:
                    return False
                totals = (1, stored_bytes)
                session.add(
                    ResponseTotalsRow(
                        tenant_id=caller.tenant_id, responses=1, stored_bytes=stored_bytes
                    )
                )
            await session.execute(row)
            done = await _trim(session, caller.tenant_id, *totals, terms)
        if not done:
            await self.trim(caller.tenant_id, terms)
        return True

    async def find(
        self,
        tenant_id: str,
        name: PartName,
        response_ids: Collection[str],
        make_room: Callable[[int], object] = lambda _: None,
    ) -> dict[str, SealedPart]:
        """One part of each response that the tenant has, by id.

        Before any is read, `make_room` hears their size once opened, and may raise.
        """
        wanted = and_(self._visible_to(tenant_id), ResponseRow.id.in_(response_ids))
        opened_bytes = getattr(ResponseRow, f"{name}_bytes")
        rows = select(ResponseRow.id, opened_bytes, getattr(ResponseRow, f"sealed_{name}"))
        async with self._database.reading() as session:
            make_room(sum(await session.scalars(select(opened_bytes).where(wanted))))
            return {
                response_id: SealedPart(response_id, name, size_bytes, data)
                for response_id, size_bytes, data in await session.execute(rows.where(wanted))
            }

    async def delete(self, tenant_id: str, response_id: str) -> bool:
        """False if the tenant has no such response."""
        wanted = _FOOTPRINTS.where(self._visible_to(tenant_id), ResponseRow.id == response_id)
        async with self._database.writing() as session:
            rows = (await session.execute(wanted)).all()
            await _remove(session, rows)
        return bool(rows)

    async def remove_expired(self) -> None:
        expired = _FOOTPRINTS.where(ResponseRow.expires_at <= int(self._clock())).limit(BATCH_ROWS)
        while True:
            async with self._database.writing() as session:
                rows = (await session.execute(expired)).all()
                await _remove(session, rows)
            if len(rows) < BATCH_ROWS:
                return

    async def totals(self) -> list[tuple[str, int, int]]:
        """Each tenant's id, responses and stored bytes, if it has any."""
        row = ResponseTotalsRow
        rows = select(row.tenant_id, row.responses, row.stored_bytes).where(row.responses > 0)
        async with self._database.reading() as session:
            return list(await session.execute(rows))

    async def trim(self, tenant_id: str, terms: Terms) -> None:
        """Remove the tenant's oldest responses until it is within its caps."""
        done = False
        while not done:
            async with self._database.writing() as session:
                totals = await _add_to_totals(session, tenant_id, 0, 0)
                done = totals is None or await _trim(session, tenant_id, *totals, terms)

    def _visible_to(self, tenant_id: str) -> ColumnElement[bool]:
        return and_(ResponseRow.tenant_id == tenant_id, ResponseRow.expires_at > int(self._clock()))


def within_caps(responses: int, stored_bytes: int, terms: Terms) -> bool:
    return (
        responses <= terms.max_stored_responses and stored_bytes <= terms.max_stored_response_bytes
    )


async def _trim(
    session: AsyncSession, tenant_id: str, responses: int, stored_bytes: int, terms: Terms
) -> bool:
    """One batch. False if another may be needed."""
    if within_caps(responses, stored_bytes, terms):
        return True
    oldest = _FOOTPRINTS.where(ResponseRow.tenant_id == tenant_id).order_by(ResponseRow.position)
    surplus: list[_Footprint] = []
    for row in await session.execute(oldest.limit(BATCH_ROWS)):
        if not within_caps(responses, stored_bytes, terms):
            surplus.append(row)
            responses, stored_bytes = responses - 1, stored_bytes - row[2]
    await _remove(session, surplus)
    return len(surplus) < BATCH_ROWS


async def _remove(session: AsyncSession, rows: Sequence[_Footprint]) -> None:
    if not rows:
        return
    await session.execute(delete(ResponseRow).where(ResponseRow.position.in_([r[0] for r in rows])))
    for tenant_id, count in Counter(owner for _, owner, _ in rows).items():
        freed_bytes = sum(size_bytes for _, owner, size_bytes in rows if owner == tenant_id)
        await _add_to_totals(session, tenant_id, -count, -freed_bytes)


async def _add_to_totals(
    session: AsyncSession, tenant_id: str, responses: int, stored_bytes: int
) -> tuple[int, int] | None:
    """The new totals, or None for a tenant that has never stored a response."""
    row = ResponseTotalsRow
    change = (
        update(row)
        .where(row.tenant_id == tenant_id)
        .values(responses=row.responses + responses, stored_bytes=row.stored_bytes + stored_bytes)
        .returning(row.responses, row.stored_bytes)
    )
    return (await session.execute(change)).one_or_none()
