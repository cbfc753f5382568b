"""Finds, lists and cancels requests and runs purges, on this gateway and on all the others."""

import time
from contextlib import suppress

from msgspec import Struct

from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight.records import RecordBook, RequestRecord
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.tracker import CallerContext, RequestTracker, Stage
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.peers.rpc import (
    MAX_OPEN_CALLS,
    Method,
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


class PeerQueries:
    """The calls that concern every gateway on the database. Its methods raise `Refusal`.

    What this gateway has itself, it answers without the database.
    """

    def __init__(
        self, peers: PeerGroup, records: RecordBook, tracker: RequestTracker, cache: CacheManager
    ) -> None:
        self._peers = peers
        self._records = records
        self._tracker = tracker
        self._cache = cache

    def register_handlers(self) -> None:
        rpc = self._peers.rpc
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
        found = await self._own_list(None)
        for answer in replies.answers:
            found += answer
        found.sort(key=lambda each: -each.age_seconds)
        return OpenRequests(data=found, unanswered_gateways=replies.unanswered)

    async def open_request(self, request_id: str) -> OpenRequest | None:
        return await self._own_request(request_id) or await self._from_one(_FIND, request_id)

    async def cancel(self, request_id: str) -> None:
        if not await self._cancel_own(request_id):
            await self._from_one(_CANCEL, request_id)

    async def purge(
        self, admin: Admin | None, tenant_id: str | None, tenant_name: str, session_id: str
    ) -> int:
        """Purge all tenants, one, or one of its sessions. With no `admin`, the tenant asks.

        Returns the tokens removed, once every running gateway has followed the purge.
        """
        asker = (tenant_id or "") if admin is None else ""
        # A session that was persisted may be known only to a replica that is offline.
        if tenant_id and session_id and not self._cache.tiers.persists(tenant_id):
            await self._require_session(tenant_id, session_id, asker)
        is_alone = not self._peers.membership.others
        await self._cache.purges.purge(admin, tenant_id, tenant_name, session_id, is_alone=is_alone)
        tokens = await self._cache.purged_tokens(tenant_id, session_id)
        replies = await self._call(_PURGED, (tenant_id, session_id), asker)
        if replies.unanswered:
            raise _unanswered(replies.unanswered, "The cache was purged here, but")
        return tokens + sum(replies.answers)

    async def _require_session(self, tenant_id: str, session_id: str, asker: str) -> None:
        """Another gateway may have workers of its own."""
        try:
            await self._cache.session(tenant_id, session_id)
        except Refusal as refusal:
            if refusal.cause is not Cause.NOT_FOUND:
                raise
            if not await self._from_one(_SESSION, (tenant_id, session_id), asker, "session"):
                raise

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
            return await self._peers.rpc.call(
                method, request, caller=asker, first_answer=first_answer
            )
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
        return [_described(each) for each in self._tracker.callers.values() if not each.ended]

    async def _own_request(self, request_id: str) -> OpenRequest | None:
        caller = self._tracker.callers.get(request_id)
        return None if caller is None or caller.ended else _described(caller)

    async def _cancel_own(self, request_id: str) -> bool | None:
        refusal = Refusal(Cause.CANCELLED, "The operator cancelled the request.")
        return self._tracker.abort(request_id, refusal) or None  # None is no answer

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


def _described(caller: CallerContext) -> OpenRequest:
    return OpenRequest(
        id=caller.request_id,
        tenant=caller.on_arrival.tenant_name,
        key_id=caller.on_arrival.key_id,
        stage=caller.stage,
        age_seconds=round(time.monotonic() - caller.received_at, 3),
        deadline_seconds=caller.deadline_seconds,
        prompt_tokens=None if caller.stream is None else caller.stream.record.prompt_tokens,
    )


def _unanswered(gateways: int, opening: str) -> Refusal:
    return Refusal(
        Cause.STORE_FAILED,
        f"{opening} {gateways} of the other gateways did not answer through the database. "
        "Try again.",
    )
