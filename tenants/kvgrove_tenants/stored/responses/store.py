"""Stores, finds and removes responses. Any method may raise `StoreError`."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace
from sqlalchemy import ColumnElement, and_, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncSession

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.db.tables import TenantRow
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.stored.responses.parts import PartName, SealedPart
from kvgrove_tenants.stored.responses.tables import ResponseRow, ResponseTotalsRow

# Rows that one transaction removes. All other writers wait for it.
BATCH_ROWS = 100
# A tenant may hold this share of its own responses' space and the free space together, so that it
# always leaves some for the others.
_TENANT_SHARE = 3 / 4
_Footprint = tuple[int, str, int]  # position, tenant id, stored bytes
_FOOTPRINTS = select(ResponseRow.position, ResponseRow.tenant_id, ResponseRow.stored_bytes)


class ResponseStore:
    """The stored responses. It caches nothing, so all gateways on the database see the same."""

    def __init__(
        self,
        database: Database,
        clock: Callable[[], float] = time.time,
        *,
        total_bytes: float = math.inf,
    ) -> None:
        """`total_bytes` bounds all tenants' responses together."""
        self._database = database
        self._disk = DiskSpace(database)
        self._clock = clock
        self._total_bytes = total_bytes

    async def add(self, caller: Caller, parts: Sequence[SealedPart]) -> bool:
        """Store one response, in place of the tenant's oldest if need be.

        False if it alone passes the tenant's caps or its share of the space, or the tenant is gone.
        """
        tenant_id, config = caller.tenant_id, caller.config
        stored_bytes = sum(len(part.data) for part in parts)
        if not within_caps(1, stored_bytes, config) or not self._disk.has_room(stored_bytes):
            return False
        row = insert(ResponseRow).values(
            id=parts[0].response_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            expires_at=math.ceil(self._clock() + config.response_ttl_seconds),
            stored_bytes=stored_bytes,
            **{f"{part.name}_bytes": part.opened_bytes for part in parts},
            **{f"sealed_{part.name}": part.data for part in parts},
        )
        async with self._database.writing() as session:
            most_bytes = await self._share_bytes(session, tenant_id, stored_bytes)
            if stored_bytes > most_bytes:
                return False
            config = replace(
                config, max_stored_response_bytes=min(config.max_stored_response_bytes, most_bytes)
            )
            totals = await _add_to_totals(session, tenant_id, 1, stored_bytes)
            if totals is None:
                if await session.get(TenantRow, tenant_id) is None:
                    return False
                totals = (1, stored_bytes)
                session.add(
                    ResponseTotalsRow(tenant_id=tenant_id, responses=1, stored_bytes=stored_bytes)
                )
            # The old ones go first, so that the new one can take their pages.
            done = await self._trim_batch(session, tenant_id, *totals, config)
            await session.execute(row)
        if not done:
            await self.trim(tenant_id, config)
        return True

    async def find(
        self,
        tenant_id: str,
        name: PartName,
        response_ids: Collection[str],
        make_room: Callable[[int], object] = lambda _: None,
        *,
        made_by: str | None = None,
    ) -> dict[str, SealedPart]:
        """One part of each response that the tenant has, or that the key `made_by` made, by id.

        Before any is read, `make_room` hears their size once opened, and may raise.
        """
        wanted = and_(self._visible_to(tenant_id, made_by), ResponseRow.id.in_(response_ids))
        opened_bytes = getattr(ResponseRow, f"{name}_bytes")
        rows = select(ResponseRow.id, opened_bytes, getattr(ResponseRow, f"sealed_{name}"))
        async with self._database.reading() as session:
            make_room(sum(await session.scalars(select(opened_bytes).where(wanted))))
            return {
                response_id: SealedPart(response_id, name, size_bytes, data)
                for response_id, size_bytes, data in await session.execute(rows.where(wanted))
            }

    async def delete(self, tenant_id: str, response_id: str, *, made_by: str | None = None) -> bool:
        """Delete a response. Returns False if `find` would not find it."""
        wanted = and_(self._visible_to(tenant_id, made_by), ResponseRow.id == response_id)
        return bool(await self._remove_where(wanted))

    async def remove_expired(self) -> None:
        await self._remove_where(ResponseRow.expires_at <= int(self._clock()))

    async def remove_all_of(self, tenant_id: str) -> None:
        await self._remove_where(ResponseRow.tenant_id == tenant_id)

    async def totals(self) -> list[tuple[str, int, int]]:
        """Each tenant's id, responses and stored bytes, if it has any."""
        row = ResponseTotalsRow
        rows = select(row.tenant_id, row.responses, row.stored_bytes).where(row.responses > 0)
        async with self._database.reading() as session:
            return list(await session.execute(rows))

    async def has_room(self, size_bytes: int) -> bool:
        """Whether the total bound and the disk allow this much more."""
        async with self._database.reading() as session:
            return self._disk.has_room(size_bytes) and size_bytes <= await self._free_bytes(session)

    async def trim(self, tenant_id: str, config: TenantConfig) -> None:
        """Remove the tenant's oldest responses until it is within its caps."""

        async def trim_batch() -> bool:
            async with self._database.writing() as session:
                totals = await _add_to_totals(session, tenant_id, 0, 0)
                return totals is None or await self._trim_batch(session, tenant_id, *totals, config)

        while not await self._disk.freeing(trim_batch):
            pass

    def _visible_to(self, tenant_id: str, made_by: str | None) -> ColumnElement[bool]:
        live = and_(ResponseRow.tenant_id == tenant_id, ResponseRow.expires_at > int(self._clock()))
        return live if made_by is None else and_(live, ResponseRow.key_id == made_by)

    async def _share_bytes(self, session: AsyncSession, tenant_id: str, new_bytes: int) -> int:
        """The most that the tenant may hold, with a new response."""
        own = select(ResponseTotalsRow.stored_bytes).filter_by(tenant_id=tenant_id)
        own_bytes = await session.scalar(own) or 0
        share_bytes = _TENANT_SHARE * (own_bytes + await self._free_bytes(session))
        # One that is past its share gives up twice what it adds, and not all the excess at once.
        return int(min(max(share_bytes, own_bytes - new_bytes), own_bytes + new_bytes))

    async def _free_bytes(self, session: AsyncSession) -> float:
        sums = select(func.sum(ResponseTotalsRow.stored_bytes))
        stored_bytes = int(await session.scalar(sums) or 0)
        return min(self._total_bytes - stored_bytes, await self._disk.growth_bytes(session))

    async def _trim_batch(
        self,
        session: AsyncSession,
        tenant_id: str,
        responses: int,
        stored_bytes: int,
        config: TenantConfig,
    ) -> bool:
        """Remove one batch of old responses. Returns False if another may be needed."""
        if within_caps(responses, stored_bytes, config):
            return True
        own = _FOOTPRINTS.where(ResponseRow.tenant_id == tenant_id)
        surplus: list[_Footprint] = []
        for row in await session.execute(own.order_by(ResponseRow.position).limit(BATCH_ROWS)):
            if not within_caps(responses, stored_bytes, config):
                surplus.append(row)
                responses, stored_bytes = responses - 1, stored_bytes - row[2]
        await self._remove(session, surplus)
        return len(surplus) < BATCH_ROWS

    async def _remove_where(self, wanted: ColumnElement[bool]) -> int:
        """Remove the matching responses, and return how many there were."""

        async def remove_batch() -> int:
            async with self._database.writing() as session:
                rows = (await session.execute(_FOOTPRINTS.where(wanted).limit(BATCH_ROWS))).all()
                await self._remove(session, rows)
            return len(rows)

        removed = 0
        while True:
            batch = await self._disk.freeing(remove_batch)
            removed += batch
            if batch < BATCH_ROWS:
                return removed

    async def _remove(self, session: AsyncSession, rows: Sequence[_Footprint]) -> None:
        if not rows:
            return
        removal = delete(ResponseRow).where(ResponseRow.position.in_([row[0] for row in rows]))
        await self._disk.delete(session, removal, sum(row[2] for row in rows))
        for tenant_id, count in Counter(owner for _, owner, _ in rows).items():
            freed_bytes = sum(size_bytes for _, owner, size_bytes in rows if owner == tenant_id)
            await _add_to_totals(session, tenant_id, -count, -freed_bytes)


def within_caps(responses: int, stored_bytes: int, config: TenantConfig) -> bool:
    return (
        responses <= config.max_stored_responses
        and stored_bytes <= config.max_stored_response_bytes
    )


async def _add_to_totals(
    session: AsyncSession, tenant_id: str, responses: int, stored_bytes: int
) -> tuple[int, int] | None:
    """Add to a tenant's totals and return them. None if it has never stored a response."""
    row = ResponseTotalsRow
    change = (
        update(row)
        .where(row.tenant_id == tenant_id)
        .values(responses=row.responses + responses, stored_bytes=row.stored_bytes + stored_bytes)
        .returning(row.responses, row.stored_bytes)
    )
    return (await session.execute(change)).one_or_none()
