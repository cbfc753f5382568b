"""Purges, which the routes of both the cache and sessions ask for."""

from msgspec import Struct

from kvgrove.api.context import HttpRequest, admin_of, caller_of, gateway_of
from kvgrove.intake.gateway import Gateway


class Purged(Struct):
    purged_tokens: int


async def purge_own(request: HttpRequest, session_id: str) -> Purged:
    gateway, tenant_id = gateway_of(request), caller_of(request).tenant_id
    await _require_session(gateway, tenant_id, session_id, asker=tenant_id)
    name = caller_of(request).tenant_name
    await gateway.cache.tiers.record_purge(None, tenant_id, name, session_id)
    return Purged(await gateway.everywhere.purge(tenant_id, session_id, asker=tenant_id))


async def purge_as_admin(request: HttpRequest, tenant_name: str, session_id: str) -> Purged:
    """Without a name, it is of all tenants."""
    gateway = gateway_of(request)
    gateway.cache.require_worker()
    tenant_id = await gateway.store.tenant_id(tenant_name) if tenant_name else None
    if tenant_id:
        await _require_session(gateway, tenant_id, session_id)
    # The log comes first: while the database is down, no admin change goes unrecorded.
    await gateway.cache.tiers.record_purge(admin_of(request), tenant_id, tenant_name, session_id)
    return Purged(await gateway.everywhere.purge(tenant_id, session_id))


async def _require_session(
    gateway: Gateway, tenant_id: str, session_id: str, asker: str = ""
) -> None:
    """One that was persisted may be known only to a replica that is offline."""
    if session_id and not gateway.cache.tiers.persists(tenant_id):
        await gateway.everywhere.require_session(tenant_id, session_id, asker)
