"""The two routes of Messages."""

from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.body import decode
from kvgrove.api.context import HttpRequest, gateway_of, received_at_of, request_id_of, standing_of
from kvgrove.api.delivery import Origin, deliver
from kvgrove.api.messages.body import UNSUPPORTED, CountTokensBody, MessagesBody
from kvgrove.api.messages.reply import MessagesReply
from kvgrove.api.messages.shapes import TokenCount
from kvgrove.api.messages.translation import request_to_count, request_to_run
from kvgrove.api.receiving import declared_bytes, receive_body
from kvgrove.intake.limits import Limits
from kvgrove.intake.request import InferenceRequest


@post("/messages")
async def create_message(request: HttpRequest) -> ASGIApp:
    def translate(
        data: bytes, limits: Limits, origin: Origin
    ) -> tuple[InferenceRequest, MessagesReply]:
        body = decode(data, MessagesBody, UNSUPPORTED, limits)
        reply = MessagesReply(body, origin.request_id, lambda: None)
        return request_to_run(body, limits, origin.caller.terms), reply

    return deliver(request, translate)


@post("/messages/count_tokens", status_code=200)
async def count_message_tokens(request: HttpRequest) -> TokenCount:
    gateway = gateway_of(request)
    limits = gateway.limits
    size_bytes = declared_bytes(request, limits)
    with gateway.open(
        standing_of(request), request_id_of(request), received_at_of(request), size_bytes
    ) as ticket:
        async with ticket.interruptible():
            data = await receive_body(request, limits, ticket.upload.grow_to)
        ticket.body_read = True

        def translate() -> InferenceRequest:
            body = decode(data, CountTokensBody, UNSUPPORTED, limits)
            return request_to_count(body, limits, ticket.caller.terms)

        return TokenCount(await gateway.count_tokens(ticket, len(data), translate))
