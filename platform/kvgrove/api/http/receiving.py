"""Takes a request's body off the connection, to keep or to throw away."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from litestar.types import Receive

from kvgrove.api.http.context import HttpRequest
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

_BODY_ENDED = "body_ended"  # in the scope's state: no more of the body will come


def declared_bytes(request: HttpRequest, limits: Limits) -> int:
    """The body's length, or 0 if it is not told. Refuses what the headers already rule out."""
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() not in ("identity", "utf-8", ""):
        raise Refusal(Cause.UNSUPPORTED, "`Content-Encoding` is not supported. Send plain JSON.")
    size_bytes = request.content_length or 0
    _check_size(size_bytes, limits)
    return size_bytes


async def receive_body(
    request: HttpRequest, limits: Limits, on_growth: Callable[[int], object] = lambda _: None
) -> bytes:
    """Read the whole body. `on_growth` is called with the size so far, and may raise."""
    state, now = request.scope["state"], asyncio.get_running_loop().time
    started_at, chunks, size_bytes = now(), [], 0
    try:
        while not state.get(_BODY_ENDED):
            due_at = min(now(), started_at + size_bytes / limits.upload_bytes_per_second)
            try:
                async with asyncio.timeout_at(due_at + limits.stall_seconds):
                    message = await request.receive()
            except TimeoutError:
                raise Refusal(
                    Cause.STALLED,
                    f"The request body stopped for {limits.stall_seconds:g} seconds, or fell that "
                    f"far behind {limits.upload_bytes_per_second} bytes a second.",
                ) from None
            state[_BODY_ENDED] = not message.get("more_body")
            if message["type"] != "http.request":
                raise Refusal(Cause.DISCONNECTED, "The connection closed before the body's end.")
            chunks.append(message["body"])
            size_bytes += len(message["body"])
            del message
            _check_size(size_bytes, limits)
            on_growth(size_bytes)
        return b"".join(chunks)
    finally:
        chunks.clear()  # a refusal's traceback holds this frame while the rest is discarded


def has_unread_body(request: HttpRequest) -> bool:
    has_body = request.content_length or "transfer-encoding" in request.headers
    return bool(has_body) and not request.scope["state"].get(_BODY_ENDED)


async def discard_body(receive: Receive, patience_seconds: float) -> None:
    """Read and drop the rest. Closing with unread bytes could lose the client its answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(patience_seconds):
            while (await receive()).get("more_body"):
                pass


async def until_disconnect(receive: Receive) -> Refusal:
    """Wait for the client to close the connection. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return Refusal(Cause.DISCONNECTED, "The client closed the connection.")


def _check_size(size_bytes: int, limits: Limits) -> None:
    if size_bytes > limits.body_bytes:
        raise Refusal(
            Cause.BODY_TOO_LARGE,
            f"The request body has at least {size_bytes} bytes; the limit is {limits.body_bytes}.",
        )
