"""What an admin looks at: recent traffic, the cache's tree, misses and the audit log."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Annotated, get_args

from litestar import get
from msgspec import UNSET, Meta, Struct, UnsetType, structs

from kvgrove.api.admin.input import read_query
from kvgrove.api.http.context import READ, HttpRequest, admin_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.cache_admin.reports import DELETED
from kvgrove.gateway.insight.explainer import Explainer
from kvgrove.gateway.insight.metrics import PUBLISHED
from kvgrove.gateway.insight.miss_report import MissReport
from kvgrove.gateway.insight.recent import KEPT_SECONDS, SLOT_SECONDS, TrafficReport, traffic_report
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.tracker import RequestTracker, Stage
from kvgrove.protocol import Outlined, OutlineQuery
from kvgrove_radix.outline import Outline, side_by_side
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.db.audit import AuditEntry, AuditQuery
from kvgrove_tenants.db.paging import Page
from kvgrove_tenants.directory.admin_keys import SCOPES
from kvgrove_tenants.directory.callers import AdminScope
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import TenantStore

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_Window = Annotated[int, Meta(ge=SLOT_SECONDS, le=KEPT_SECONDS, multiple_of=SLOT_SECONDS)]


class OverviewQuery(Struct, forbid_unknown_fields=True):
    window_seconds: _Window = KEPT_SECONDS
    tenant: _Name | UnsetType = UNSET


class TreeQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=0, le=2000, description="The most nodes to list.")] = 500
    tenant: _Name | UnsetType = UNSET


class Overview(TrafficReport, frozen=True, kw_only=True):
    window_seconds: int
    open_requests: dict[Stage, int]


class Holder(Struct):
    name: str
    scopes: list[AdminScope]


@get("/overview", opt=READ)
async def retrieve_overview(request: HttpRequest) -> Overview:
    query = read_query(request, OverviewQuery)
    names = part(request, TenantDirectory).tenant_names()
    only_id = _id_of(query.tenant, names)
    stages = Counter(
        caller.stage
        for caller in part(request, RequestTracker).callers.values()
        if not caller.ended and only_id in (None, caller.tenant_id)
    )
    window = part(request, Telemetry).recent.window(query.window_seconds)
    return Overview(
        **structs.asdict(await asyncio.to_thread(traffic_report, window, names, only_id)),
        window_seconds=query.window_seconds,
        open_requests={stage: stages[stage] for stage in get_args(Stage)},
    )


@get("/cache/tree", opt=READ)
async def retrieve_cache_tree(request: HttpRequest) -> Outline:
    query = read_query(request, TreeQuery)
    names = {**part(request, TenantDirectory).tenant_names(), OPERATOR.tenant_id: PUBLISHED}
    fleet, only_id = part(request, ServerState).fleet, _id_of(query.tenant, names)
    most_nodes = query.limit // len(fleet.replicas)
    answers = await fleet.ask(lambda id_: OutlineQuery(id_, only_id, most_nodes), Outlined)
    size = fleet.info.capacity_tokens
    empty = Outline(capacity_tokens=size, free_tokens=size, owners=[], other_tokens=0)
    down = [empty] * (len(fleet.replicas) - len(answers))
    found = side_by_side([*(answer.outline for answer in answers), *down])
    named = [replace(owner, tenant=names.get(owner.tenant, DELETED)) for owner in found.owners]
    return replace(found, owners=named)


@get("/tenants/{name:str}/misses", opt=READ)
async def retrieve_tenant_misses(request: HttpRequest) -> MissReport:
    tenant_id = await part(request, TenantStore).tenant_id(request.path_params["name"])
    return part(request, Explainer).report(tenant_id)


@get("/audit", opt=READ)
async def list_audit_entries(request: HttpRequest) -> Page[AuditEntry]:
    return await part(request, TenantStore).log.page(read_query(request, AuditQuery))


@get("/me", opt=READ)
async def retrieve_own_admin_key(request: HttpRequest) -> Holder:
    admin = admin_of(request)
    return Holder(admin.name, [scope for scope in SCOPES if scope in admin.scopes])


def _id_of(name: str | UnsetType, names: dict[str, str]) -> str | None:
    if name is UNSET:
        return None
    for tenant_id, each in names.items():
        if each == name:
            return tenant_id
    raise Refusal(Cause.NOT_FOUND, f"There is no tenant named {shown(name)}.")


FEATURE = Feature(
    for_admins={
        retrieve_overview: Operation("Get the last minutes of traffic", query=OverviewQuery),
        retrieve_cache_tree: Operation("Get an outline of the cache's tree", query=TreeQuery),
        retrieve_tenant_misses: Operation("Get the causes of a tenant's misses, with remedies"),
        list_audit_entries: Operation("List admin changes, newest first", query=AuditQuery),
        retrieve_own_admin_key: Operation("Get the name and scopes of the calling key"),
    },
)
