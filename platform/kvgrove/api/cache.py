"""The cache's state, settings and purges."""

from litestar import get
from msgspec import structs

from kvgrove.api import reply_shapes
from kvgrove.api.admin_input import refuse_query
from kvgrove.api.context import READ, HttpRequest, gateway_of
from kvgrove.api.feature import Feature
from kvgrove.api.operation import Operation
from kvgrove_radix.report import TenantReport


@get("/cache", opt=READ)
async def retrieve_cache(request: HttpRequest) -> dict[str, object]:
    refuse_query(request)
    gateway = gateway_of(request)
    stats = await gateway.stats()
    names = gateway.authenticator.directory.tenant_names()
    tenants = dict.fromkeys(names.values(), TenantReport())
    for tenant_id, pages in stats.tenants.items():
        if tenant_id in names:
            tenants[names[tenant_id]] = pages
    report = structs.asdict(stats)
    del report["query_id"]
    return {**report, "tenants": tenants}


FEATURE = Feature(
    for_admins=[retrieve_cache],
    operations={
        "retrieve_cache": Operation("Get the KV pool's state", reply=reply_shapes.CacheReport)
    },
)
