"""The routes, and who may call each."""

from litestar import Litestar, Router
from litestar.datastructures import State
from litestar.types import ASGIApp

from kvgrove.api import (
    admin,
    admin_keys,
    admin_tenants,
    chat,
    completions,
    console,
    metrics,
    models,
    openapi,
    probes,
    requests,
    usage,
)
from kvgrove.api.context import admin_guard, tenant_guard, with_request_ids
from kvgrove.api.errors import error_response
from kvgrove.api.features import FEATURES
from kvgrove.intake.gateway import Gateway


def create_app(gateway: Gateway) -> ASGIApp:
    for_tenants = Router(
        "/v1",
        guards=[tenant_guard],
        route_handlers=[
            chat.create_chat_completion,
            completions.create_completion,
            models.list_models,
            models.retrieve_model,
            requests.retrieve_request,
            usage.retrieve_own_usage,
            *(route for feature in FEATURES for route in feature.for_tenants),
        ],
    )
    for_admins = Router(
        "/admin",
        guards=[admin_guard],
        response_headers={"cache-control": "no-store"},
        route_handlers=[
            admin_tenants.create_tenant,
            admin_tenants.list_tenants,
            admin_tenants.retrieve_tenant,
            admin_tenants.update_tenant,
            admin_tenants.delete_tenant,
            admin_tenants.create_plan,
            admin_tenants.list_plans,
            admin_tenants.retrieve_plan,
            admin_tenants.update_plan,
            admin_tenants.delete_plan,
            admin_keys.create_key,
            admin_keys.list_keys,
            admin_keys.update_key,
            admin_keys.rotate_key,
            admin_keys.revoke_key,
            admin_keys.create_admin_key,
            admin_keys.list_admin_keys,
            admin_keys.revoke_admin_key,
            admin.list_audit_entries,
            requests.list_open_requests,
            requests.cancel_request,
            usage.retrieve_tenant_usage,
            usage.retrieve_usage,
            usage.export_usage,
            *(route for feature in FEATURES for route in feature.for_admins),
        ],
    )
    for_scrapers = Router("/", guards=[admin_guard], route_handlers=[metrics.scrape])
    app = Litestar(
        [
            probes.live,
            probes.health,
            openapi.retrieve_schema,
            console.retrieve_console,
            for_tenants,
            for_admins,
            for_scrapers,
        ],
        state=State({"gateway": gateway}),
        exception_handlers={Exception: error_response},
        logging_config=None,
        openapi_config=None,
    )
    return with_request_ids(app)
