"""The cache's state, settings and purges."""

from typing import Annotated

from litestar import delete, get, patch, post
from msgspec import UNSET, Meta, Struct, UnsetType

from kvgrove.api.admin.input import read_fields, read_query, read_struct, refuse_body, refuse_query
from kvgrove.api.http.context import CACHE, OPERATE, READ, HttpRequest, admin_of, caller_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.cache_admin.reports import CacheReport, OwnCache, cache_report, own_cache
from kvgrove.gateway.insight.explainer import Explainer
from kvgrove.gateway.peers import PeerQueries
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.state import ServerState
from kvgrove_tenants.cache.values import CacheChanges, IfVersion
from kvgrove_tenants.cache.versions import CacheVersion
from kvgrove_tenants.db.paging import Page, PageQuery
from kvgrove_tenants.directory.config import Count
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import TenantStore

# An empty name or a null is a script's slip, and must not widen a purge to everything.
_Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class Purged(Struct):
    purged_tokens: int


class CacheQuery(Struct, forbid_unknown_fields=True):
    tenant: _Name | UnsetType = UNSET


class Reversion(Struct, forbid_unknown_fields=True):
    version: Count
    if_version: IfVersion | None = None


class OwnPurge(Struct, forbid_unknown_fields=True):
    """A tenant's purge of one session or, without one, of all its cache."""

    session_id: _Name | UnsetType = UNSET


class AdminPurge(OwnPurge, forbid_unknown_fields=True):
    """An admin's purge of a session, of a tenant or, without one, of every tenant."""

    tenant: _Name | UnsetType = UNSET


@get("/cache", opt=READ)
async def retrieve_cache(request: HttpRequest) -> CacheReport:
    name = read_query(request, CacheQuery).tenant or ""
    report = await _report(request, name)
    if name and not report.tenants:
        raise Refusal(Cause.NOT_FOUND, f"There is no tenant named {shown(name)}.")
    return report


@patch("/cache", opt=OPERATE)
async def update_cache(request: HttpRequest) -> CacheReport:
    changes = await read_fields(request, CacheChanges)
    part(request, ServerState).check_loaded()  # a change that is refused must not be stored
    await part(request, TenantStore).cache.update(admin_of(request), changes)
    return await _report(request)


@get("/cache/versions", opt=READ)
async def list_cache_versions(request: HttpRequest) -> Page[CacheVersion]:
    return await part(request, TenantStore).cache.page(read_query(request, PageQuery))


@post("/cache/revert", opt=OPERATE, status_code=200)
async def revert_cache(request: HttpRequest) -> CacheReport:
    wanted = await read_struct(request, Reversion)
    part(request, ServerState).check_loaded()  # a change that is refused must not be stored
    await part(request, TenantStore).cache.revert(
        admin_of(request), wanted.version, wanted.if_version
    )
    return await _report(request)


@delete("/cache", opt=OPERATE, status_code=200)
async def delete_cache(request: HttpRequest) -> Purged:
    refuse_body(request)
    return await _purge(request, read_query(request, AdminPurge))


@post("/cache/purge", opt=OPERATE, status_code=200)
async def purge_cache(request: HttpRequest) -> Purged:
    return await _purge(request, await read_struct(request, AdminPurge))


@get("/cache", opt=CACHE)
async def retrieve_own_cache(request: HttpRequest) -> OwnCache:
    refuse_query(request)
    caller = caller_of(request)
    cache = part(request, CacheManager)
    context = cache.context_limit(caller)
    stats = await cache.stats(caller.tenant_id)
    explained = part(request, Explainer).report(caller.tenant_id)
    return own_cache(stats, caller.tenant_id, caller.config, context.tokens, explained)


@delete("/cache", opt=CACHE, status_code=200)
async def delete_own_cache(request: HttpRequest) -> Purged:
    refuse_body(request)
    return await purge_own(request, read_query(request, OwnPurge).session_id or "")


@post("/cache/purge", opt=CACHE, status_code=200)
async def purge_own_cache(request: HttpRequest) -> Purged:
    return await purge_own(request, (await read_struct(request, OwnPurge)).session_id or "")


async def purge_own(request: HttpRequest, session_id: str) -> Purged:
    part(request, ServerState).check_loaded()
    caller, peers = caller_of(request), part(request, PeerQueries)
    return Purged(await peers.purge(None, caller.tenant_id, caller.tenant_name, session_id))


async def purge_as_admin(request: HttpRequest, tenant_name: str, session_id: str) -> Purged:
    """Purge a tenant or its session. An empty name purges all tenants."""
    part(request, ServerState).check_loaded()
    tenant_id = await part(request, TenantStore).tenant_id(tenant_name) if tenant_name else None
    peers = part(request, PeerQueries)
    return Purged(await peers.purge(admin_of(request), tenant_id, tenant_name, session_id))


async def _report(request: HttpRequest, only_name: str = "") -> CacheReport:
    return await cache_report(
        part(request, CacheManager), part(request, TenantDirectory), only_name
    )


async def _purge(request: HttpRequest, wanted: AdminPurge) -> Purged:
    if wanted.session_id and not wanted.tenant:
        raise invalid("tenant", "is required with `session_id`")
    return await purge_as_admin(request, wanted.tenant or "", wanted.session_id or "")


FEATURE = Feature(
    for_tenants={
        retrieve_own_cache: Operation("Get the caller's use of the cache"),
        delete_own_cache: Operation("Purge the caller's cache, or a session", query=OwnPurge),
        purge_own_cache: Operation("Purge the caller's cache, or a session", OwnPurge),
    },
    for_admins={
        retrieve_cache: Operation("Get the KV pool's state and settings", query=CacheQuery),
        update_cache: Operation(
            "Change the policy and tenants' shares together; null resets a value",
            CacheChanges,
            {"policy": "elastic"},
        ),
        list_cache_versions: Operation("List changes to the cache's values", query=PageQuery),
        revert_cache: Operation("Go back to a version's values", Reversion, {"version": 0}),
        delete_cache: Operation("Purge a session, a tenant or all", query=AdminPurge),
        purge_cache: Operation("Purge a session, a tenant or all", AdminPurge),
    },
)
