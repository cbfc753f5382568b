"""The operator's view of the cache and of the audit log."""

from litestar import get
from msgspec import structs

from kvgrove.api.admin_input import read_query, refuse_query
from kvgrove.api.context import READ, HttpRequest, gateway_of
from kvgrove.protocol import TenantCacheStats
from kvgrove_tenants.audit import AuditEntry, AuditQuery
from kvgrove_tenants.paging import Page


@get("/audit", opt=READ)
async def list_audit_entries(request: HttpRequest) -> Page[AuditEntry]:
    return await gateway_of(request).store.log.page(read_query(request, AuditQuery))


@get("/cache", opt=READ)
async def retrieve_cache(request: HttpRequest) -> dict[str, object]:
    refuse_query(request)
    gateway = gateway_of(request)
    stats = await gateway.stats()
    names = gateway.authenticator.directory.tenant_names()
    tenants = dict.fromkeys(names.values(), TenantCacheStats(cached_tokens=0, held_tokens=0))
    for tenant_id, pages in stats.tenants.items():
        # A deleted tenant's pages stay until they are evicted. No name has a slash.
        tenants[names.get(tenant_id, f"deleted/{tenant_id}")] = pages
    report = structs.asdict(stats)
    del report["query_id"]
    return {**report, "tenants": tenants}
