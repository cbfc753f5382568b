"""One gateway's part in the exchange: four times a second it tells its news and hears the others'.

A gateway is known only by its messages. One that hears none writes none, after its greeting.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from kvgrove_tenants.background import repeating, until_set
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.board import Board, Message
from kvgrove_tenants.peers.questions import Answer, Questions, Replies, Subject, Topic
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.news import Hold
from kvgrove_tenants.usage.ledger import Ledger

logger = logging.getLogger(__name__)

# A gateway that was silent for this long is taken for dead, and what it held is free.
SILENCE_SECONDS = 5.0
_HEARTBEAT_SECONDS = 1.0
_ROUND_SECONDS = 0.25
_SHORTEST_PAUSE_SECONDS = 0.05  # when a question or an answer is waiting
_FAREWELL_SECONDS = 1.0
# Another gateway takes a round to hear a greeting and one to answer, and this one a third to hear.
_MEETING_SECONDS = 4 * _ROUND_SECONDS


class Peers:
    """Lives on the event loop. Until it runs, it is alone."""

    def __init__(
        self,
        quotas: Quotas,
        ledger: Ledger,
        key: bytes,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`key` seals the messages, and is the same on every gateway."""
        self._quotas = quotas
        self._ledger = ledger
        self._clock = clock
        self._board = Board(ledger.database, key, uuid.uuid4().hex, clock)
        self._hurry = asyncio.Event()
        self.questions = Questions(self._hurry.set)
        self._heard_at: dict[str, float] = {}  # by gateway
        self._told_holds: dict[str, Hold] = {}
        self._told_at = self._read_at = clock()
        self._greets = True
        self._owes_levels = False
        self._failing = False
        self._others = 0
        self._unsure_until = self._met_at = clock()

    @property
    def others(self) -> int:
        """The other gateways that run. An outage of the database does not lower their number."""
        return self._others

    async def meet(self) -> None:
        """Wait until the others can have answered the greeting. Before that, it may seem alone."""
        await asyncio.sleep(self._met_at - self._clock())

    async def ask(
        self,
        topic: Topic[Subject, Answer],
        subject: Subject,
        *,
        asker: str = "",
        one_is_enough: bool = False,
    ) -> Replies[Answer]:
        """Wait for the other gateways' answers. Raises `TooManyQuestions`."""
        if self._failing or not self._heard_at:
            return Replies([], self._others)
        unheard = max(self._others - len(self._heard_at), 0)
        replies = await self.questions.ask(self._heard_at, topic, subject, asker, one_is_enough)
        return Replies(replies.answers, replies.unanswered + unheard)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async def try_exchanging() -> None:
            self._hurry.clear()
            try:
                await self.exchange()
            except StoreError:
                pass  # the poll for keys reports it
            except Exception:
                logger.exception("Could not exchange news with the other gateways.")

        async def pause() -> None:
            await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
            await until_set(self._hurry, _ROUND_SECONDS - _SHORTEST_PAUSE_SECONDS)

        self._met_at = self._clock() + _MEETING_SECONDS
        try:
            async with repeating(try_exchanging, pause):
                yield
        finally:
            if self._heard_at and not self._failing:
                with suppress(StoreError, TimeoutError):
                    await asyncio.wait_for(self._tell(leaves=True), _FAREWELL_SECONDS)

    async def exchange(self) -> None:
        """One round. Raises `StoreError`."""
        try:
            await self._tell()
            await self._listen()
            await self._board.remove_old()
        except Exception:
            self._failing = self._greets = True
            self._unsure_until = self._clock() + SILENCE_SECONDS
            self.questions.give_up()
            self._drop_the_silent()
            raise
        self._drop_the_silent()
        self._failing = False
        # After an outage, the others need a moment to be heard again.
        expected = self._others if self._clock() < self._unsure_until else 0
        self._others = max(len(self._heard_at), expected)

    async def _tell(self, *, leaves: bool = False) -> None:
        """News is told at most once. What is lost is made up for by levels, after a greeting."""
        with_levels = self._owes_levels and bool(self._heard_at) and not self._greets
        news = self._quotas.news(with_levels=with_levels)
        questions, answers = self.questions.take_unsent()
        due = self._clock() - self._told_at >= _HEARTBEAT_SECONDS
        changed = news.holds != self._told_holds or news.added or questions or answers
        if not self._greets and not (self._heard_at and (due or changed or leaves or with_levels)):
            return
        message = Message(
            quotas=news, greets=self._greets, leaves=leaves, questions=questions, answers=answers
        )
        # What a request no longer holds must be in the totals by the time the others hear so.
        await self._ledger.flush()
        await self._board.post(message)
        self._told_holds, self._told_at = news.holds, self._clock()
        # The others may have missed this one's news as well.
        self._greets, self._owes_levels = False, self._greets

    async def _listen(self) -> None:
        messages = await self._board.read()
        if messages or self._heard_at:
            await self._ledger.follow()
        now = self._clock()
        # After a long absence, what was added has partly drained, and some messages are gone.
        late, self._read_at = now - self._read_at > SILENCE_SECONDS, now
        self._greets |= late and bool(messages or self._heard_at)
        for sender, message in messages:
            self._owes_levels |= message.greets or sender not in self._heard_at
            self._heard_at[sender] = now
            self._quotas.hear(sender, message.quotas, late=late)
            self.questions.hear(sender, message.questions, message.answers)
            if message.leaves:
                self._drop(sender)

    def _drop_the_silent(self) -> None:
        now = self._clock()
        for gateway in [each for each, at in self._heard_at.items() if now - at > SILENCE_SECONDS]:
            self._drop(gateway)
            # If it only paused, each would otherwise wait for the other to speak first.
            self._greets = True

    def _drop(self, gateway: str) -> None:
        del self._heard_at[gateway]
        self._quotas.release(gateway)
        self.questions.gone(gateway)
