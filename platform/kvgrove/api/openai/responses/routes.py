"""The routes of Responses. What each loads from the store counts as a part of its body."""

import re
from functools import partial
from typing import Annotated, Literal

import msgspec
from litestar import delete, get, post
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from kvgrove.api.http.body import convert, not_supported
from kvgrove.api.http.context import INFERENCE, HttpRequest, caller_of, part, request_id_of
from kvgrove.api.http.exchange import Exchange, already_sent, open_exchange
from kvgrove.api.openai.responses.body import Draft, InputTokensBody, ResponseBody, read_draft
from kvgrove.api.openai.responses.items import Item, listed
from kvgrove.api.openai.responses.reply import ResponseReply
from kvgrove.api.openai.responses.shapes import (
    DeletedResponse,
    InputItems,
    InputTokens,
    ResponseObject,
)
from kvgrove.api.openai.responses.storage import Storage, delete_stored
from kvgrove.api.openai.responses.translation import neutral_request
from kvgrove.api.openapi.operation import Feature, Operation, inference
from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.preparation.validation import ServedNames
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.stream import OutputStream
from kvgrove_tenants.stored.responses.store import ResponseStore, within_caps


class InputItemsQuery(Struct, frozen=True):
    after: Annotated[str, Meta(description="The `last_id` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


@post("/responses", opt=INFERENCE)
async def create_response(request: HttpRequest) -> ASGIApp:
    async with open_exchange(request) as exchange:
        storage = _storage(request, exchange)
        stream, reply = await _submit(request, exchange, storage)
        conclude = partial(storage.keep, reply) if reply.response.store else None
        await exchange.send_reply(stream, reply, conclude=conclude)
    return already_sent


@post("/responses/input_tokens", opt=INFERENCE)
async def count_response_tokens(request: HttpRequest) -> ASGIApp:
    async with open_exchange(request) as exchange:
        storage = _storage(request, exchange)
        async with part(request, Metering).one_request(exchange.caller.ref) as rates:
            draft = await _read(exchange, InputTokensBody)
            draft.body.model = draft.body.model or part(request, ServedNames).listed[0]
            history = await storage.load_history(draft)
            counted = await exchange.run(
                lambda: neutral_request(draft, storage.all_items(draft, history))
            )
            tokens = await part(request, Gateway).count_tokens(exchange.caller, counted)
        await exchange.send_json(msgspec.json.encode(InputTokens(tokens)), rates)
    return already_sent


@get("/responses/{response_id:str}", opt=INFERENCE)
async def retrieve_response(request: HttpRequest) -> ASGIApp:
    if request.query_params.get("stream", "false").lower() != "false":
        raise not_supported("stream", "Streaming a stored response, a part of background mode,")
    async with open_exchange(request) as exchange:
        storage = _storage(request, exchange)
        sealed = await storage.load(request.path_params["response_id"], "reply")
        await exchange.send_json(await exchange.run(lambda: storage.open(sealed)))
    return already_sent


@get("/responses/{response_id:str}/input_items", opt=INFERENCE)
async def list_response_input_items(request: HttpRequest) -> ASGIApp:
    given = dict(request.query_params.items())
    if re.fullmatch(r"[0-9]{1,9}", given.get("limit", "")):
        given["limit"] = int(given["limit"])
    query = convert(given, InputItemsQuery, "")
    async with open_exchange(request) as exchange:
        storage = _storage(request, exchange)
        sealed = await storage.load(request.path_params["response_id"], "input")
        page = await exchange.run(lambda: _page(storage.open_items(sealed), query))
        await exchange.send_json(page)
    return already_sent


@delete("/responses/{response_id:str}", opt=INFERENCE, status_code=200)
async def delete_response(request: HttpRequest) -> DeletedResponse:
    """It opens no exchange, so that it works while a full disk makes the gateway refuse."""
    response_id, caller = request.path_params["response_id"], caller_of(request)
    await delete_stored(part(request, ResponseStore), caller, response_id, request_id_of(request))
    return DeletedResponse(response_id)


def _storage(request: HttpRequest, exchange: Exchange) -> Storage:
    store, threads = part(request, ResponseStore), part(request, ThreadPools)
    return Storage(exchange.caller, store, threads, exchange.limits)


async def _read(exchange: Exchange, shape: type[ResponseBody]) -> Draft:
    limits, config = exchange.limits, exchange.caller.on_arrival.config
    return await exchange.run(lambda: read_draft(exchange.take_body(), shape, limits, config))


async def _submit(
    request: HttpRequest, exchange: Exchange, storage: Storage
) -> tuple[OutputStream, ResponseReply]:
    """A function of its own, so that the body and the history are freed before the reply."""
    caller = exchange.caller
    await exchange.meter_large_body()
    draft = await _read(exchange, ResponseBody)
    history = await storage.load_history(draft)
    await exchange.meter_large_body()  # it may have become large with its history
    store = draft.body.store and within_caps(1, 1, caller.on_arrival.config)
    defaults = part(request, ServerState).fleet.info.sampling_defaults

    def translate() -> tuple[InferenceRequest, ResponseReply]:
        items = storage.all_items(draft, history)
        neutral = neutral_request(draft, items)
        reply = ResponseReply(draft, caller.request_id, defaults, store=store)
        if store:
            storage.seal_input(reply.response.id, [item for _, item in items])
        return neutral, reply

    neutral, reply = await exchange.run(translate)
    # Even a stream is kept whole, since its last event repeats all of the response.
    neutral = exchange.completed(neutral, whole_reply=True)
    return await part(request, Gateway).submit(caller, neutral), reply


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


FEATURE = Feature(
    for_tenants={
        create_response: inference(
            "Create a response", ResponseBody, ResponseObject, input="Hello", max_output_tokens=32
        ),
        count_response_tokens: Operation(
            "Count a response's input tokens",
            InputTokensBody,
            {"input": "Hello"},
            reply=InputTokens,
        ),
        retrieve_response: Operation("Read a stored response", reply=ResponseObject),
        list_response_input_items: Operation(
            "List a stored response's input, with its history",
            query=InputItemsQuery,
            reply=InputItems,
        ),
        delete_response: Operation("Delete a stored response", reply=DeletedResponse),
    },
)
