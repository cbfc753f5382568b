"""What-if: the trace of recent traffic, and its replay under other settings."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any

import msgspec
from litestar import get, post
from litestar.response import Stream
from msgspec import UNSET, Meta, Struct, UnsetType, structs

from kvgrove.api.admin.input import read_fields, read_query
from kvgrove.api.admin.replicas import replica_named
from kvgrove.api.http.context import OPERATE, READ, HttpRequest, part
from kvgrove.api.http.receiving import until_disconnect
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.insight.what_if.simulator import Simulator
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove.gateway.state import ServerState
from kvgrove.simulation.answer import Question, Simulation
from kvgrove.simulation.traces.files import trace_lines
from kvgrove.simulation.traces.server import MOST_REPLICAS, MOST_TOKENS, Server
from kvgrove.simulation.traces.setting import PIN_LIMIT, UNLIMITED, Setting, TenantSetting
from kvgrove.simulation.traces.trace import Trace
from kvgrove_tenants.cache.values import SETTINGS, CacheChanges
from kvgrove_tenants.directory.config import TenantConfig
from kvgrove_tenants.directory.directory import TenantDirectory

_JSON_LINES = "application/x-ndjson"
_LINES_AT_ONCE = 256
_SERVER_FIELDS = ("replicas", "host_cache_tokens", "disk_cache_tokens")
_TIER_LIMIT = "cache_max_tier_tokens"


class SimulatedChanges(CacheChanges, kw_only=True, forbid_unknown_fields=True):
    """What `PATCH /admin/cache` takes, the server's sizes, and a replica to replay alone."""

    capacity_tokens: Annotated[int, Meta(ge=1, le=MOST_TOKENS)] | UnsetType | None = UNSET
    host_cache_tokens: Annotated[int, Meta(ge=0, le=MOST_TOKENS)] | UnsetType | None = UNSET
    disk_cache_tokens: Annotated[int, Meta(ge=0, le=MOST_TOKENS)] | UnsetType | None = UNSET
    replicas: Annotated[int, Meta(ge=1, le=MOST_REPLICAS)] | UnsetType | None = UNSET
    replica: str | UnsetType | None = UNSET


class TraceQuery(Struct, forbid_unknown_fields=True):
    replica: str = ""


@post("/cache/simulate", opt=READ, status_code=200)
async def simulate_cache(request: HttpRequest) -> Simulation:
    changes = await read_fields(request, SimulatedChanges)
    trace = await _trace(request, changes.get("replica"))
    pool_tokens = part(request, ServerState).fleet.info.capacity_tokens
    question = Question(
        capacity_tokens=changes.get("capacity_tokens") or pool_tokens,
        setting=_setting(request, changes),
        server=_server(request, trace.server, changes),
        ceiling=True,
        curve=True,
        recommendation=True,
    )
    answer = asyncio.create_task(part(request, Simulator).answer(trace, question))
    departure = asyncio.create_task(until_disconnect(request.receive))
    try:
        await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        departure.cancel()
        answer.cancel()
    if not answer.done():
        raise departure.result()
    report = answer.result()
    return structs.replace(report, notes=[*report.notes, *_notes(request, changes)])


@get("/cache/trace", opt=OPERATE)
async def export_trace(request: HttpRequest) -> Stream:
    lines = trace_lines(await _trace(request, read_query(request, TraceQuery).replica))
    # Litestar draws on a plain iterator in a thread.
    return Stream(
        iter(lambda: b"".join(islice(lines, _LINES_AT_ONCE)), b""), media_type=_JSON_LINES
    )


