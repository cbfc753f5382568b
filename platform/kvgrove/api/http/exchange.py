"""One HTTP exchange with the gateway: the body comes in, and the reply goes out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol, TypeVar

from litestar.types import Receive, Scope, Send
from msgspec.structs import replace

from kvgrove.api.http.context import (
    HttpRequest,
    caller_ref_of,
    part,
    received_at_of,
    request_id_of,
    speaks_anthropic,
)
from kvgrove.api.http.rate_headers import rate_headers
from kvgrove.api.http.receiving import declared_bytes, receive_body, until_disconnect
from kvgrove.api.http.tenant_shares import UnreadReplies
from kvgrove.api.openapi.operation import SESSION_HEADERS
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.validation import check_count, check_deadline
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.stream import OutputStream
from kvgrove.gateway.tracker import CallerContext
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.quotas.status import Rates

_DEADLINE_HEADER = "x-deadline-seconds"
# A body of this size is parsed in less time than a thread could hold the GIL for.
_INLINE_BODY_BYTES = 16 * 1024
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
        """The body of a reply that is not streamed. It may be called in a thread."""

    def events(self, deltas: list[Delta]) -> bytes:
        """The events for these deltas. The first call, at admission, has none; others may too."""

    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, refusal: Refusal) -> bytes: ...


# Awaited after the last token, and before the client hears of the end. It gets the choices of a
# whole reply, or none for a stream. A `Refusal` that it raises fails the reply.
Conclude = Callable[[list[Delta], Usage], Awaitable[None]]
AnyReply = TypeVar("AnyReply", bound=Reply)
Result = TypeVar("Result")
# A dialect's reading of a body: the request to submit, and its reply's writer.
Translate = Callable[[bytes, Limits, Origin], tuple[InferenceRequest, AnyReply]]


async def already_sent(_scope: Scope, _receive: Receive, _send: Send) -> None:
    """What a handler returns to Litestar once its `Exchange` has sent the reply."""


@asynccontextmanager
async def open_exchange(http: HttpRequest) -> AsyncIterator["Exchange"]:
    """Open the request in the gateway and read its body. A client that leaves aborts it."""
    limits = part(http, Limits)
    size_bytes = declared_bytes(http, limits)
    async with part(http, Gateway).open(
        caller_ref_of(http), request_id_of(http), received_at_of(http), size_bytes
    ) as caller:
        if deadline := http.headers.get(_DEADLINE_HEADER):
            caller.shorten_deadline(_deadline_seconds(deadline))
        async with caller.interruptible():
            body = [await receive_body(http, limits, caller.hold_body)]
        caller.has_body = True
        exchange = Exchange(http, caller, body, _session_id(http, limits))
        disconnect = asyncio.create_task(_abort_on_disconnect(http.receive, caller))
        try:
            yield exchange
        finally:
            disconnect.cancel()
            body.clear()


async def answer(http: HttpRequest, translate: Translate[Reply]) -> None:
    """A whole exchange, for a dialect that has no steps of its own in it."""
    async with open_exchange(http) as exchange:
        request, reply = await exchange.parse(translate)
        stream = await part(http, Gateway).submit(exchange.caller, request)
        await exchange.send_reply(stream, reply)


class Exchange:
    """An open request whose body has arrived."""

    def __init__(
        self, http: HttpRequest, caller: CallerContext, body: list[bytes], session_id: str
    ) -> None:
        self.caller = caller
        self.limits = part(http, Limits)
        self._http = http
        self._body = body
        self._session_id = session_id

    async def parse(self, translate: Translate[AnyReply]) -> tuple[InferenceRequest, AnyReply]:
        """Have a dialect read the body. Returns the request to submit, and its reply's writer."""
        checkpoint = part(self._http, ServerState).fleet.info.fingerprint
        origin = Origin(self.caller.request_id, checkpoint, self.caller.on_arrival)
        await self.meter_large_body()
        request, reply = await self.run(lambda: translate(self.take_body(), self.limits, origin))
        return self.completed(request, whole_reply=not reply.streamed), reply

    def take_body(self) -> bytes:
        """Hand over the body, once, so that it is freed when parsed and not kept for the reply."""
        return self._body.pop()

    def completed(self, request: InferenceRequest, *, whole_reply: bool) -> InferenceRequest:
        """The request with what its body does not say."""
        return replace(request, session_id=self._session_id, whole_reply=whole_reply)

    async def meter_large_body(self) -> None:
        if self.caller.body_bytes > self.limits.small_body_bytes:
            async with self.caller.interruptible():
                await part(self._http, Gateway).begin_costly_work(self.caller)

    async def run(self, work: Callable[[], Result]) -> Result:
        """Do work that grows with the body: at once, or in a thread if the body is large."""
        caller = self.caller
        if caller.body_bytes <= _INLINE_BODY_BYTES:
            return work()
        pool = part(self._http, ThreadPools).for_body(caller.body_bytes)
        async with caller.interruptible():
            return await pool.run(caller.tenant_id, work)

    async def send_reply(
        self,
        stream: OutputStream,
        reply: Reply,
        *,
        keep_alive: bytes = _KEEP_ALIVE_COMMENT,
        conclude: Conclude | None = None,
    ) -> None:
        """Send an admitted request's output, as server-sent events or whole."""
        conclude = conclude or _conclude_nothing
        headers = self._rate_headers(stream.counter.rates())
        if stream.record.max_tokens_clamped_to is not None:
            headers["x-max-tokens-clamped-to"] = str(stream.record.max_tokens_clamped_to)
        if stream.record.dropped_images:
            headers["x-dropped-images"] = str(stream.record.dropped_images)
        if reply.streamed:
            events = _EventStream(stream, self._http.send, self.limits, keep_alive)
            if failure := await events.run(reply, _encoded(headers), conclude):
                part(self._http, Telemetry).rejected(self.caller.tenant_id, failure)
        else:
            body = await self._whole_body(stream, reply, conclude)
            await _send_json(self._http.send, body, _encoded(headers))

    async def send_json(self, body: bytes, rates: Rates | None = None) -> None:
        headers = {} if rates is None else self._rate_headers(rates)
        await _send_json(self._http.send, body, _encoded(headers))

    def _rate_headers(self, rates: Rates) -> dict[str, str]:
        return rate_headers(rates, for_anthropic=speaks_anthropic(self._http.scope))

    async def _whole_body(self, stream: OutputStream, reply: Reply, conclude: Conclude) -> bytes:
        """A method of its own, so that the choices are freed before the client reads."""
        choices = await stream.whole_choices()
        usage = stream.usage()
        await conclude(choices, usage)
        alternatives = sum(len(entry.top) for choice in choices for entry in choice.logprobs)
        tokens = usage.output_tokens + alternatives
        chars = sum(len(choice.text) for choice in choices)  # an echo is in no count of tokens
        if tokens <= _INLINE_REPLY_TOKENS and chars <= _INLINE_REPLY_CHARS:
            return reply.whole(choices, usage)
        tenant_id = self.caller.tenant_id
        pool = part(self._http, ThreadPools).replies
        body = await pool.run(tenant_id, lambda: reply.whole(choices, usage))
        # It may have been admitted before the tenant's earlier replies piled up.
        part(self._http, UnreadReplies).require_room(tenant_id)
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


