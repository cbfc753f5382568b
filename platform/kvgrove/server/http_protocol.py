"""uvicorn's HTTP/1.1 protocol, with limits on a connection's size and time.

uvicorn buffers headers and pipelined requests without limit, and has no timeout for a request
that is half sent or a reply that is not read.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from kvgrove.api.http.errors import error_body
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

_REFUSAL_HEAD = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
)


class BoundedHttpProtocol(HttpToolsProtocol):
    """One connection. While a request is open, its handler limits the time that its body takes."""

    def __init__(
        self, config: Config, state: ServerState, limits: Limits, on_closed: Callable[[], None]
    ) -> None:
        super().__init__(config, state, {})
        self._limits = limits
        self._on_closed = on_closed
        self._accepted_at = self.loop.time()
        self._open_cycles: deque[RequestResponseCycle] = deque()  # the first is being answered
        self._header_bytes = 0  # parsed since the last head, piece of a body or request ended
        self._header_count = 0
        self._in_request = False  # from its first byte to its last
        self._in_body = False
        self._is_idle = False  # between two requests
        self._discards_input = False
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def request_state(self) -> dict[str, Any]:
        """The ASGI state of the request that is being answered. Empty if there is none."""
        return self._open_cycles[0].scope["state"] if self._open_cycles else {}

    def abort(self) -> None:
        """Close at once. Handlers end as for any disconnect."""
        self._disconnect_handlers()
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        handshake_seconds = self.loop.time() - self._accepted_at
        self._abort_after(self._limits.stall_seconds - handshake_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect_handlers()
        super().connection_lost(exc)
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        self._on_closed()

    def data_received(self, data: bytes) -> None:
        was_idle, self._is_idle = self._is_idle, False
        start = 0
        # The parser reports a header only when it is complete, so its input is counted instead.
        while start < len(data) and not self._discards_input and not self.transport.is_closing():
            piece = data[start : start + self._limits.header_bytes - self._header_bytes]
            start += len(piece)
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes >= self._limits.header_bytes:
                self._refuse(
                    f"{self._fields_name} are longer than {self._limits.header_bytes} bytes"
                )
        if was_idle and not self._open_cycles and not self._is_idle:
            self._abort_after(self._limits.stall_seconds)

    def on_message_begin(self) -> None:
        self._in_request = True
        self._is_idle = False
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        # The router keeps its last thousand paths and queries, parsed.
        if len(self.url) > self._limits.url_bytes:
            self._refuse(f"URL is longer than {self._limits.url_bytes} bytes")
        elif self.url.partition(b"?")[2].count(b"&") >= self._limits.query_parameters:
            self._refuse(f"URL has more than {self._limits.query_parameters} query parameters")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1
        if self._header_count > self._limits.headers:
            self._refuse(f"{self._fields_name} have more than {self._limits.headers} fields")
        elif not self._in_body:  # a trailer must not pass for a header
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self._open_cycles) >= self._limits.pipelined_requests:
            self._close_after_open_requests()
        if self._discards_input:
            return
        super().on_headers_complete()
        self._open_cycles.append(self.cycle)
        self._header_bytes = 0
        self._in_body = True
        if self._read_timer is not None:
            self._read_timer.cancel()

    def on_body(self, body: bytes) -> None:
        if not self._discards_input:
            self._header_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._discards_input:
            return
        super().on_message_complete()
        self._header_bytes = self._header_count = 0
        self._in_request = self._in_body = False
        if not self._open_cycles:  # it was answered before its body had come
            self._become_idle()

    def on_response_complete(self) -> None:
        self._open_cycles.popleft()
        super().on_response_complete()
        if self._open_cycles:
            return
        if self._in_request:
            self._abort_after(self._limits.stall_seconds)
        else:
            self._become_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        seconds = self._limits.stall_seconds
        cycle = self._open_cycles[0] if self._open_cycles else self.cycle
        if cycle is not None and cycle.chunked_encoding:
            # A stream is ended with an error first, and its client gets time to read that.
            seconds += self._limits.stalled_stream_seconds
        self._write_timer = self.loop.call_later(seconds, self.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer is not None:
            self._write_timer.cancel()

    @property
    def _fields_name(self) -> str:
        return "trailers" if self._in_body else "URL and headers"

    def _become_idle(self) -> None:
        """uvicorn closes an idle connection in good order, which waits for unread bytes."""
        self._is_idle = True
        self._abort_after(self._limits.idle_seconds + 1)

    def _abort_after(self, seconds: float) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self.abort)

    def _disconnect_handlers(self) -> None:
        """uvicorn tells only the last of several pipelined requests."""
        for cycle in self._open_cycles:
            cycle.disconnected = True
            cycle.message_event.set()

    def _close_after_open_requests(self) -> None:
        self._discards_input = True
        self._open_cycles[-1].keep_alive = False

    def _refuse(self, problem: str) -> None:
        """Answer 431, unless that would be taken for part of another reply."""
        if self._discards_input:
            return
        if self._open_cycles and not self._in_body:
            self._close_after_open_requests()
            return
        self._discards_input = True
        if self._in_body and (len(self._open_cycles) != 1 or self.cycle.response_started):
            self.abort()
            return
        self._disconnect_handlers()
        self._open_cycles.clear()
        body = error_body(Refusal(Cause.HEADERS_TOO_LARGE, f"The request's {problem}."))
        self.transport.write(_REFUSAL_HEAD % len(body) + body)
        # Closing a socket that has unread bytes resets it, and the client may lose the answer.
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self._abort_after(self._limits.stall_seconds)
