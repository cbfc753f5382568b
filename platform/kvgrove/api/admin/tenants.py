"""The operator's routes for tenants and plans."""

from litestar import delete, get, patch, post
from msgspec import UNSET, UnsetType

from kvgrove.api.admin.deferred import MAY_DEFER
from kvgrove.api.admin.input import read_fields, read_query
from kvgrove.api.http.context import PROVISION, READ, HttpRequest, admin_of, part
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.refusal import invalid
from kvgrove_tenants.db.paging import Page, PageQuery
from kvgrove_tenants.directory.own_values import changes_shape
from kvgrove_tenants.directory.plans import Plan
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.directory.tenants import CreatedTenant, Tenant

_PLAN = ("plan", str | None | UnsetType, UNSET)
NewTenant = changes_shape("NewTenant", ("name", str), _PLAN)
TenantChanges = changes_shape("TenantChanges", _PLAN)
NewPlan = changes_shape("NewPlan", ("name", str))
PlanChanges = changes_shape("PlanChanges")

_MAX_IDEMPOTENCY_KEY_CHARS = 255


@post("/tenants", opt=PROVISION)
async def create_tenant(request: HttpRequest) -> CreatedTenant:
    retry_key = request.headers.get("idempotency-key", "").strip()
    if len(retry_key) > _MAX_IDEMPOTENCY_KEY_CHARS:
        raise invalid("Idempotency-Key", f"may have {_MAX_IDEMPOTENCY_KEY_CHARS} characters")
    values = await read_fields(request, NewTenant)
    tenants = part(request, TenantStore).tenants
    return await tenants.create(admin_of(request), values.pop("name"), values, retry_key)


@get("/tenants", opt=READ)
async def list_tenants(request: HttpRequest) -> Page[Tenant]:
    return await part(request, TenantStore).tenants.page(read_query(request, PageQuery))


@get("/tenants/{name:str}", opt=READ)
async def retrieve_tenant(request: HttpRequest) -> Tenant:
    return await part(request, TenantStore).tenants.get(request.path_params["name"])


@patch("/tenants/{name:str}", opt=PROVISION, exception_handlers=MAY_DEFER)
async def update_tenant(request: HttpRequest) -> Tenant:
    changes = await read_fields(request, TenantChanges)
    name = request.path_params["name"]
    revocations = part(request, Authenticator).revocations
    if changes == {"suspended": True}:
        return await revocations.suspend(admin_of(request), name)
    if "suspended" in changes:
        await revocations.store_pending()  # an earlier suspension must not overtake this
    return await part(request, TenantStore).tenants.update(admin_of(request), name, changes)


@delete("/tenants/{name:str}", opt=PROVISION)
async def delete_tenant(request: HttpRequest) -> None:
    # Each gateway cancels the tenant's work when its directory learns of this.
    await part(request, TenantStore).tenants.delete(admin_of(request), request.path_params["name"])


@post("/plans", opt=PROVISION)
async def create_plan(request: HttpRequest) -> Plan:
    values = await read_fields(request, NewPlan)
    plans = part(request, TenantStore).plans
    return await plans.create(admin_of(request), values.pop("name"), values)


@get("/plans", opt=READ)
async def list_plans(request: HttpRequest) -> Page[Plan]:
    return await part(request, TenantStore).plans.page(read_query(request, PageQuery))


@get("/plans/{name:str}", opt=READ)
async def retrieve_plan(request: HttpRequest) -> Plan:
    return await part(request, TenantStore).plans.get(request.path_params["name"])


@patch("/plans/{name:str}", opt=PROVISION)
async def update_plan(request: HttpRequest) -> Plan:
    changes = await read_fields(request, PlanChanges)
    plans = part(request, TenantStore).plans
    return await plans.update(admin_of(request), request.path_params["name"], changes)


@delete("/plans/{name:str}", opt=PROVISION)
async def delete_plan(request: HttpRequest) -> None:
    await part(request, TenantStore).plans.delete(admin_of(request), request.path_params["name"])


FEATURE = Feature(
    for_admins={
        create_tenant: Operation(
            "Create a tenant", NewTenant, {"name": "acme"}, headers=("Idempotency-Key",)
        ),
        list_tenants: Operation("List tenants", query=PageQuery),
        retrieve_tenant: Operation("Get a tenant"),
        update_tenant: Operation(
            "Change a tenant; null restores its plan's value",
            TenantChanges,
            {"tokens_per_minute": "unlimited"},
        ),
        delete_tenant: Operation("Delete a tenant and its keys"),
        create_plan: Operation("Create a plan", NewPlan),
        list_plans: Operation("List plans", query=PageQuery),
        retrieve_plan: Operation("Get a plan"),
        update_plan: Operation(
            "Change a plan, and with it its tenants", PlanChanges, {"requests_per_minute": 60}
        ),
        delete_plan: Operation("Delete a plan that no tenant is on"),
    },
)
