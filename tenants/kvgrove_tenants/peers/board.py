"""A table in which gateways leave sealed messages for each other. Methods raise `StoreError`."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct
from sqlalchemy import delete, insert, select

from kvgrove_tenants.database import Database
from kvgrove_tenants.peers.mailbox import MessageRow
from kvgrove_tenants.quotas.news import QuotaNews
from kvgrove_tenants.sealing import seal, unseal

# A message is removed between one and two of these after it was first seen.
KEPT_SECONDS = 10.0


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Two releases may run side by side, so fields are only added, and with defaults."""

    quotas: QuotaNews = QuotaNews()
    greets: bool = False  # the sender may have missed news
    leaves: bool = False
    questions: dict[str, tuple[str, bytes]] = {}  # by a random id: the topic and the subject
    answers: dict[str, bytes] = {}  # by the question's id


class Board:
    def __init__(
        self, database: Database, key: bytes, name: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._database = database
        self._key = key
        self._name = name
        self._clock = clock
        self._read_up_to: int | None = None  # reading begins at this gateway's first message
        self._old_up_to = self._removed_up_to = 0
        self._remove_at = clock()

    async def post(self, message: Message) -> None:
        sealed = seal(self._key, _place(self._name), msgspec.msgpack.encode(message))
        row = insert(MessageRow).values(sender=self._name, sealed=sealed)
        async with self._database.writing() as session:
            position = (await session.execute(row.returning(MessageRow.position))).scalar_one()
        # Positions go back when a backup is restored.
        if self._read_up_to is None or position <= self._read_up_to:
            self._read_up_to, self._old_up_to, self._removed_up_to = position, 0, 0

    async def read(self) -> list[tuple[str, Message]]:
        """The others' messages since the last call, each with its sender. `post` comes first."""
        query = (
            select(MessageRow.position, MessageRow.sender, MessageRow.sealed)
            .where(MessageRow.position > self._read_up_to)
            .order_by(MessageRow.position)
        )
        async with self._database.reading() as session:
            rows = (await session.execute(query)).all()
        messages = []
        for position, sender, sealed in rows:
            self._read_up_to = position
            if sender != self._name and (data := unseal(self._key, _place(sender), sealed)):
                with suppress(msgspec.DecodeError):
                    messages.append((sender, msgspec.msgpack.decode(data, type=Message)))
        return messages

    async def remove_old(self) -> None:
        """Age is by this gateway's own clock, so the machines' clocks need not agree."""
        if self._clock() < self._remove_at:
            return
        if self._old_up_to > self._removed_up_to:
            old = delete(MessageRow).where(MessageRow.position <= self._old_up_to)
            async with self._database.writing() as session:
                await (await session.connection()).execute(old)
        self._removed_up_to, self._old_up_to = self._old_up_to, self._read_up_to or 0
        self._remove_at = self._clock() + KEPT_SECONDS


def _place(sender: str) -> str:
    return f"gateway_messages/{sender}"
