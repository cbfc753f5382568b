"""Warmup scripts: the operator's, and a tenant's own."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

import msgspec
from litestar import Response, delete, get, post
from litestar.response import Stream
from msgspec import Meta, Struct

from kvgrove.api.admin.input import read_query, refuse_query
from kvgrove.api.http.body import without_lone_surrogates
from kvgrove.api.http.context import (
    CACHE,
    CACHE_AND_INFERENCE,
    OPERATE,
    READ,
    HttpRequest,
    admin_of,
    caller_of,
    caller_ref_of,
    part,
    received_at_of,
    request_id_of,
)
from kvgrove.api.http.errors import error_response
from kvgrove.api.http.json_size import check_json_size
from kvgrove.api.http.receiving import declared_bytes, receive_body
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.errors import StartError
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.jobs.warmup.manager import WarmupManager
from kvgrove.gateway.jobs.warmup.script import (
    MAX_OPERATOR_BYTES,
    MAX_TENANT_BYTES,
    WarmupScript,
    checked_script,
)
from kvgrove.gateway.jobs.warmup.state import ScriptState
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import ServerState
from kvgrove.system.tomlfile import as_text, parse_toml
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.stored.warmups import ScriptKey


class WarmupList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ScriptState]


class RunQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    stream: Annotated[bool, Meta(description="Send progress as server-sent events.")] = False


class OwnerQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tenant: Annotated[str, Meta(description="This tenant's own scripts, not the operator's.")] = ""


@post("/warmup", opt=OPERATE)
async def run_warmup(request: HttpRequest) -> Response[Any]:
    query = read_query(request, RunQuery)
    part(request, Gateway).check_health()
    script = await _receive(request, "", lambda _: None)
    return await _run(request, script, admin_of(request), query)


@get("/warmup", opt=READ)
async def list_warmups(request: HttpRequest) -> WarmupList:
    return WarmupList(data=await part(request, WarmupManager).states(await _owner_id(request)))


@get("/warmup/{name:str}", opt=READ)
async def retrieve_warmup(request: HttpRequest) -> ScriptState:
    key = ScriptKey(await _owner_id(request), request.path_params["name"])
    return await part(request, WarmupManager).state(key)


@delete("/warmup/{name:str}", opt=OPERATE)
async def delete_warmup(request: HttpRequest) -> None:
    key = ScriptKey(await _owner_id(request), request.path_params["name"])
    part(request, ServerState).check_serving()
    await part(request, WarmupManager).delete(key, admin_of(request))


@post("/warmup", opt=CACHE_AND_INFERENCE)
async def run_own_warmup(request: HttpRequest) -> Response[Any]:
    query = read_query(request, RunQuery)
    ref = caller_ref_of(request)
    size_bytes = declared_bytes(request, part(request, Limits))
    _check_size(size_bytes, MAX_TENANT_BYTES)
    gateway = part(request, Gateway)
    async with (
        gateway.open(ref, request_id_of(request), received_at_of(request), size_bytes) as caller,
        caller.interruptible(),
    ):
        await gateway.begin_costly_work(caller)
        script = await _receive(request, caller.tenant_id, caller.hold_body)
    return await _run(request, script, ref, query)


@get("/warmup", opt=CACHE)
async def list_own_warmups(request: HttpRequest) -> WarmupList:
    refuse_query(request)
    tenant_id = caller_of(request).tenant_id
    return WarmupList(data=await part(request, WarmupManager).states(tenant_id))


@get("/warmup/{name:str}", opt=CACHE)
async def retrieve_own_warmup(request: HttpRequest) -> ScriptState:
    return await part(request, WarmupManager).state(_own_key(request))


@delete("/warmup/{name:str}", opt=CACHE)
async def delete_own_warmup(request: HttpRequest) -> None:
    part(request, ServerState).check_serving()
    await part(request, WarmupManager).delete(_own_key(request), None)


async def _owner_id(request: HttpRequest) -> str:
    tenant = read_query(request, OwnerQuery).tenant
    if "tenant" not in request.query_params:
        return ""
    return await part(request, TenantStore).tenant_id(tenant)


def _own_key(request: HttpRequest) -> ScriptKey:
    refuse_query(request)
    return ScriptKey(caller_of(request).tenant_id, request.path_params["name"])


async def _receive(
    request: HttpRequest, owner_id: str, on_growth: Callable[[int], object]
) -> WarmupScript:
    limits = part(request, Limits)
    most_bytes = MAX_TENANT_BYTES if owner_id else MAX_OPERATOR_BYTES

    def grow(size_bytes: int) -> None:
        _check_size(size_bytes, most_bytes)
        on_growth(size_bytes)

    _check_size(declared_bytes(request, limits), most_bytes)
    data = await receive_body(request, limits, grow)
    pool = part(request, ThreadPools).for_body(len(data))
    return await pool.run(
        owner_id, lambda: checked_script(_fields(data, limits), by_operator=not owner_id)
    )


def _check_size(size_bytes: int, most_bytes: int) -> None:
    if size_bytes > most_bytes:
        problem = f"The script has at least {size_bytes} bytes; the limit is {most_bytes}."
        raise Refusal(Cause.BODY_TOO_LARGE, problem)


def _fields(data: bytes, limits: Limits) -> dict[str, Any]:
    """The first character tells JSON from TOML. `curl --data-binary` would mislabel both."""
    try:
        if not (text := as_text(data, "The request body")).lstrip().startswith("{"):
            return parse_toml(data, "The request body")
        check_json_size(text.encode(), limits)
        return dict(json.loads(without_lone_surrogates(text.encode())))
    except StartError as error:
        raise Refusal(Cause.INVALID_VALUE, str(error)) from None
    except ValueError as error:
        raise Refusal(Cause.INVALID_JSON, f"The request body is not valid JSON: {error}.") from None


async def _run(
    request: HttpRequest, script: WarmupScript, sender: Admin | CallerRef, query: RunQuery
) -> Response[Any]:
    # At most three for each prompt, so a reader that stalls costs little.
    news: asyncio.Queue[bytes | None] = asyncio.Queue()
    task = part(request, WarmupManager).put(
        script, sender, lambda prompt: news.put_nowait(msgspec.json.encode(prompt))
    )
    if not query.stream:
        await asyncio.wait([task])
        return Response(_result(task), status_code=200)
    task.add_done_callback(lambda _: news.put_nowait(None))
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    events = _events(request, news, task)
    return Stream(events, status_code=200, media_type="text/event-stream", headers=headers)


async def _events(
    request: HttpRequest, news: asyncio.Queue[bytes | None], task: asyncio.Task[ScriptState]
) -> AsyncIterator[bytes]:
    while True:
        try:
            data = await asyncio.wait_for(news.get(), part(request, Limits).keep_alive_seconds)
        except TimeoutError:
            yield b": keep-alive\n\n"
            continue
        if data is None:
            break
        yield b"data: %b\n\n" % data
    try:
        last = msgspec.json.encode(_result(task))
    except Exception as error:
        last = error_response(request, error).content
    yield b"data: %b\n\n" % last


def _result(task: asyncio.Task[ScriptState]) -> ScriptState:
    if task.cancelled():
        raise Refusal(Cause.DRAINING, "The server shut down before the script had run.")
    return task.result()


def _running(summary: str, **audience: object) -> Operation:
    example: dict[str, object] = {
        "name": "support",
        "prompts": [{**audience, "system": "You answer questions about parcels."}],
    }
    return Operation(
        summary, WarmupScript, example, RunQuery, reply=ScriptState, text_type="text/event-stream"
    )


FEATURE = Feature(
    for_tenants={
        run_own_warmup: _running("Run and store a warmup script of your own, in JSON or TOML"),
        list_own_warmups: Operation("List your warmup scripts"),
        retrieve_own_warmup: Operation("Get the state of one of your warmup scripts"),
        delete_own_warmup: Operation("Delete one of your warmup scripts, and end its pins"),
    },
    for_admins={
        run_warmup: _running("Run and store a warmup script, in JSON or TOML", publish=True),
        list_warmups: Operation("List warmup scripts", query=OwnerQuery),
        retrieve_warmup: Operation("Get a warmup script's state", query=OwnerQuery),
        delete_warmup: Operation("Delete a warmup script, and end its pins", query=OwnerQuery),
    },
)
