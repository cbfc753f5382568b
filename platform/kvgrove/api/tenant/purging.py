"""Purges, which the routes of both the cache and sessions ask for."""

from msgspec import Struct

from kvgrove.api.http.context import HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.gateway.service import Gateway
from kvgrove_tenants.directory.callers import Admin


class Purged(Struct):
    purged_tokens: int


async def purge_own(request: HttpRequest, session_id: str) -> Purged:
    gateway, caller = gateway_of(request), caller_of(request)
    gateway.cache.require_worker()
    return await _purge(gateway, None, caller.tenant_id, caller.tenant_name, session_id)


async def purge_as_admin(request: HttpRequest, tenant_name: str, session_id: str) -> Purged:
    """Without a name, it is of all tenants."""
    gateway = gateway_of(request)
    gateway.cache.require_worker()
    tenant_id = await gateway.store.tenant_id(tenant_name) if tenant_name else None
    return await _purge(gateway, admin_of(request), tenant_id, tenant_name, session_id)


async def _purge(
    gateway: Gateway, admin: Admin | None, tenant_id: str | None, tenant_name: str, session_id: str
) -> Purged:
    """Record the purge, and then wait until every running gateway has followed it."""
    asker = (tenant_id or "") if admin is None else ""
    # A session that was persisted may be known only to a replica that is offline.
    if tenant_id and session_id and not gateway.cache.tiers.persists(tenant_id):
        await gateway.everywhere.require_session(tenant_id, session_id, asker)
    is_alone = not gateway.peers.roster.others
    await gateway.cache.purges.purge(admin, tenant_id, tenant_name, session_id, is_alone=is_alone)
    return Purged(await gateway.everywhere.purged_tokens(tenant_id, session_id, asker))
