"""A tenant's sessions."""

from urllib.parse import unquote

from litestar import delete, get, patch
from msgspec import Struct

from kvgrove.api.admin.input import read_query, read_struct, refuse_query
from kvgrove.api.http.context import CACHE, OPERATE, READ, HttpRequest, caller_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.api.tenant.cache import Purged, purge_as_admin, purge_own
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.refusal import Cause, Refusal, invalid
from kvgrove_radix.report import SessionReport
from kvgrove_tenants.db.paging import Page, PageQuery, page_of
from kvgrove_tenants.directory.config import Seconds
from kvgrove_tenants.directory.store import TenantStore

_OWN = "/sessions/{session_id:path}"
_OF_TENANT = "/tenants/{name:str}/sessions"


class Extension(Struct, forbid_unknown_fields=True):
    """How long the session lasts from now. The default is the tenant's `session_ttl_seconds`."""

    ttl_seconds: Seconds | None = None


@get("/sessions", opt=CACHE)
async def list_sessions(request: HttpRequest) -> Page[SessionReport]:
    return await _page(request, caller_of(request).tenant_id, read_query(request, PageQuery))


@get(_OWN, opt=CACHE)
async def retrieve_session(request: HttpRequest) -> SessionReport:
    refuse_query(request)
    cache = part(request, CacheManager)
    return await cache.session(caller_of(request).tenant_id, _session_id(request, 2))


@patch(_OWN, opt=CACHE)
async def extend_session(request: HttpRequest) -> SessionReport:
    seconds, caller = (await read_struct(request, Extension)).ttl_seconds, caller_of(request)
    most_seconds = max(caller.config.max_lease_seconds, caller.config.session_ttl_seconds)
    if seconds is not None and seconds > most_seconds:
        raise invalid(
            "ttl_seconds",
            f"is {seconds:.10g}, and this tenant's `max_lease_seconds` and `session_ttl_seconds` "
            f"allow at most {most_seconds:.10g}",
        )
    session_id = _session_id(request, 2)
    session = await part(request, CacheManager).extend_session(
        caller.tenant_id, session_id, seconds
    )
    part(request, TraceRecorder).extended(caller.tenant_id, session_id, seconds)
    return session


@delete(_OWN, opt=CACHE, status_code=200)
async def close_session(request: HttpRequest) -> Purged:
    refuse_query(request)
    return await purge_own(request, _session_id(request, 2))


@get(_OF_TENANT, opt=READ)
async def list_tenant_sessions(request: HttpRequest) -> Page[SessionReport]:
    query = read_query(request, PageQuery)
    tenant_id = await part(request, TenantStore).tenant_id(request.path_params["name"])
    return await _page(request, tenant_id, query)


@delete(_OF_TENANT + "/{session_id:path}", opt=OPERATE, status_code=200)
async def close_tenant_session(request: HttpRequest) -> Purged:
    return await purge_as_admin(request, request.path_params["name"], _session_id(request, 4))


async def _page(request: HttpRequest, tenant_id: str, query: PageQuery) -> Page[SessionReport]:
    after_id = query.after(is_key=bool)
    sessions = await part(request, CacheManager).sessions(tenant_id, after_id, query.limit + 1)
    return page_of(sessions, query, lambda session: session.id)


def _session_id(request: HttpRequest, segments_before: int) -> str:
    """The router tidies slashes and spaces, which an id must keep."""
    rest = request.scope["raw_path"]
    for _ in range(segments_before):
        rest = rest.lstrip(b"/").partition(b"/")[2]
    if not rest:
        raise Refusal(Cause.NOT_FOUND, "The slashes before a session's id cannot be escaped.")
    return unquote(rest)


FEATURE = Feature(
    for_tenants={
        list_sessions: Operation("List the caller's sessions", query=PageQuery),
        retrieve_session: Operation("Get a session"),
        extend_session: Operation("Extend a session", Extension, {"ttl_seconds": 3600}),
        close_session: Operation("Close a session, and free what only it has used"),
    },
    for_admins={
        list_tenant_sessions: Operation("List a tenant's sessions", query=PageQuery),
        close_tenant_session: Operation("Close a tenant's session"),
    },
)
