"""Encrypted messages from one gateway to another. Methods raise `StoreError`.

A message is a row, because a notification holds at most 8,000 bytes and is lost with its
connection. The recipient deletes the row as it takes it, so a message arrives at most once.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import BigInteger, Integer, LargeBinary, Select, String, delete, insert, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.crypto.sealing import seal, unseal
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import Row
from kvgrove_tenants.peers.changes import publish

# The topic of every message, whoever it is for.
MAIL = "mail"


class MessageRow(Row):
    __tablename__ = "gateway_messages"
    __table_args__ = ({"sqlite_autoincrement": True},)

    position: Mapped[int] = mapped_column(
        BigInteger().with_variant(Integer, "sqlite"), primary_key=True
    )
    sender: Mapped[str] = mapped_column(String(32))
    sealed: Mapped[bytes] = mapped_column(LargeBinary)
    # None in the rows of a gateway that runs the previous release, which removes them itself.
    recipient: Mapped[str | None] = mapped_column(String(32))


class Mailbox:
    def __init__(self, database: Database, key: bytes, gateway_id: str) -> None:
        self._database = database
        self._key = key
        self._id = gateway_id

    async def send(self, messages: Iterable[tuple[str, bytes]]) -> None:
        """Send each recipient its data, all in one transaction."""
        rows = [
            {
                "sender": self._id,
                "recipient": recipient,
                "sealed": seal(self._key, _place(self._id, recipient), data),
            }
            for recipient, data in messages
        ]
        async with self._database.writing() as session:
            await session.execute(insert(MessageRow), rows)
            await publish(session, MAIL)

    async def take(self) -> list[tuple[str, bytes]]:
        """The messages for this gateway, oldest first, each with its sender."""
        own = MessageRow.recipient == self._id
        async with self._database.reading() as session:
            if await session.scalar(select(MessageRow.position).where(own).limit(1)) is None:
                return []
        columns = MessageRow.position, MessageRow.sender, MessageRow.sealed
        async with self._database.writing() as session:
            rows = (await session.execute(delete(MessageRow).where(own).returning(*columns))).all()
        return [
            (sender, data)
            for _, sender, sealed in sorted(rows)
            if (data := unseal(self._key, _place(sender, self._id), sealed)) is not None
        ]


async def discard_mail(session: AsyncSession, living: Select[Any]) -> None:
    """Delete the messages for every gateway whose id `living` does not select."""
    recipient = MessageRow.recipient
    await session.execute(
        delete(MessageRow).where(recipient.is_not(None), recipient.not_in(living))
    )


def _place(sender: str, recipient: str) -> str:
    return f"gateway_messages/{sender}/{recipient}"
