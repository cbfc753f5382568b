"""Carries a generation to the client, streamed or whole, and ends it if the client stops caring."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol, TypeVar

from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec.structs import replace

from kvgrove.api.http.context import (
    HttpRequest,
    gateway_of,
    received_at_of,
    request_id_of,
    speaks_anthropic,
    standing_of,
)
from kvgrove.api.http.rate_headers import rate_headers
from kvgrove.api.http.receiving import declared_bytes, receive_body, until_disconnect
from kvgrove.api.http.unread_replies import unread_replies_of
from kvgrove.api.openapi.operation import SESSION_HEADERS
from kvgrove.gateway.admission.request_metering import metered_request
from kvgrove.gateway.generation import Delta, Generation
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.prepare import count_tokens
from kvgrove.gateway.preparation.validation import check_count, check_deadline
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.ticket import Ticket
from kvgrove_tenants.directory.callers import Caller

_DEADLINE_HEADER = "x-deadline-seconds"
# A whole reply of more tokens and alternatives than this would keep other streams waiting.
_INLINE_REPLY_TOKENS = 2048
_INLINE_REPLY_CHARS = 128 * 1024
_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
_Headers = list[tuple[bytes, bytes]]


class Origin(NamedTuple):
    """What a reply says of where it came from."""

    request_id: str
    checkpoint: str
    caller: Caller


class Reply(Protocol):
    """How a dialect writes one reply. A stream is `events` many times, then one of the last two."""

    streamed: bool

    def whole(self, choices: list[Delta], usage: Usage) -> bytes:
        """It may be called in a thread."""

    def events(self, deltas: list[Delta]) -> bytes:
        """The first call comes at admission and has no deltas. Later ones may have none too."""

    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, refusal: Refusal) -> bytes: ...


# A dialect's reading of a body. It is called in a thread.
Translate = Callable[[bytes, Limits, Origin], tuple[InferenceRequest, Reply]]
# Awaited after the last token, and before the client hears of the end. It gets the choices of a
# whole reply, or none for a stream. A `Refusal` that it raises fails the reply.
Conclude = Callable[[list[Delta], Usage], Awaitable[None]]
AnyReply = TypeVar("AnyReply", bound=Reply)
Result = TypeVar("Result")


def deliver(http: HttpRequest, translate: Translate) -> ASGIApp:
    """The response to an inference request. Nothing is sent until the request is admitted."""

    async def handle(call: Exchange) -> None:
        generation, reply = await call.admit(
            lambda: translate(call.take_body(), call.gateway.limits, call.origin)
        )
        await call.answer(generation, reply)

    return exchange(http, handle)


def exchange(http: HttpRequest, handle: Callable[["Exchange"], Awaitable[None]]) -> ASGIApp:
    """Read the body under a ticket, then leave the steps to `handle`."""
    gateway = gateway_of(http)

    async def respond(_scope: Scope, receive: Receive, send: Send) -> None:
        size_bytes = declared_bytes(http, gateway.limits)
        with gateway.open(
            standing_of(http), request_id_of(http), received_at_of(http), size_bytes
        ) as ticket:
            if deadline := http.headers.get(_DEADLINE_HEADER):
                ticket.shorten_deadline(_deadline_seconds(deadline))
            async with ticket.interruptible():
                body = [await receive_body(http, gateway.limits, ticket.upload.grow_to)]
            ticket.body_read = True
            call = Exchange(http, ticket, body, send)
            watcher = asyncio.create_task(_abort_on_disconnect(receive, ticket))
            try:
                await handle(call)
            finally:
                watcher.cancel()
                body.clear()

    return respond


class Exchange:
    """An open request whose body has arrived. Each `read` is called in a thread."""

    def __init__(self, http: HttpRequest, ticket: Ticket, body: list[bytes], send: Send) -> None:
        self.gateway = gateway = gateway_of(http)
        self.ticket = ticket
        self.origin = Origin(ticket.id, gateway.fleet.info.fingerprint, ticket.caller)
        self.size_bytes = len(body[0])  # of all that `read` has to decode
        self._body = body
        self._session_id = _session_id(http, gateway.limits)
        self._for_anthropic = speaks_anthropic(http.scope)
        self._unread_replies = unread_replies_of(http)
        self._rate_headers: dict[str, str] = {}
        self._send = send

    def take_body(self) -> bytes:
        """Only once: the bytes are freed when decoded, and not kept for the length of the reply."""
        return self._body.pop()

    def grow_by(self, size_bytes: int) -> None:
        """Charge what is loaded for the request as if it had come in the body. It may refuse."""
        self.size_bytes += size_bytes
        self.ticket.upload.grow_to(self.size_bytes)

    async def in_lane(self, work: Callable[[], Result]) -> Result:
        """Run work that grows with the request in a thread, before admission or without one."""
        async with self.ticket.interruptible():
            lane = self.gateway.lanes.for_body(self.size_bytes)
            return await lane.run(self.ticket.caller.tenant_id, work)

    async def admit(
        self, read: Callable[[], tuple[InferenceRequest, AnyReply]]
    ) -> tuple[Generation, AnyReply]:
        def complete_request() -> tuple[InferenceRequest, AnyReply]:
            request, reply = read()
            whole_reply = request.whole_reply or not reply.streamed
            return replace(request, session_id=self._session_id, whole_reply=whole_reply), reply

        return await self.gateway.admit(self.ticket, self.size_bytes, complete_request)

    async def answer(
        self,
        generation: Generation,
        reply: Reply,
        *,
        keep_alive: bytes = _KEEP_ALIVE_COMMENT,
        conclude: Conclude | None = None,
    ) -> None:
        account, conclude = generation.account, conclude or _conclude_nothing
        told = rate_headers(account.rates, for_anthropic=self._for_anthropic)
        if account.record.max_tokens_clamped_to is not None:
            told["x-max-tokens-clamped-to"] = str(account.record.max_tokens_clamped_to)
        if account.record.dropped_images:
            told["x-dropped-images"] = str(account.record.dropped_images)
        headers = _encoded(told)
        if reply.streamed:
            stream = _EventStream(generation, self._send, self.gateway.limits, keep_alive)
            if failure := await stream.run(reply, headers, conclude):
                self.gateway.rejections.count(account.caller.tenant_id, failure)
            return
        await _send_json(self._send, await self._whole_body(generation, reply, conclude), headers)

    @asynccontextmanager
    async def metered(self) -> AsyncIterator[None]:
        """Run the block as one request of the quotas. `answer_json` then says what is left."""
        async with metered_request(self.gateway.quotas, self.ticket.standing) as rates:
            self._rate_headers = rate_headers(rates, for_anthropic=self._for_anthropic)
            yield

    async def count_tokens(self, read: Callable[[], InferenceRequest]) -> int:
        """The tokens of the request's prompt. Call it inside `metered`."""
        gateway, caller = self.gateway, self.ticket.standing.require()
        context = gateway.cache.context_limit(caller)

        def count() -> int:
            request = read()
            gateway.names.check(request.model)
            return count_tokens(request, gateway.renderer, gateway.limits, caller, context)

        return await self.in_lane(count)

    async def answer_json(self, body: bytes) -> None:
        await _send_json(self._send, body, _encoded(self._rate_headers))

    async def _whole_body(self, generation: Generation, reply: Reply, conclude: Conclude) -> bytes:
        """A method of its own, so that the choices are freed before the client reads."""
        choices = await generation.whole_choices()
        usage = generation.usage()
        await conclude(choices, usage)
        alternatives = sum(len(entry.top) for choice in choices for entry in choice.logprobs)
        tokens = usage.output_tokens + alternatives
        chars = sum(len(choice.text) for choice in choices)  # an echo is in no count of tokens
        if tokens <= _INLINE_REPLY_TOKENS and chars <= _INLINE_REPLY_CHARS:
            return reply.whole(choices, usage)
        tenant_id = self.ticket.caller.tenant_id
        body = await self.gateway.lanes.replies.run(tenant_id, lambda: reply.whole(choices, usage))
        # It may have been admitted before the tenant's earlier replies piled up.
        self._unread_replies.require_room(tenant_id)
        return body