async def _abort_on_disconnect(receive: Receive, caller: CallerContext) -> None:
    caller.abort(await until_disconnect(receive))


async def _send_json(send: Send, body: bytes, headers: _Headers) -> None:
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": False})


class _EventStream:
    """Server-sent events. One slow timer sees to keep-alives and stalls, so tokens need none."""

    def __init__(self, stream: OutputStream, send: Send, limits: Limits, keep_alive: bytes) -> None:
        self._keep_alive = keep_alive
        self._stream = stream
        self._send = send
        self._limits = limits
        self._written_at = time.monotonic()
        # `send` suspends only when the socket is full, so a timer that sees this sees a stall.
        self._writing = False
        self._keep_alive_due = False

    async def run(self, reply: Reply, headers: _Headers, conclude: Conclude) -> Refusal | None:
        """Returns the failure that ended the stream, if one did."""
        failure = None
        headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # nginx would hold the events back
        ]
        self._look_in(self._limits.keep_alive_seconds)
        try:
            await asyncio.sleep(0)  # the request leaves for its worker, before the headers do
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            deltas: list[Delta] | None = []
            while deltas is not None:
                events = reply.events(deltas)
                if events or self._keep_alive_due:
                    await self._write(events or self._keep_alive)
                deltas = await self._stream.next_deltas()
            usage = self._stream.usage()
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

    def _look_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        limits = self._limits
        quiet_seconds = time.monotonic() - self._written_at
        if self._writing and quiet_seconds >= limits.stall_seconds:
            self._give_up(f"read nothing for {limits.stall_seconds:g} seconds")
        elif self._writing and self._stream.backlog_tokens() > limits.backlog_tokens:
            self._give_up(f"fell more than {limits.backlog_tokens} tokens behind")
        elif self._writing:
            self._look_in(limits.keep_alive_seconds)
        elif quiet_seconds >= 0.9 * limits.keep_alive_seconds:  # timers may fire a little early
            self._keep_alive_due = True
            self._stream.wake()
            self._look_in(limits.keep_alive_seconds)
        else:
            self._look_in(limits.keep_alive_seconds - quiet_seconds)

    def _give_up(self, what: str) -> None:
        self._stream.abort(Refusal(Cause.STALLED, f"The stream was ended: the client {what}."))
