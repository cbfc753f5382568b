"""Publish and subscribe between the processes that share a database.

A topic carries no payload. It has a version, which a publisher replaces in the transaction that
changes its rows. The database's notification only says when to compare versions, so a lost one is
made up for by the next comparison. While notifications cannot arrive, the versions are polled.
"""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing

from sqlalchemy import String, insert, literal, select, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from kvgrove_tenants.db.background import repeating, until_set
from kvgrove_tenants.db.tables import AuditRow, Row
from kvgrove_tenants.errors import StoreError

logger = logging.getLogger(__name__)

# Every entry in the audit log publishes this topic.
AUDIT = "audit"
# This process publishes it to itself when the database stops answering, and when it is back.
AVAILABILITY = "availability"

POLL_SECONDS = 0.25
_RECONNECT_SECONDS = 1.0
_PUBLISHED = "published"  # a flag in `session.info`

Subscriber = Callable[[], Awaitable[None]]


class TopicRow(Row):
    __tablename__ = "topics"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    # Random, not counted: after a restore from backup, a count would come round again.
    version: Mapped[str] = mapped_column(String(32))


_LAST_ENTRY = select(AuditRow.nonce).order_by(AuditRow.id.desc()).limit(1).scalar_subquery()
_VERSIONS = select(TopicRow.name, TopicRow.version).union_all(select(literal(AUDIT), _LAST_ENTRY))


async def publish(session: AsyncSession, topic: str) -> None:
    """Have the topic's subscribers called, in every process, once this transaction commits."""
    session.info[_PUBLISHED] = True
    if topic == AUDIT:
        return  # the last entry is its version
    version = uuid.uuid4().hex
    connection = await session.connection()
    replaced = await connection.execute(
        update(TopicRow).filter_by(name=topic).values(version=version)
    )
    if not replaced.rowcount:
        await connection.execute(insert(TopicRow).values(name=topic, version=version))


def has_published(session: AsyncSession) -> bool:
    return _PUBLISHED in session.info


class ChangeFeed:
    """One process's subscriptions. Each `Database` has one, and closes it."""

    def __init__(
        self,
        reading: Callable[[], AbstractAsyncContextManager[AsyncSession]],
        notifications: Callable[[], AsyncGenerator[None, None]],
    ) -> None:
        """`notifications` yields once it listens, and ends if this database can send none."""
        self.failing = False  # the database did not answer the last comparison
        self.listening = False  # notifications arrive, so nothing is polled
        self._reading = reading
        self._notifications = notifications
        self._subscriptions: list[_Subscription] = []
        self._versions: dict[str, str | None] = {}
        self._notified = asyncio.Event()
        self._tasks: AsyncExitStack | None = None

    def subscribe(self, topic: str, subscriber: Subscriber) -> None:
        """Call `subscriber` after the topic was published, by this process or another.

        Calls never overlap, and one may stand for many publications. A call that raises
        `StoreError` is repeated. To miss nothing, subscribe first and then load the rows.
        """
        self._subscriptions.append(_Subscription(topic, subscriber))

    async def unsubscribe(self, subscriber: Subscriber) -> None:
        """A call that is under way is cancelled."""
        ended = [each for each in self._subscriptions if each.subscriber == subscriber]
        self._subscriptions = [each for each in self._subscriptions if each not in ended]
        for subscription in ended:
            await subscription.cancel()

    async def start(self) -> None:
        """Begin to deliver. It does not wait for the database, and does nothing a second time."""
        if self._tasks is None:
            self._tasks = AsyncExitStack()
            await self._tasks.enter_async_context(repeating(self._listen, _before_reconnecting))
            await self._tasks.enter_async_context(repeating(self._compare, self._until_due))

    async def close(self) -> None:
        if self._tasks is not None:
            await self._tasks.aclose()
        for subscription in self._subscriptions:
            await self.unsubscribe(subscription.subscriber)

    async def _listen(self) -> None:
        try:
            async with aclosing(self._notifications()) as notifications:
                async for _ in notifications:
                    self.listening = True
                    self._notified.set()
        except StoreError as error:
            if self.listening:
                logger.warning("%s Changes are polled for until that works again.", error)
            self.listening = False
            self._notified.set()
        else:
            await asyncio.Event().wait()  # there will be none, so it is not tried again

    async def _until_due(self) -> None:
        if self.listening and not self.failing:
            await self._notified.wait()
        else:
            await until_set(self._notified, POLL_SECONDS)

    async def _compare(self) -> None:
        self._notified.clear()
        old, was_failing = self._versions, self.failing
        try:
            async with self._reading() as session:
                versions = await session.execute(_VERSIONS)
                self._versions = {row.name: row.version for row in versions}
            self.failing = False
        except StoreError:
            self.failing = True
        changed = {topic for topic, _ in old.items() ^ self._versions.items()}
        if self.failing != was_failing:
            changed.add(AVAILABILITY)
        for subscription in self._subscriptions:
            if subscription.topic in changed:
                subscription.schedule()


class _Subscription:
    """Calls one subscriber in a task of its own, so that a slow one holds up no other."""

    def __init__(self, topic: str, subscriber: Subscriber) -> None:
        self.topic = topic
        self.subscriber = subscriber
        self._due = False
        self._cancelled = False
        self._task: asyncio.Task[None] | None = None

    def schedule(self) -> None:
        self._due = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._deliver())

    async def cancel(self) -> None:
        self._cancelled = True  # a database driver may turn the cancellation into an error
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _deliver(self) -> None:
        while self._due and not self._cancelled:
            self._due = False
            try:
                await self.subscriber()
            except StoreError:
                self._due = True
                await asyncio.sleep(POLL_SECONDS)
            except Exception:
                logger.exception("Could not follow a change of %r.", self.topic)


async def _before_reconnecting() -> None:
    await asyncio.sleep(_RECONNECT_SECONDS)
