"""Which gateways are alive. Each has a row, and sends heartbeats while there are others."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from sqlalchemy import BigInteger, String, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import Row
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.changes import publish
from kvgrove_tenants.peers.mailbox import discard_mail

logger = logging.getLogger(__name__)

# The topic of every join, leave and removal.
MEMBERSHIP = "membership"

HEARTBEAT_SECONDS = 1.0
# Silence is counted in this gateway's own successful heartbeats. So no clocks need to agree, and
# the time in which nobody could write counts against nobody.
MISSED_HEARTBEATS = 5
SILENCE_SECONDS = MISSED_HEARTBEATS * HEARTBEAT_SECONDS
_LEAVE_SECONDS = 1.0


class GatewayRow(Row):
    """A gateway, which counts as alive exactly while it has a row."""

    __tablename__ = "gateways"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    heartbeat: Mapped[int] = mapped_column(BigInteger)


@dataclass(slots=True)
class _Peer:
    heartbeat: int
    departure: asyncio.Future[None]
    missed_heartbeats: int = 0


class Membership:
    """One gateway's view of the others. Until it runs, it is alone."""

    def __init__(self, database: Database, gateway_id: str) -> None:
        self.failing = False  # its last heartbeat could not be written
        self._database = database
        self._id = gateway_id
        self._peers: dict[str, _Peer] = {}
        self._turn = asyncio.Lock()
        self._heartbeat_needed = asyncio.Event()

    @property
    def others(self) -> frozenset[str]:
        """The other gateways' ids. An outage of the database leaves them as they were."""
        return frozenset(self._peers)

    def departure(self, gateway_id: str) -> asyncio.Future[None]:
        """A future that is done when that gateway has left. It is shared: do not cancel it."""
        return self._peers[gateway_id].departure

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Join, and leave when the block ends. A join that fails is repeated in the background."""
        changes = self._database.changes
        changes.subscribe(MEMBERSHIP, self._reload)
        try:
            await self._try_heartbeat()
            async with repeating(self._heartbeat_when_needed, _between_heartbeats):
                yield
        finally:
            await changes.unsubscribe(self._reload)
            with suppress(StoreError, TimeoutError):  # the others then find it silent
                await asyncio.wait_for(self._leave(), _LEAVE_SECONDS)

    async def _heartbeat_when_needed(self) -> None:
        await self._heartbeat_needed.wait()
        await self._try_heartbeat()

    async def _try_heartbeat(self) -> None:
        try:
            await self._heartbeat()
            self.failing = False
        except StoreError:
            self.failing = True
            self._heartbeat_needed.set()
            for peer in self._peers.values():
                peer.missed_heartbeats = 0

    async def _heartbeat(self) -> None:
        """Advance or restore this gateway's row, and remove those that miss their heartbeats."""
        async with self._turn:
            async with self._database.writing() as session:
                heartbeats = await _read(session)
                if self._id in heartbeats:
                    own = update(GatewayRow).filter_by(id=self._id)
                    await session.execute(own.values(heartbeat=GatewayRow.heartbeat + 1))
                else:
                    await session.execute(insert(GatewayRow).values(id=self._id, heartbeat=0))
                    await publish(session, MEMBERSHIP)
                silent = self._count_silence(heartbeats)
                if silent:
                    await remove_gateways(session, silent)
            for gateway_id in silent:
                logger.warning(
                    "Gateway %s has stopped answering and is taken for dead.", gateway_id
                )
                del heartbeats[gateway_id]
            self._adopt(heartbeats, listed=True)

    def _count_silence(self, heartbeats: dict[str, int]) -> list[str]:
        """Returns the gateways that have missed too many heartbeats."""
        silent = []
        for gateway_id, peer in self._peers.items():
            if gateway_id not in heartbeats:
                continue
            if heartbeats[gateway_id] == peer.heartbeat:
                peer.missed_heartbeats += 1
            else:
                peer.heartbeat = heartbeats[gateway_id]
                peer.missed_heartbeats = 0
            if peer.missed_heartbeats > MISSED_HEARTBEATS:
                silent.append(gateway_id)
        return silent

    async def _reload(self) -> None:
        async with self._turn:
            async with self._database.reading() as session:
                heartbeats = await _read(session)
            self._adopt(heartbeats, listed=self._id in heartbeats)

    def _adopt(self, heartbeats: dict[str, int], *, listed: bool) -> None:
        for gateway_id in self._peers.keys() - heartbeats.keys():
            self._peers.pop(gateway_id).departure.set_result(None)
        for gateway_id in heartbeats.keys() - self._peers.keys() - {self._id}:
            departure = asyncio.get_running_loop().create_future()
            self._peers[gateway_id] = _Peer(heartbeats[gateway_id], departure)
        if self._peers or not listed:
            self._heartbeat_needed.set()
        else:
            self._heartbeat_needed.clear()

    async def _leave(self) -> None:
        async with self._database.writing() as session:
            await remove_gateways(session, [self._id])


async def _read(session: AsyncSession) -> dict[str, int]:
    rows = await session.execute(select(GatewayRow.id, GatewayRow.heartbeat))
    return {row.id: row.heartbeat for row in rows}


async def remove_gateways(session: AsyncSession, gateway_ids: list[str]) -> None:
    """Declare these gateways dead. One that is alive puts its row back."""
    await session.execute(delete(GatewayRow).where(GatewayRow.id.in_(gateway_ids)))
    await discard_mail(session, living=select(GatewayRow.id))
    await publish(session, MEMBERSHIP)


async def _between_heartbeats() -> None:
    await asyncio.sleep(HEARTBEAT_SECONDS)
