"""The two routes of Messages."""

import msgspec
from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.anthropic.body import UNSUPPORTED, CountTokensBody, MessagesBody
from kvgrove.api.anthropic.reply import PING, MessagesReply
from kvgrove.api.anthropic.shapes import CacheMissReason, Diagnostics, TokenCount
from kvgrove.api.anthropic.translation import request_to_count, request_to_run
from kvgrove.api.http.body import decode
from kvgrove.api.http.context import HttpRequest
from kvgrove.api.http.delivery import Exchange, exchange
from kvgrove.gateway.insight.explainer import Comparison
from kvgrove.gateway.request import InferenceRequest


@post("/messages")
async def create_message(request: HttpRequest) -> ASGIApp:
    async def handle(call: Exchange) -> None:
        gateway, origin = call.gateway, call.origin

        def read() -> tuple[InferenceRequest, MessagesReply]:
            body = decode(call.take_body(), MessagesBody, UNSUPPORTED, gateway.limits)
            neutral = request_to_run(body, gateway.limits, origin.caller.terms)
            return neutral, MessagesReply(body, origin.request_id)

        generation, reply = await call.admit(read)
        if previous_id := reply.previous_request_id:
            found = gateway.explainer.compare(
                origin.caller.tenant_id, origin.request_id, previous_id
            )
            reply.diagnostics = _diagnostics(found)
        await call.answer(generation, reply, keep_alive=PING)

    return exchange(request, handle)


@post("/messages/count_tokens")
async def count_message_tokens(request: HttpRequest) -> ASGIApp:
    async def handle(call: Exchange) -> None:
        limits, terms = call.gateway.limits, call.origin.caller.terms

        def read() -> InferenceRequest:
            body = decode(call.take_body(), CountTokensBody, UNSUPPORTED, limits)
            return request_to_count(body, limits, terms)

        async with call.metered():
            tokens = await call.count_tokens(read)
        await call.answer_json(msgspec.json.encode(TokenCount(tokens)))

    return exchange(request, handle)


def _diagnostics(found: Comparison | None) -> Diagnostics | None:
    if found is None:
        return Diagnostics(CacheMissReason("previous_message_not_found"))
    if found.reason == "none":
        return None
    return Diagnostics(CacheMissReason(found.reason, found.lost_tokens))
