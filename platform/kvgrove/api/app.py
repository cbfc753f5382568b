"""The routes, and who may call each."""

from collections.abc import Iterable, Sequence

from litestar import Litestar, Router
from litestar.datastructures import State
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp

from kvgrove.api import console, probes
from kvgrove.api.admin.input import refuse_query
from kvgrove.api.features import FEATURES, OPERATIONS
from kvgrove.api.http.context import (
    Connection,
    admin_guard,
    caller_of,
    part,
    tenant_guard,
    with_request_ids,
)
from kvgrove.api.http.cors import cors_config, cors_only_for_tenants
from kvgrove.api.http.errors import error_response
from kvgrove.api.http.tenant_shares import ManagementCalls, UnreadReplies, is_management_call
from kvgrove.api.openapi import document as openapi
from kvgrove.gateway.limits import Limits


def create_app(limits: Limits, parts: Iterable[object], allowed_origins: Sequence[str]) -> ASGIApp:
    """A route asks for each of the `parts` that it needs by its class, with `part`."""
    unread_replies = UnreadReplies(limits.unread_reply_bytes)
    management_calls = ManagementCalls(limits)
    by_class = {type(each): each for each in (*parts, limits, unread_replies, management_calls)}
    for_tenants = Router(
        "/v1",
        guards=[tenant_guard, _share_guard],
        route_handlers=[route for feature in FEATURES for route in feature.for_tenants],
    )
    for_admins = Router(
        "/admin",
        guards=[admin_guard, _query_guard],
        response_headers={"cache-control": "no-store"},
        route_handlers=[route for feature in FEATURES for route in feature.for_admins],
    )
    for_scrapers = Router("/", guards=[admin_guard], route_handlers=[probes.scrape])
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
        state=State({"parts": by_class}),
        exception_handlers={Exception: error_response},
        cors_config=cors_config(allowed_origins) if allowed_origins else None,
        logging_config=None,
        openapi_config=None,
    )
    confined = cors_only_for_tenants(app)
    return with_request_ids(unread_replies.counting(management_calls.releasing(confined)))


async def _share_guard(connection: Connection, handler: BaseRouteHandler) -> None:
    """Keeps a tenant within its share of what its quotas do not count."""
    tenant_id = caller_of(connection).tenant_id
    if is_management_call(connection.scope):
        await part(connection, ManagementCalls).enter(connection.scope, tenant_id)
        await tenant_guard(connection, handler)  # its key may have been revoked while it waited
    part(connection, UnreadReplies).require_room(tenant_id)


async def _query_guard(connection: Connection, handler: BaseRouteHandler) -> None:
    """A route that declares a query checks it as it reads it."""
    if OPERATIONS[handler.handler_name].query is None:
        refuse_query(connection)