async def _trace(request: HttpRequest, name: str | None) -> Trace:
    """Of the named replica, or else of all the shared ones that decode."""
    fleet, directory = part(request, ServerState).fleet, part(request, TenantDirectory)
    replicas = [replica_named(fleet, name)] if name else fleet.shared
    replicas = [each for each in replicas if each.role != "prefill"] or replicas
    names = directory.tenant_names()
    names = {key: each for key, each in names.items() if fleet.is_home(replicas[0], key)}
    server = structs.replace(
        Server.of(replicas[0].settings, fleet.info),
        replicas=len(replicas),
        routing_policy=fleet.router.policy,
        cache_max_tier_tokens={
            names[key]: terms.max_tokens
            for key, terms in fleet.tier_terms.items()
            if key in names and terms.max_tokens is not None
        },
    )
    rules, recorder = part(request, CacheManager).rules, part(request, TraceRecorder)
    replica_names = {each.name for each in replicas}
    return await recorder.snapshot(names, rules, fleet.info.capacity_tokens, server, replica_names)


def _server(request: HttpRequest, server: Server, changes: dict[str, Any]) -> Server:
    """As the changes would make it."""
    limits = dict(server.cache_max_tier_tokens)
    for name, fields, plan in _changed_tenants(request, changes):
        if _TIER_LIMIT in fields:
            limits.pop(name, None)
            tokens = plan.get(_TIER_LIMIT) if fields[_TIER_LIMIT] is None else fields[_TIER_LIMIT]
            if isinstance(tokens, int):
                limits[name] = tokens
    sizes = {name: changes[name] for name in _SERVER_FIELDS if changes.get(name) is not None}
    return structs.replace(server, **sizes, cache_max_tier_tokens=limits)


def _changed_tenants(
    request: HttpRequest, changes: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any], Mapping[str, Any]]]:
    """Each one's name, its changes, and the values of its plan."""
    directory = part(request, TenantDirectory)
    ids = {name: tenant_id for tenant_id, name in directory.tenant_names().items()}
    for name, fields in changes.get("tenants", {}).items():
        if (values := directory.cache_values(ids.get(name, ""))) is None:
            raise Refusal(Cause.NOT_FOUND, f"There is no tenant named {shown(name)}.", "tenants")
        yield name, fields, values.plan


def _setting(request: HttpRequest, changes: dict[str, Any]) -> Setting:
    """With the values that its nulls would give."""
    startup = part(request, CacheManager).startup_settings
    pool = {
        name: startup[name] if value is None else value
        for name, value in changes.items()
        if name in SETTINGS
    }
    tenants: dict[str, dict[str, object]] = {}
    for name, fields, plan in _changed_tenants(request, changes):
        inherited = TenantConfig(**plan)
        tenants[name] = {}
        for field in fields.keys() & set(TenantSetting.__struct_fields__):
            value = getattr(inherited, field) if fields[field] is None else fields[field]
            is_default_pin_limit = field == PIN_LIMIT and field not in plan
            tenants[name][field] = (
                UNLIMITED if value is None and not is_default_pin_limit else value
            )
    return msgspec.convert({**pool, "tenants": tenants}, Setting)


def _notes(request: HttpRequest, changes: dict[str, Any]) -> Iterator[str]:
    fleet = part(request, ServerState).fleet
    if len(fleet.replicas) > 1 and (name := changes.get("replica")):
        yield f"This is the pool and traffic of the replica {name} alone."
    elif len(fleet.replicas) > len(fleet.shared):
        yield "This is the traffic of the shared replicas. `replica` chooses a dedicated one."
    if any(each.role == "prefill" for each in fleet.shared):
        yield "Prefill replicas were not simulated: each decode replica computes its own prompts."
    if not part(request, TraceRecorder).is_on:
        yield "The server keeps no trace: its --trace-mb is 0, or its prefix caching is off."
    if any("max_lease_seconds" in fields for fields in changes.get("tenants", {}).values()):
        yield "`max_lease_seconds` was not simulated: leases last as long as they really did."


FEATURE = Feature(
    for_admins={
        simulate_cache: Operation(
            "Replay recent traffic under other cache settings",
            SimulatedChanges,
            example={"policy": "adaptive"},
        ),
        export_trace: Operation(
            "Export the trace of recent traffic", query=TraceQuery, reply=str, text_type=_JSON_LINES
        ),
    },
)
