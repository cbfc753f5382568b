"""The two routes of Messages."""

from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.body import decode
from kvgrove.api.context import HttpRequest
from kvgrove.api.delivery import Origin, deliver, deliver_count
from kvgrove.api.messages.body import UNSUPPORTED, CountTokensBody, MessagesBody
from kvgrove.api.messages.reply import PING, MessagesReply
from kvgrove.api.messages.shapes import TokenCount
from kvgrove.api.messages.translation import request_to_count, request_to_run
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

    return deliver(request, translate, keep_alive=PING)


@post("/messages/count_tokens")
async def count_message_tokens(request: HttpRequest) -> ASGIApp:
    def translate(data: bytes, limits: Limits, origin: Origin) -> InferenceRequest:
        body = decode(data, CountTokensBody, UNSUPPORTED, limits)
        return request_to_count(body, limits, origin.caller.terms)

    return deliver_count(request, translate, TokenCount)
