"""Each tenant's share of what its quotas do not count: management calls and unread replies."""

import asyncio
from collections import Counter
from collections.abc import Awaitable

from litestar.types import ASGIApp, HTTPResponseBodyEvent, Message, Receive, Scope, Send

from kvgrove.gateway.admission.shares import SharedCapacity
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

_HOLDER = "management_tenant_id"  # in the scope's state, while the call runs
_PIECE_BYTES = 128 * 1024


class ManagementCalls:
    """Limits how many of a tenant's management calls run at once.

    Reports, purges, sessions and stored responses use no quota, but they use the database's few
    connections and the workers' time between steps, which all tenants share.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open_calls: Counter[str] = Counter()  # by tenant, running or waiting
        self._slots: dict[str, asyncio.Semaphore] = {}

    async def enter(self, scope: Scope, tenant_id: str) -> None:
        """Wait for a slot, which `releasing` gives back. Raises `Refusal` if too many wait."""
        if self._open_calls[tenant_id] >= self._limits.open_management_calls:
            raise Refusal(
                Cause.QUEUE_FULL,
                f"This tenant has {self._open_calls[tenant_id]} calls waiting, apart from "
                "inference. Try again shortly.",
            )
        if tenant_id not in self._slots:
            self._slots[tenant_id] = asyncio.Semaphore(self._limits.running_management_calls)
        self._open_calls[tenant_id] += 1
        try:
            await self._slots[tenant_id].acquire()
        except BaseException:
            self._leave(tenant_id)
            raise
        scope["state"][_HOLDER] = tenant_id

    def releasing(self, app: ASGIApp) -> ASGIApp:
        async def released(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await app(scope, receive, send)
            finally:
                if (tenant_id := scope["state"].pop(_HOLDER, None)) is not None:
                    self._slots[tenant_id].release()
                    self._leave(tenant_id)

        return released

    def _leave(self, tenant_id: str) -> None:
        self._open_calls[tenant_id] -= 1
        if not self._open_calls[tenant_id]:
            del self._open_calls[tenant_id], self._slots[tenant_id]


def is_management_call(scope: Scope) -> bool:
    """Every other POST runs or tokenises a prompt, under the tenant's quotas."""
    return scope.get("method") != "POST" or scope["path_template"] == "/v1/cache/purge"


class UnreadReplies:
    """The bytes of large replies that are waiting for their clients, by tenant.

    The server would copy a whole body into its buffer, and take the request for finished. Given
    pieces, it waits whenever the socket is full, and closes a connection that stays full.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = SharedCapacity(capacity_bytes)

    def require_room(self, tenant_id: str) -> None:
        """Raises `Refusal` if the tenant has used up its share. One that holds nothing passes."""
        held_bytes = self._capacity.held_by(tenant_id)
        if held_bytes and not self._capacity.has_room(tenant_id, 0):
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
        self._capacity.take(tenant_id, held_bytes)
        try:
            for start in range(0, len(body), _PIECE_BYTES):
                piece = body[start : start + _PIECE_BYTES]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({**message, "body": b""})
        finally:
            self._capacity.give_back(tenant_id, held_bytes)
