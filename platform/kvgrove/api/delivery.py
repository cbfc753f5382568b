"""Carries a generation to the client, streamed or whole, and ends it if the client stops caring."""

import asyncio
import time
from typing import Protocol

from litestar.types import ASGIApp, Receive, Scope, Send

from kvgrove.api.context import HttpRequest, caller_of, gateway_of, received_at_of, request_id_of
from kvgrove.intake.generation import Delta, Generation
from kvgrove.intake.limits import Limits
from kvgrove.intake.records import Usage
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.request import InferenceRequest


class Reply(Protocol):
    """How a dialect writes one reply. A stream is `events` many times, then one of the last two."""

    def whole(self, choices: list[Delta], usage: Usage) -> bytes: ...
    def events(self, deltas: list[Delta]) -> bytes: ...
    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, refusal: Refusal) -> bytes: ...


def deliver(http: HttpRequest, request: InferenceRequest, reply: Reply, *, stream: bool) -> ASGIApp:
    """The response to an inference request. Nothing is sent until the request is admitted."""
    gateway = gateway_of(http)

    async def respond(_scope: Scope, receive: Receive, send: Send) -> None:
        async with gateway.generate(
            caller_of(http), request, request_id_of(http), received_at_of(http)
        ) as generation:
            watcher = asyncio.create_task(_abort_on_disconnect(receive, generation))
            try:
                if stream:
                    await _EventStream(generation, send, gateway.limits).run(reply)
                else:
                    choices = await generation.whole_choices()
                    await _send_json(send, reply.whole(choices, generation.usage()))
            finally:
                watcher.cancel()

    return respond


async def _abort_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.abort(Refusal(Cause.DISCONNECTED, "The client closed the connection."))


async def _send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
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

    async def run(self, reply: Reply) -> None:
        headers = [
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
            last = reply.failure(refusal)
        finally:
            self._timer.cancel()
        await self._send({"type": "http.response.body", "body": last, "more_body": False})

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
