"""Calls from one gateway to all the others."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import DecodeError, Struct, msgpack

from kvgrove_tenants.db.background import repeating
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.changes import ChangeFeed
from kvgrove_tenants.peers.mailbox import MAIL, Mailbox
from kvgrove_tenants.peers.membership import Membership

logger = logging.getLogger(__name__)

Request = TypeVar("Request")
Response = TypeVar("Response")

MAX_OPEN_CALLS = 64  # of one caller
TIMEOUT_SECONDS = 10.0
# Tenants can cause calls, so this bounds the transactions that they add to the database's work.
_BATCH_SECONDS = 0.025
_NOTHING = msgpack.encode(None)


@dataclass(frozen=True)
class Method(Generic[Request, Response]):
    """The name of a remote procedure, and the types that it takes and returns."""

    name: str
    request_type: Any
    response_type: Any


class Replies(NamedTuple, Generic[Response]):
    answers: list[Response]  # without those that are None
    unanswered: int  # gateways that failed, or could not be reached


class TooManyCalls(Exception):
    """The caller has `MAX_OPEN_CALLS` open."""


class _Call(Struct, tag="call"):
    """A call on the wire.

    Two releases may run side by side, so messages only gain fields, and those have defaults.
    """

    id: str
    method: str
    request: bytes


class _Reply(Struct, tag="reply"):
    id: str
    response: bytes | None  # None if the handler failed


class PeerRpc:
    """The client and the server of calls between gateways. It lives on the event loop."""

    def __init__(self, mailbox: Mailbox, membership: Membership, changes: ChangeFeed) -> None:
        self._mailbox = mailbox
        self._membership = membership
        self._changes = changes
        self._handlers: dict[str, tuple[Any, Callable[[Any], Awaitable[Any]]]] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._awaited: dict[str, asyncio.Future[bytes | None]] = {}  # responses, by the call's id
        self._open_calls: Counter[str] = Counter()  # by caller
        self._outbox: list[tuple[str, _Call | _Reply]] = []
        self._outbox_filled = asyncio.Event()

    def handle(
        self,
        method: Method[Request, Response],
        handler: Callable[[Request], Awaitable[Response | None]],
    ) -> None:
        """Serve the other gateways' calls of `method`."""
        self._handlers[method.name] = method.request_type, handler

    async def call(
        self,
        method: Method[Request, Response],
        request: Request,
        *,
        caller: str = "",
        first_answer: bool = False,
    ) -> Replies[Response]:
        """Wait until every other gateway has answered, failed or left, or for the first answer.

        `caller` is the tenant on whose behalf it is made. Raises `TooManyCalls`.
        """
        gateways = self._membership.others
        if not gateways or self._changes.failing or self._membership.failing:
            return Replies([], len(gateways))
        if self._open_calls[caller] >= MAX_OPEN_CALLS:
            raise TooManyCalls
        self._open_calls[caller] += 1
        data = msgpack.encode(request)
        calls = [asyncio.create_task(self._call_one(each, method.name, data)) for each in gateways]
        answers: list[Response] = []
        unanswered = 0
        try:
            for finished in asyncio.as_completed(calls):
                if (response := await finished) is None:
                    unanswered += 1
                elif response != _NOTHING:
                    answers.append(msgpack.decode(response, type=method.response_type))
                    if first_answer:
                        break
        finally:
            self._open_calls -= Counter([caller])
            for each in calls:
                each.cancel()
        return Replies(answers, unanswered)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._changes.subscribe(MAIL, self._receive)
        try:
            async with repeating(self._send, lambda: asyncio.sleep(_BATCH_SECONDS)):
                yield
        finally:
            await self._changes.unsubscribe(self._receive)
            for task in self._serving:
                task.cancel()

    async def _call_one(self, gateway_id: str, method: str, request: bytes) -> bytes | None:
        """The encoded response, or None for a failure. A gateway that has left knows nothing."""
        if gateway_id not in self._membership.others:
            return _NOTHING
        call = _Call(uuid.uuid4().hex, method, request)
        response: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._awaited[call.id] = response
        departure = self._membership.departure(gateway_id)
        self._post(gateway_id, call)
        try:
            either: list[asyncio.Future[Any]] = [response, departure]
            await asyncio.wait(either, timeout=TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._awaited.pop(call.id, None)
        if response.done():
            return response.result()
        return _NOTHING if departure.done() else None

    def _post(self, gateway_id: str, message: _Call | _Reply) -> None:
        self._outbox.append((gateway_id, message))
        self._outbox_filled.set()

    async def _send(self) -> None:
        await self._outbox_filled.wait()
        self._outbox_filled.clear()
        batch, self._outbox = self._outbox, []
        try:
            await self._mailbox.send((to, msgpack.encode(message)) for to, message in batch)
        except StoreError:
            for _, message in batch:
                self._resolve(message.id, None)

    async def _receive(self) -> None:
        for sender, data in await self._mailbox.take():
            with suppress(DecodeError):  # a kind of message from a later release
                message = msgpack.decode(data, type=_Call | _Reply)
                if isinstance(message, _Reply):
                    self._resolve(message.id, message.response)
                else:
                    task = asyncio.create_task(self._serve(sender, message))
                    self._serving.add(task)
                    task.add_done_callback(self._serving.discard)

    def _resolve(self, call_id: str, response: bytes | None) -> None:
        if (awaited := self._awaited.pop(call_id, None)) is not None:
            awaited.set_result(response)

    async def _serve(self, sender: str, call: _Call) -> None:
        response: bytes | None = None
        try:
            request_type, handler = self._handlers[call.method]
            response = msgpack.encode(
                await handler(msgpack.decode(call.request, type=request_type))
            )
        except Exception as error:  # the caller must hear of it, whatever it was
            logger.warning("Another gateway's call of %r failed: %r", call.method, error)
        self._post(sender, _Reply(call.id, response))
