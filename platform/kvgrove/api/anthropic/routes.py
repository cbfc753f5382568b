"""The two routes of Messages."""

from functools import partial

import msgspec
from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.anthropic.body import UNSUPPORTED, CountTokensBody, MessagesBody
from kvgrove.api.anthropic.reply import PING, MessagesReply
from kvgrove.api.anthropic.shapes import CacheMissReason, Diagnostics, MessageReply, TokenCount
from kvgrove.api.anthropic.translation import request_to_count, request_to_run
from kvgrove.api.http.body import decode
from kvgrove.api.http.context import INFERENCE, HttpRequest, part
from kvgrove.api.http.exchange import Exchange, Origin, already_sent, open_exchange
from kvgrove.api.openapi.operation import Feature, Operation, inference
from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.insight.explainer import Comparison, Explainer
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.service import Gateway

_HELLO = [{"role": "user", "content": "Hello"}]


@post("/messages", opt=INFERENCE)
async def create_message(request: HttpRequest) -> ASGIApp:
    async with open_exchange(request) as exchange:
        caller = exchange.caller
        message, reply = await exchange.parse(_translate)
        stream = await part(request, Gateway).submit(caller, message)
        if previous_id := reply.previous_request_id:
            explainer = part(request, Explainer)
            found = explainer.compare(caller.tenant_id, caller.request_id, previous_id)
            reply.diagnostics = _diagnostics(found)
        await exchange.send_reply(stream, reply, keep_alive=PING)
    return already_sent


@post("/messages/count_tokens", opt=INFERENCE)
async def count_message_tokens(request: HttpRequest) -> ASGIApp:
    async with open_exchange(request) as exchange:
        async with part(request, Metering).one_request(exchange.caller.ref) as rates:
            message = await exchange.run(partial(_read_count, exchange))
            tokens = await part(request, Gateway).count_tokens(exchange.caller, message)
        await exchange.send_json(msgspec.json.encode(TokenCount(tokens)), rates)
    return already_sent


def _translate(
    data: bytes, limits: Limits, origin: Origin
) -> tuple[InferenceRequest, MessagesReply]:
    body = decode(data, MessagesBody, UNSUPPORTED, limits)
    return request_to_run(body, limits, origin.caller.config), MessagesReply(
        body, origin.request_id
    )


def _read_count(exchange: Exchange) -> InferenceRequest:
    body = decode(exchange.take_body(), CountTokensBody, UNSUPPORTED, exchange.limits)
    return request_to_count(body, exchange.limits, exchange.caller.on_arrival.config)


def _diagnostics(found: Comparison | None) -> Diagnostics | None:
    if found is None:
        return Diagnostics(CacheMissReason("previous_message_not_found"))
    if found.reason == "none":
        return None
    return Diagnostics(CacheMissReason(found.reason, found.lost_tokens))


FEATURE = Feature(
    for_tenants={
        create_message: inference(
            "Create a message", MessagesBody, MessageReply, max_tokens=32, messages=_HELLO
        ),
        count_message_tokens: Operation(
            "Count a prompt's tokens",
            CountTokensBody,
            {"model": "MODEL", "messages": _HELLO},
            reply=TokenCount,
        ),
    },
)