def _encoded(headers: dict[str, str]) -> _Headers:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


async def _conclude_nothing(_choices: list[Delta], _usage: Usage) -> None:
    pass


def _session_id(http: HttpRequest, limits: Limits) -> str:
    for name in SESSION_HEADERS:
        if value := http.headers.get(name):
            check_count(name, value, limits.session_id_chars, "bytes")
            try:
                return value.encode("latin-1").decode()  # as it is read in a URL
            except UnicodeError:
                return value
    return ""


def _deadline_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        raise invalid(_DEADLINE_HEADER, f"must be a number of seconds; got {shown(text)}") from None
    check_deadline(_DEADLINE_HEADER, seconds)
    return seconds


async def _abort_on_disconnect(receive: Receive, ticket: Ticket) -> None:
    ticket.abort(await until_disconnect(receive))


async def _send_json(send: Send, body: bytes, headers: _Headers) -> None:
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": False})


class _EventStream:
    """Server-sent events. One slow timer sees to keep-alives and stalls, so tokens need none."""

    def __init__(
        self, generation: Generation, send: Send, limits: Limits, keep_alive: bytes
    ) -> None:
        self._keep_alive = keep_alive
        self._generation = generation
        self._send = send
        self._limits = limits
        self._written_at = time.monotonic()
        # `send` suspends only when the socket is full, so a timer that sees this sees a stall.
        self._writing = False
        self._keep_alive_due = False
        self._timer = asyncio.get_running_loop().call_later(limits.keep_alive_seconds, self._look)

    async def run(self, reply: Reply, headers: _Headers, conclude: Conclude) -> Refusal | None:
        """Returns the failure that ended the stream, if one did."""
        failure = None
        headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # nginx would hold the events back
        ]
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            deltas: list[Delta] | None = []
            while deltas is not None:
                events = reply.events(deltas)
                if events or self._keep_alive_due:
                    await self._write(events or self._keep_alive)
                deltas = await self._generation.next_deltas()
            usage = self._generation.usage()
            await conclude([], usage)
            last = reply.closing(usage)
        except Refusal as refusal:
            failure, last = refusal, reply.failure(refusal)
        finally:
            self._timer.cancel()
        await self._send({"type": "http.response.body", "body": last, "more_body": False})
        return failure

    async def _write(self, data: bytes) -> None:
        self._writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._writing = self._keep_alive_due = False
        self._written_at = time.monotonic()

    def _look(self) -> None:
        limits = self._limits
        quiet_seconds = time.monotonic() - self._written_at
        wait_seconds = limits.keep_alive_seconds
        if self._writing:
            if quiet_seconds >= limits.stall_seconds:
                return self._give_up(f"read nothing for {limits.stall_seconds:g} seconds")
            if self._generation.backlog_tokens() > limits.backlog_tokens:
                return self._give_up(f"fell more than {limits.backlog_tokens} tokens behind")
        elif quiet_seconds >= 0.9 * limits.keep_alive_seconds:  # timers may fire a little early
            self._keep_alive_due = True
            self._generation.wake()
        else:
            wait_seconds -= quiet_seconds
        self._timer = asyncio.get_running_loop().call_later(wait_seconds, self._look)
        return None

    def _give_up(self, what: str) -> None:
        self._generation.abort(Refusal(Cause.STALLED, f"The stream was ended: the client {what}."))
