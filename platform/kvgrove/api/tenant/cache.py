"""The cache's state, settings and purges."""

from typing import Annotated

from litestar import delete, get, patch, post
from msgspec import UNSET, Meta, Struct, UnsetType

from kvgrove.api.admin.input import read_fields, read_query, read_struct, refuse_body, refuse_query
from kvgrove.api.http.context import OPERATE, READ, HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.api.openapi.feature import Feature
from kvgrove.api.openapi.operation import Operation
from kvgrove.api.tenant.purging import Purged, purge_as_admin, purge_own
from kvgrove.gateway.cache_admin.reports import CacheReport, OwnCache, cache_report, own_cache
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.service import Gateway
from kvgrove_tenants.cache.values import CacheChanges, IfVersion
from kvgrove_tenants.cache.versions import CacheVersion
from kvgrove_tenants.db.paging import Page, PageQuery
from kvgrove_tenants.directory.terms import Count

# An empty name or a null is a script's slip, and must not widen a purge to everything.
_Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class CacheQuery(Struct, forbid_unknown_fields=True):
    tenant: _Name | UnsetType = UNSET


class Reversion(Struct, forbid_unknown_fields=True):
    version: Count
    if_version: IfVersion | None = None


class OwnPurge(Struct, forbid_unknown_fields=True):
    """Without a session, all of the tenant's cache goes."""

    session_id: _Name | UnsetType = UNSET


class AdminPurge(OwnPurge, forbid_unknown_fields=True):
    """Without a tenant, every tenant's cache goes."""

    tenant: _Name | UnsetType = UNSET


@get("/cache", opt=READ)
async def retrieve_cache(request: HttpRequest) -> CacheReport:
    name = read_query(request, CacheQuery).tenant or ""
    report = await _report(gateway_of(request), name)
    if name and not report.tenants:
        raise Refusal(Cause.NOT_FOUND, f"There is no tenant named {shown(name)}.")
    return report


@patch("/cache", opt=OPERATE)
async def update_cache(request: HttpRequest) -> CacheReport:
    changes, gateway = await read_fields(request, CacheChanges), gateway_of(request)
    gateway.cache.require_worker()
    await gateway.store.cache.update(admin_of(request), changes)
    return await _report(gateway)


@get("/cache/versions", opt=READ)
async def list_cache_versions(request: HttpRequest) -> Page[CacheVersion]:
    return await gateway_of(request).store.cache.page(read_query(request, PageQuery))


@post("/cache/revert", opt=OPERATE, status_code=200)
async def revert_cache(request: HttpRequest) -> CacheReport:
    wanted, gateway = await read_struct(request, Reversion), gateway_of(request)
    gateway.cache.require_worker()
    await gateway.store.cache.revert(admin_of(request), wanted.version, wanted.if_version)
    return await _report(gateway)


@delete("/cache", opt=OPERATE, status_code=200)
async def delete_cache(request: HttpRequest) -> Purged:
    refuse_body(request)
    return await _purge(request, read_query(request, AdminPurge))


@post("/cache/purge", opt=OPERATE, status_code=200)
async def purge_cache(request: HttpRequest) -> Purged:
    return await _purge(request, await read_struct(request, AdminPurge))


@get("/cache")
async def retrieve_own_cache(request: HttpRequest) -> OwnCache:
    refuse_query(request)
    gateway, caller = gateway_of(request), caller_of(request)
    context = gateway.cache.context_limit(caller)
    stats = await gateway.cache.stats(caller.tenant_id)
    explained = gateway.explainer.report(caller.tenant_id)
    return own_cache(stats, caller.tenant_id, caller.terms, context.tokens, explained)


@delete("/cache", status_code=200)
async def delete_own_cache(request: HttpRequest) -> Purged:
    refuse_body(request)
    return await purge_own(request, read_query(request, OwnPurge).session_id or "")


@post("/cache/purge", status_code=200)
async def purge_own_cache(request: HttpRequest) -> Purged:
    return await purge_own(request, (await read_struct(request, OwnPurge)).session_id or "")


async def _report(gateway: Gateway, only_name: str = "") -> CacheReport:
    return await cache_report(gateway.cache, gateway.authenticator.directory, only_name)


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
