"""The operator's routes."""

from dataclasses import asdict

from litestar import get, post
from msgspec import Struct, structs

from kvgrove.api.body import read_body
from kvgrove.api.context import HttpRequest, gateway_of
from kvgrove.intake.refusal import Cause, Refusal, shown
from kvgrove.protocol import TenantCacheStats


# A setting that was ignored would leave the operator believing that it holds.
class NewTenant(Struct, forbid_unknown_fields=True):
    name: str


@post("/tenants", response_headers={"cache-control": "no-store"})
async def create_tenant(request: HttpRequest) -> dict[str, object]:
    body = await read_body(request, NewTenant, {})
    tenant, api_key = await gateway_of(request).store.create_tenant(body.name)
    return {**asdict(tenant), "api_key": api_key}


@get("/tenants")
async def list_tenants(request: HttpRequest) -> dict[str, object]:
    return {"object": "list", "data": await gateway_of(request).store.tenants()}


@get("/tenants/{name:str}")
async def retrieve_tenant(request: HttpRequest) -> dict[str, object]:
    name = request.path_params["name"]
    tenant = await gateway_of(request).store.tenant(name)
    if tenant is None:
        raise Refusal(Cause.NOT_FOUND, f"There is no tenant named {shown(name)}.", "name")
    return asdict(tenant)


@get("/cache")
async def retrieve_cache(request: HttpRequest) -> dict[str, object]:
    gateway = gateway_of(request)
    tenants = await gateway.store.tenants()
    stats = await gateway.stats()
    nothing = TenantCacheStats(cached_tokens=0, held_tokens=0)
    report = structs.asdict(stats)
    del report["query_id"]
    report["tenants"] = {tenant.name: stats.tenants.get(tenant.id, nothing) for tenant in tenants}
    return report
