"""Sends large replies in pieces, and counts them against their tenant until they have been read.

The server would copy a whole body into its buffer, and take the request for finished. Given
pieces, it waits whenever the socket is full, and closes a connection that stays full.
"""

from collections.abc import Awaitable
from typing import cast

from litestar.types import ASGIApp, HTTPResponseBodyEvent, Message, Receive, Scope, Send

from kvgrove.api.http.context import Connection
from kvgrove.gateway.admission.shares import SharedPool
from kvgrove.gateway.refusal import Cause, Refusal

_PIECE_BYTES = 128 * 1024


class UnreadReplies:
    """The bytes of large replies that are waiting for their clients, by tenant."""

    def __init__(self, capacity_bytes: int) -> None:
        self._pool = SharedPool(capacity_bytes)

    def require_room(self, tenant_id: str) -> None:
        """Raises `Refusal` if the tenant has used up its share. One that holds nothing passes."""
        held_bytes = self._pool.held_by(tenant_id)
        if held_bytes and not self._pool.has_room(tenant_id, 0):
            raise Refusal(
                Cause.QUEUE_FULL,
                f"This tenant's clients have yet to read {held_bytes} bytes of earlier replies. "
                "Read those or close their connections, then try again.",
            )

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            def send_counted(message: Message) -> Awaitable[None]:
                if message["type"] == "http.response.body" and len(message["body"]) > _PIECE_BYTES:
                    return self._send_in_pieces(scope, message, send)
                return send(message)

            await app(scope, receive, send_counted)

        return counted

    async def _send_in_pieces(
        self, scope: Scope, message: HTTPResponseBodyEvent, send: Send
    ) -> None:
        caller, body = scope["state"].get("caller"), message["body"]
        # The operator's replies and the public pages are no tenant's, and take no tenant's room.
        tenant_id, held_bytes = (caller.tenant_id, len(body)) if caller else ("", 0)
        self._pool.take(tenant_id, held_bytes)
        try:
            for start in range(0, len(body), _PIECE_BYTES):
                piece = body[start : start + _PIECE_BYTES]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({**message, "body": b""})
        finally:
            self._pool.give_back(tenant_id, held_bytes)


def unread_replies_of(connection: Connection) -> UnreadReplies:
    return cast(UnreadReplies, connection.app.state["unread_replies"])
