"""The routes, and who may call each."""

from litestar import Litestar, Router
from litestar.datastructures import State
from litestar.types import ASGIApp

from kvgrove.api import admin, chat, completions, models, probes, requests
from kvgrove.api.context import admin_guard, tenant_guard, with_request_ids
from kvgrove.api.errors import error_response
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
        ],
    )
    for_admins = Router(
        "/admin",
        guards=[admin_guard],
        route_handlers=[
            admin.create_tenant,
            admin.list_tenants,
            admin.retrieve_tenant,
            admin.retrieve_cache,
        ],
    )
    app = Litestar(
        [probes.live, probes.health, for_tenants, for_admins],
        state=State({"gateway": gateway}),
        exception_handlers={Exception: error_response},
        logging_config=None,
        openapi_config=None,
    )
    return with_request_ids(app)
