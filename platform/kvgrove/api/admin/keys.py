"""The operator's routes for tenants' keys and for admin keys."""

from typing import Annotated

from litestar import delete, get, patch, post
from msgspec import Meta, Struct

from kvgrove.api.admin.deferred import MAY_DEFER
from kvgrove.api.admin.input import read_query, read_struct
from kvgrove.api.http.context import PROVISION, READ, HttpRequest, admin_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.authentication import Authenticator
from kvgrove_tenants.db.paging import Page, PageQuery
from kvgrove_tenants.directory.admin_keys import AdminKey, CreatedAdminKey, NewAdminKey
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.directory.tenant_keys import CreatedKey, Key, KeyChanges, NewKey, Rotation


class RevokeQuery(Struct):
    force: Annotated[bool, Meta(description="Revoke even the last key with every scope.")] = False


@post("/tenants/{name:str}/keys", opt=PROVISION)
async def create_key(request: HttpRequest) -> CreatedKey:
    new = await read_struct(request, NewKey)
    keys = part(request, TenantStore).keys
    return await keys.create(admin_of(request), request.path_params["name"], new)


@get("/tenants/{name:str}/keys", opt=READ)
async def list_keys(request: HttpRequest) -> Page[Key]:
    query = read_query(request, PageQuery)
    revocations = part(request, Authenticator).revocations
    return await revocations.list_keys(request.path_params["name"], query)


@patch("/tenants/{name:str}/keys/{key_id:str}", opt=PROVISION)
async def update_key(request: HttpRequest) -> Key:
    changes = await read_struct(request, KeyChanges)
    return await part(request, TenantStore).keys.update(admin_of(request), *_key(request), changes)


@post("/tenants/{name:str}/keys/{key_id:str}/rotate", opt=PROVISION, status_code=200)
async def rotate_key(request: HttpRequest) -> CreatedKey:
    rotation = await read_struct(request, Rotation)
    return await part(request, TenantStore).keys.rotate(admin_of(request), *_key(request), rotation)


@delete("/tenants/{name:str}/keys/{key_id:str}", opt=PROVISION, exception_handlers=MAY_DEFER)
async def revoke_key(request: HttpRequest) -> None:
    revocations = part(request, Authenticator).revocations
    await revocations.revoke_key(admin_of(request), *_key(request))


@post("/keys", opt=PROVISION)
async def create_admin_key(request: HttpRequest) -> CreatedAdminKey:
    new = await read_struct(request, NewAdminKey)
    return await part(request, TenantStore).admin_keys.create(admin_of(request), new)


@get("/keys", opt=READ)
async def list_admin_keys(request: HttpRequest) -> Page[AdminKey]:
    return await part(request, TenantStore).admin_keys.page(read_query(request, PageQuery))


@delete("/keys/{name:str}", opt=PROVISION, exception_handlers=MAY_DEFER)
async def revoke_admin_key(request: HttpRequest) -> None:
    authenticator = part(request, Authenticator)
    even_last = read_query(request, RevokeQuery).force or authenticator.has_supplied_key
    name = request.path_params["name"]
    await authenticator.revocations.revoke_admin_key(admin_of(request), name, even_last=even_last)


def _key(request: HttpRequest) -> tuple[str, str]:
    return request.path_params["name"], request.path_params["key_id"]


FEATURE = Feature(
    for_admins={
        create_key: Operation("Add a key to a tenant", NewKey),
        list_keys: Operation("List a tenant's keys", query=PageQuery),
        update_key: Operation("Change a key's name, expiry, quota or scopes", KeyChanges),
        rotate_key: Operation("Give a key a new secret", Rotation, {"grace_seconds": 3600}),
        revoke_key: Operation("Revoke a tenant's key"),
        create_admin_key: Operation("Create an admin key", NewAdminKey),
        list_admin_keys: Operation("List admin keys", query=PageQuery),
        revoke_admin_key: Operation("Revoke an admin key", query=RevokeQuery),
    },
)
