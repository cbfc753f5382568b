"""The routes of Responses. A ticket budgets the bytes that each loads."""

import re
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Literal

import msgspec
from litestar import delete, get, post
from litestar.types import ASGIApp
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvgrove.api.http.body import convert, not_supported
from kvgrove.api.http.context import HttpRequest, caller_of, gateway_of, request_id_of
from kvgrove.api.http.delivery import Exchange, exchange
from kvgrove.api.openai.responses.body import Draft, InputTokensBody, ResponseBody, read_draft
from kvgrove.api.openai.responses.items import Item, listed
from kvgrove.api.openai.responses.reply import ResponseReply
from kvgrove.api.openai.responses.shapes import DeletedResponse, InputItems, InputTokens
from kvgrove.api.openai.responses.storage import Storage, delete_stored
from kvgrove.api.openai.responses.translation import neutral_request
from kvgrove.gateway.admission.request_metering import metered_refusal
from kvgrove.gateway.generation import Generation
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove_tenants.stored.responses.store import within_caps


class InputItemsQuery(Struct, frozen=True):
    after: Annotated[str, Meta(description="The `last_id` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


@post("/responses")
async def create_response(request: HttpRequest) -> ASGIApp:
    async def handle(call: Exchange) -> None:
        storage = Storage(call)
        generation, reply = await _admit(call, storage)
        conclude = partial(storage.keep, reply) if reply.response.store else None
        await call.answer(generation, reply, conclude=conclude)

    return exchange(request, handle)


@post("/responses/input_tokens")
async def count_response_tokens(request: HttpRequest) -> ASGIApp:
    async def handle(call: Exchange) -> None:
        storage = Storage(call)
        async with call.metered():
            draft = await _read(call, InputTokensBody)
            draft.body.model = draft.body.model or call.gateway.names.listed[0]
            history = await storage.load_history(draft)
            tokens = await call.count_tokens(
                lambda: neutral_request(draft, storage.all_items(draft, history))
            )
        await call.answer_json(msgspec.json.encode(InputTokens(tokens)))

    return exchange(request, handle)


@get("/responses/{response_id:str}")
async def retrieve_response(request: HttpRequest) -> ASGIApp:
    if request.query_params.get("stream", "false").lower() != "false":
        raise not_supported("stream", "Streaming a stored response, a part of background mode,")

    async def handle(call: Exchange) -> None:
        storage = Storage(call)
        part = await storage.load(request.path_params["response_id"], "reply")
        await call.answer_json(await call.in_lane(lambda: storage.open(part)))

    return exchange(request, handle)


@get("/responses/{response_id:str}/input_items")
async def list_response_input_items(request: HttpRequest) -> ASGIApp:
    given = dict(request.query_params.items())
    if re.fullmatch(r"[0-9]{1,9}", given.get("limit", "")):
        given["limit"] = int(given["limit"])
    query = convert(given, InputItemsQuery, "")

    async def handle(call: Exchange) -> None:
        storage = Storage(call)
        part = await storage.load(request.path_params["response_id"], "input")
        await call.answer_json(await call.in_lane(lambda: _page(storage.open_items(part), query)))

    return exchange(request, handle)


@delete("/responses/{response_id:str}", status_code=200)
async def delete_response(request: HttpRequest) -> DeletedResponse:
    """It takes no ticket, so that it works while a full disk makes the server refuse requests."""
    response_id, tenant_id = request.path_params["response_id"], caller_of(request).tenant_id
    await delete_stored(gateway_of(request), tenant_id, response_id, request_id_of(request))
    return DeletedResponse(response_id)


async def _read(call: Exchange, shape: type[ResponseBody]) -> Draft:
    limits, terms = call.gateway.limits, call.ticket.caller.terms
    return await call.in_lane(lambda: read_draft(call.take_body(), shape, limits, terms))


async def _admit(call: Exchange, storage: Storage) -> tuple[Generation, ResponseReply]:
    """A function of its own, so that the body and the history are freed before the reply."""
    gateway = call.gateway
    is_large = call.size_bytes > gateway.limits.small_body_bytes
    async with metered_refusal(gateway.quotas, call.ticket.standing) if is_large else nullcontext():
        draft = await _read(call, ResponseBody)
    history = await storage.load_history(draft)
    store = draft.body.store and within_caps(1, 1, call.ticket.caller.terms)
    defaults = gateway.fleet.info.sampling_defaults

    def translate() -> tuple[InferenceRequest, ResponseReply]:
        items = storage.all_items(draft, history)
        # A stream's last event repeats all of the response.
        request = replace(neutral_request(draft, items), whole_reply=True)
        reply = ResponseReply(draft, call.ticket.id, defaults, store=store)
        if store:
            storage.seal_input(reply.response.id, [item for _, item in items])
        return request, reply

    return await call.admit(translate)


def _page(items: list[Item], query: InputItemsQuery) -> bytes:
    if query.order == "desc":
        items.reverse()
    if query.after:
        item_ids = [item.id for item in items]
        if query.after not in item_ids:
            raise invalid("after", f"is {shown(query.after)}, which is no input item's id")
        items = items[item_ids.index(query.after) + 1 :]
    data = [listed(item) for item in items[: query.limit]]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    has_more = len(items) > query.limit
    page = InputItems(data=data, first_id=first_id, last_id=last_id, has_more=has_more)
    return msgspec.json.encode(page)
