"""The OpenAPI document. Litestar's own would lack the bodies, which handlers read themselves."""

import inspect
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
from litestar import Litestar, Response, get
from litestar.handlers import HTTPRouteHandler
from litestar.routes import HTTPRoute
from msgspec import structs

from kvgrove.api.admin.deferred import MAY_DEFER, Deferred
from kvgrove.api.anthropic.shapes import MessagesErrorReply
from kvgrove.api.features import OPERATIONS
from kvgrove.api.http.context import MESSAGES_PATH, HttpRequest, admin_guard, tenant_guard
from kvgrove.api.openapi.operation import Operation
from kvgrove.api.openapi.reply_shapes import ErrorReply

Json = dict[str, Any]

_JSON = "application/json"
_BEARER = {"type": "http", "scheme": "bearer"}
_EVENT = {"type": "object", "properties": {"event": {"type": "string"}, "data": {"type": "string"}}}
_KEY_HEADER = {"type": "apiKey", "in": "header", "name": "x-api-key"}


@get("/schema")
async def retrieve_schema(request: HttpRequest) -> Response[bytes]:
    # It needs no key, so it is built and encoded only once.
    if "openapi" not in request.app.state:
        request.app.state["openapi"] = msgspec.json.encode(document(request.app))
    return Response(request.app.state["openapi"], media_type=_JSON)


def document(app: Litestar) -> Json:
    schemas = _Schemas()
    paths: Json = {}
    for route, method, handler in _operations(app):
        paths.setdefault(route.path_format, {})[method] = _describe(route, handler, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvgrove", "version": version("kvgrove")},
        "paths": dict(sorted(paths.items())),
        "components": {
            "schemas": schemas.resolve(),
            "securitySchemes": {
                "tenant_key": _BEARER,
                "tenant_key_header": _KEY_HEADER,
                "admin_key": _BEARER,
            },
        },
    }


class _Schemas:
    """Types are converted together, so that two with one name get distinct components."""

    def __init__(self) -> None:
        self._wanted: list[tuple[object, Json]] = []

    def of(self, kind: object) -> Json:
        """An object that `resolve` fills in."""
        self._wanted.append((kind, {}))
        return self._wanted[-1][1]

    def resolve(self) -> Json:
        kinds = [kind for kind, _ in self._wanted]
        schemas, components = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}", schema_hook=_any_value
        )
        for (_, place), schema in zip(self._wanted, schemas, strict=True):
            place.update(schema)
        return components


def _any_value(kind: type) -> Json:
    if kind is not object:
        raise NotImplementedError
    return {"description": "Any JSON value."}


def _operations(app: Litestar) -> Iterator[tuple[HTTPRoute, str, HTTPRouteHandler]]:
    for route in app.routes:
        if isinstance(route, HTTPRoute):
            for handler in filter(HTTPRouteHandler.resolve_include_in_schema, route.route_handlers):
                for method in sorted(set(handler.http_methods) - {"HEAD", "OPTIONS"}):
                    yield route, method.lower(), handler


def _describe(route: HTTPRoute, handler: HTTPRouteHandler, schemas: _Schemas) -> Json:
    operation = OPERATIONS[handler.handler_name]
    error = MessagesErrorReply if route.path.startswith(MESSAGES_PATH) else ErrorReply
    described: Json = {
        "operationId": handler.handler_name,
        "summary": operation.summary,
        "security": _security(handler),
        "parameters": _parameters(route, operation, schemas),
        "responses": {
            **_success(handler, operation, schemas),
            "default": {
                "description": "A refusal or a failure",
                "content": {_JSON: {"schema": schemas.of(error)}},
            },
        },
    }
    if handler.exception_handlers == MAY_DEFER:
        described["responses"]["202"] = {
            "description": "In force on this gateway, and stored once the database answers",
            "content": {_JSON: {"schema": schemas.of(Deferred)}},
        }
    if operation.body:
        example = {"example": operation.example} if operation.example else {}
        content = {_JSON: {"schema": schemas.of(operation.body), **example}}
        described["requestBody"] = {"required": True, "content": content}
    return described


def _security(handler: HTTPRouteHandler) -> list[Json]:
    guards = [guard for layer in handler.ownership_layers for guard in layer.guards or ()]
    if admin_guard in guards:
        return [{"admin_key": [handler.opt["scope"]]}]
    if tenant_guard in guards:
        scopes = list(handler.opt["scopes"])
        return [{"tenant_key": scopes}, {"tenant_key_header": scopes}]
    return []


def _parameters(route: HTTPRoute, operation: Operation, schemas: _Schemas) -> list[Json]:
    text = {"type": "string"}
    fields = structs.fields(operation.query) if operation.query else ()
    return [
        *(
            {"name": n, "in": "path", "required": True, "schema": text}
            for n in route.path_parameters
        ),
        *({"name": name, "in": "header", "schema": text} for name in operation.headers),
        *({"name": each.name, "in": "query", "schema": schemas.of(each.type)} for each in fields),
    ]


def _success(handler: HTTPRouteHandler, operation: Operation, schemas: _Schemas) -> Json:
    reply = operation.reply or get_type_hints(inspect.unwrap(handler.fn))["return"]
    if get_origin(reply) is Response:  # as in Response[Report | bytes]
        (inner,) = get_args(reply)
        reply = (get_args(inner) or (inner,))[0]
    content: Json = {}
    if reply not in (type(None), str):
        content[_JSON] = {"schema": schemas.of(reply)}
    if operation.text_type:
        streams = operation.text_type == "text/event-stream"
        content[operation.text_type] = {"schema": _EVENT if streams else {"type": "string"}}
    # An inference handler returns an ASGI app, which sets its own status.
    status = 200 if operation.reply else handler.status_code
    return {str(status): {"description": "Success", **({"content": content} if content else {})}}
