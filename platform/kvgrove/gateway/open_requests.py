"""Finds, lists and cancels requests and waits for purges, on this gateway and on all the others."""

import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from kvgrove.gateway.cache_admin.control import CacheControl
from kvgrove.gateway.insight.records import RecordBook, RequestRecord
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.ticket import Stage, Ticket
from kvgrove_tenants.peers.rpc import (
    MAX_OPEN_CALLS,
    Method,
    PeerRpc,
    Replies,
    Request,
    Response,
    TooManyCalls,
)

_MAX_ID_CHARS = 64


class OpenRequest(Struct, kw_only=True):
    id: str
    tenant: str
    key_id: str
    stage: Stage
    age_seconds: float
    deadline_seconds: float
    prompt_tokens: int | None  # known from admission on


class OpenRequests(Struct, kw_only=True):
    object: str = "list"
    data: list[OpenRequest]
    unanswered_gateways: int = 0  # their requests are missing


_RECORD = Method[tuple[str, str], RequestRecord]("record", tuple[str, str], RequestRecord)
_LIST = Method[None, list[OpenRequest]]("list", None, list[OpenRequest])
_FIND = Method[str, OpenRequest]("find", str, OpenRequest)
_CANCEL = Method[str, bool]("cancel", str, bool)
_SESSION = Method[tuple[str, str], bool]("session", tuple[str, str], bool)
_PURGED = Method[tuple[str | None, str], int]("purged", tuple[str | None, str], int)


class Everywhere:
    """What a gateway has itself, it answers without the database. Methods raise `Refusal`."""

    def __init__(
        self, rpc: PeerRpc, records: RecordBook, tickets: Mapping[str, Ticket], cache: CacheControl
    ) -> None:
        self._rpc = rpc
        self._records = records
        self._tickets = tickets
        self._cache = cache
        rpc.handle(_RECORD, self._own_record)
        rpc.handle(_LIST, self._own_list)
        rpc.handle(_FIND, self._own_request)
        rpc.handle(_CANCEL, self._cancel_own)
        rpc.handle(_SESSION, self._has_session)
        rpc.handle(_PURGED, self._follow_purge)

    async def record(self, tenant_id: str, request_id: str) -> RequestRecord | None:
        if len(request_id) > _MAX_ID_CHARS:
            return None
        request = tenant_id, request_id
        return await self._own_record(request) or await self._from_one(_RECORD, request, tenant_id)

    async def open_requests(self) -> OpenRequests:
        """Oldest first."""
        replies = await self._call(_LIST, None)
        found = [each for part in (await self._own_list(None), *replies.answers) for each in part]
        found.sort(key=lambda each: -each.age_seconds)
        return OpenRequests(data=found, unanswered_gateways=replies.unanswered)

    async def open_request(self, request_id: str) -> OpenRequest | None:
        return await self._own_request(request_id) or await self._from_one(_FIND, request_id)

    async def cancel(self, request_id: str) -> None:
        if not await self._cancel_own(request_id):
            await self._from_one(_CANCEL, request_id)

    async def require_session(self, tenant_id: str, session_id: str, asker: str = "") -> None:
        """Another gateway may have workers of its own."""
        try:
            await self._cache.session(tenant_id, session_id)
        except Refusal as refusal:
            if refusal.cause is not Cause.NOT_FOUND:
                raise
            if not await self._from_one(_SESSION, (tenant_id, session_id), asker, "session"):
                raise

    async def purged_tokens(self, tenant_id: str | None, session_id: str, asker: str = "") -> int:
        """Wait until every running gateway has followed a purge, and count what it removed."""
        tokens = await self._cache.purged_tokens(tenant_id, session_id)
        replies = await self._call(_PURGED, (tenant_id, session_id), asker)
        if replies.unanswered:
            raise _unanswered(replies.unanswered, "The cache was purged here, but")
        return tokens + sum(replies.answers)

    async def _from_one(
        self,
        method: Method[Request, Response],
        request: Request,
        asker: str = "",
        noun: str = "request",
    ) -> Response | None:
        replies = await self._call(method, request, asker, first_answer=True)
        if not replies.answers and replies.unanswered:
            raise _unanswered(replies.unanswered, f"The {noun} is not known here, and")
        return next(iter(replies.answers), None)

    async def _call(
        self,
        method: Method[Request, Response],
        request: Request,
        asker: str = "",
        *,
        first_answer: bool = False,
    ) -> Replies[Response]:
        try:
            return await self._rpc.call(method, request, caller=asker, first_answer=first_answer)
        except TooManyCalls:
            raise Refusal(
                Cause.QUEUE_FULL,
                f"{MAX_OPEN_CALLS} of your calls are waiting for other gateways. Try again "
                "shortly.",
            ) from None

    # The methods that other gateways call

    async def _own_record(self, request: tuple[str, str]) -> RequestRecord | None:
        return self._records.find(*request)

    async def _own_list(self, _: None) -> list[OpenRequest]:
        return [_described(ticket) for ticket in self._tickets.values() if not ticket.ended]

    async def _own_request(self, request_id: str) -> OpenRequest | None:
        ticket = self._tickets.get(request_id)
        return None if ticket is None or ticket.ended else _described(ticket)

    async def _cancel_own(self, request_id: str) -> bool | None:
        if (ticket := self._tickets.get(request_id)) is None:
            return None
        ticket.abort(Refusal(Cause.CANCELLED, "The operator cancelled the request."))
        return True

    async def _has_session(self, request: tuple[str, str]) -> bool | None:
        with suppress(Refusal):  # it has none such, or has served nothing yet
            return await self._cache.session(*request) is not None
        return None

    async def _follow_purge(self, request: tuple[str | None, str]) -> int | None:
        await self._cache.purges.catch_up()
        try:
            return await self._cache.purged_tokens(*request)
        except Refusal as refusal:
            if refusal.cause is not Cause.LOADING:
                raise
            return None  # it has served nothing yet


def _described(ticket: Ticket) -> OpenRequest:
    generation = ticket.generation
    return OpenRequest(
        id=ticket.id,
        tenant=ticket.caller.tenant_name,
        key_id=ticket.caller.key_id,
        stage=ticket.stage,
        age_seconds=round(time.monotonic() - ticket.received_at, 3),
        deadline_seconds=ticket.deadline_seconds,
        prompt_tokens=None if generation is None else generation.account.record.prompt_tokens,
    )


def _unanswered(gateways: int, opening: str) -> Refusal:
    return Refusal(
        Cause.STORE_FAILED,
        f"{opening} {gateways} of the other gateways did not answer through the database. "
        "Try again.",
    )
