"""Questions that one gateway puts to all the others, and their answers."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import msgpack

Subject = TypeVar("Subject")
Answer = TypeVar("Answer")

MOST_OPEN_QUESTIONS = 64  # of one asker
_PATIENCE_SECONDS = 10.0
_FAILED = b""  # in an answer's place; no value is encoded so


@dataclass(frozen=True)
class Topic(Generic[Subject, Answer]):
    name: str
    subject_type: Any
    answer_type: Any


class Replies(NamedTuple, Generic[Answer]):
    answers: list[Answer]  # without those that are None
    unanswered: int  # gateways that failed, or could not be reached


class TooManyQuestions(Exception):
    """The asker has `MOST_OPEN_QUESTIONS` open."""


@dataclass(slots=True)
class _Open:
    topic: Topic[Any, Any]
    awaited: set[str]
    one_is_enough: bool
    answers: list[Any] = field(default_factory=list)
    failures: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def cross_off(self, gateway: str) -> None:
        self.awaited.discard(gateway)
        if not self.awaited or (self.answers and self.one_is_enough):
            self.over.set()


class Questions:
    """Both sides of it. `Peers` carries the questions and answers that wait here."""

    def __init__(self, on_unsent: Callable[[], None]) -> None:
        self._on_unsent = on_unsent
        self._unsent_questions: dict[str, tuple[str, bytes]] = {}
        self._unsent_answers: dict[str, bytes] = {}
        self._open: dict[str, _Open] = {}
        self._askers: Counter[str] = Counter()
        self._handlers: dict[str, tuple[Any, Callable[[Any], Awaitable[Any]]]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def handle(
        self, topic: Topic[Subject, Answer], handler: Callable[[Subject], Awaitable[Answer | None]]
    ) -> None:
        self._handlers[topic.name] = topic.subject_type, handler

    async def ask(
        self,
        gateways: Collection[str],
        topic: Topic[Subject, Answer],
        subject: Subject,
        asker: str,
        one_is_enough: bool,
    ) -> Replies[Answer]:
        if self._askers[asker] >= MOST_OPEN_QUESTIONS:
            raise TooManyQuestions
        question_id = uuid.uuid4().hex
        asked = self._open[question_id] = _Open(topic, set(gateways), one_is_enough)
        self._unsent_questions[question_id] = topic.name, msgpack.encode(subject)
        self._askers[asker] += 1
        self._on_unsent()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(asked.over.wait(), _PATIENCE_SECONDS)
        finally:
            del self._open[question_id]
            self._askers -= Counter([asker])
        return Replies(asked.answers, asked.failures + len(asked.awaited))

    def take_unsent(self) -> tuple[dict[str, tuple[str, bytes]], dict[str, bytes]]:
        unsent = self._unsent_questions, self._unsent_answers
        self._unsent_questions, self._unsent_answers = {}, {}
        return unsent

    def hear(
        self, sender: str, questions: dict[str, tuple[str, bytes]], answers: dict[str, bytes]
    ) -> None:
        for question_id, (name, subject) in questions.items():
            task = asyncio.create_task(self._answer(question_id, name, subject))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        for question_id, data in answers.items():
            if (asked := self._open.get(question_id)) is None:
                continue
            if data == _FAILED:
                asked.failures += 1
            elif (answer := msgpack.decode(data, type=asked.topic.answer_type | None)) is not None:
                asked.answers.append(answer)
            asked.cross_off(sender)

    def gone(self, gateway: str) -> None:
        """It has stopped, and with it all that it could have been asked about."""
        for asked in self._open.values():
            asked.cross_off(gateway)

    def give_up(self) -> None:
        """The database has failed, so no answer is to be expected."""
        for asked in self._open.values():
            asked.failures += len(asked.awaited)
            asked.awaited.clear()
            asked.over.set()

    async def _answer(self, question_id: str, name: str, subject: bytes) -> None:
        try:
            subject_type, handler = self._handlers[name]
            data = msgpack.encode(await handler(msgpack.decode(subject, type=subject_type)))
        except Exception as error:  # the asker must hear of it, whatever it was
            logging.getLogger(__name__).warning("Another gateway's %r failed: %r", name, error)
            data = _FAILED
        self._unsent_answers[question_id] = data
        self._on_unsent()
