"""Carries a generation to the client, streamed or whole, and ends it if the client stops caring."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec.structs import replace

from kvgrove.api.context import HttpRequest, gateway_of, received_at_of, request_id_of, standing_of
from kvgrove.api.operation import SESSION_HEADERS
from kvgrove.api.rate_headers import rate_headers
from kvgrove.api.receiving import declared_bytes, receive_body
from kvgrove.intake.gateway import Gateway
from kvgrove.intake.generation import Delta, Generation
from kvgrove.intake.limits import Limits
from kvgrove.intake.records import Usage
from kvgrove.intake.refusal import Cause, Refusal, invalid, shown
from kvgrove.intake.rejections import count_rejection
from kvgrove.intake.request import InferenceRequest
from kvgrove.intake.ticket import Ticket
from kvgrove.intake.validation import check_count, check_deadline
from kvgrove_tenants.callers import Caller

_DEADLINE_HEADER = "x-deadline-seconds"
# A whole reply of more tokens and alternatives than this would keep other streams waiting.
_INLINE_REPLY_TOKENS = 2048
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

    def events(self, deltas: list[Delta]) -> bytes: ...
    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, refusal: Refusal) -> bytes: ...


# A dialect's reading of a body. It is called in a thread.
Translate = Callable[[bytes, Limits, Origin], tuple[InferenceRequest, Reply]]


def deliver(http: HttpRequest, translate: Translate) -> ASGIApp:
    """The response to an inference request. Nothing is sent until the request is admitted."""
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
            origin = Origin(ticket.id, gateway.model_info().checkpoint, ticket.caller)
            session_id = _session_id(http, gateway.limits)

            def read() -> tuple[InferenceRequest, Reply]:
                # Popped, the bytes are freed once decoded and not kept for the length of the reply.
                request, reply = translate(body.pop(), gateway.limits, origin)
                return replace(request, session_id=session_id), reply

            watcher = asyncio.create_task(_abort_on_disconnect(receive, ticket))
            try:
                generation, reply = await gateway.admit(ticket, len(body[0]), read)
                await _answer(gateway, generation, reply, send)
            finally:
                watcher.cancel()
                body.clear()

    return respond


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


async def _answer(gateway: Gateway, generation: Generation, reply: Reply, send: Send) -> None:
    account = generation.account
    told = rate_headers(account.rates)
    if account.record.max_tokens_clamped_to is not None:
        told["x-max-tokens-clamped-to"] = str(account.record.max_tokens_clamped_to)
    headers = [(name.encode(), value.encode()) for name, value in told.items()]
    if reply.streamed:
        if failure := await _EventStream(generation, send, gateway.limits).run(reply, headers):
            count_rejection(gateway.metrics, failure)
    else:
        choices = await generation.whole_choices()
        usage = generation.usage()
        alternatives = sum(len(entry.top) for choice in choices for entry in choice.logprobs)
        if usage.output_tokens + alternatives > _INLINE_REPLY_TOKENS:
            body = await asyncio.to_thread(reply.whole, choices, usage)
        else:
            body = reply.whole(choices, usage)
        await _send_json(send, body, headers)


async def _abort_on_disconnect(receive: Receive, ticket: Ticket) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.abort(Refusal(Cause.DISCONNECTED, "The client closed the connection."))


async def _send_json(send: Send, body: bytes, headers: _Headers) -> None:
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": False})


class _EventStream:
    """Server-sent events. One slow timer sees to keep-alives and stalls, so tokens need none."""

    def __init__(self, generation: Generation, send: Send, limits: Limits) -> None:
        self._generation = generation
        self._send = send
        self._limits = limits
        self._written_at = time.monotonic()
        # `send` suspends only when the socket is full, so a timer that sees this sees a stall.
        self._writing = False
        self._keep_alive_due = False
        self._timer = asyncio.get_running_loop().call_later(limits.keep_alive_seconds, self._look)

    async def run(self, reply: Reply, headers: _Headers) -> Refusal | None:
        """Returns the failure that ended the stream, if one did."""
        failure = None
        headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # nginx would hold the events back
        ]
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            while (deltas := await self._generation.next_deltas()) is not None:
                events = reply.events(deltas)
                if events or self._keep_alive_due:
                    await self._write(events or b": keep-alive\n\n")
            last = reply.closing(self._generation.usage())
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
