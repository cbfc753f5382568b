"""What every route knows of its request: the id, the time of arrival and the caller."""

import secrets
import time
from collections.abc import Awaitable
from typing import Any, TypeVar, cast

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from kvgrove.gateway.authentication import Authenticator, CallerRef
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.crypto.api_keys import is_well_formed
from kvgrove_tenants.directory.callers import Admin, Caller

HttpRequest = Request[Any, Any, Any]
Connection = ASGIConnection[Any, Any, Any, Any]
T = TypeVar("T")

# An admin route's `opt`.
READ = {"scope": "read"}
PROVISION = {"scope": "provision"}
OPERATE = {"scope": "operate"}
# A tenant route's `opt`. A key needs all of the scopes.
INFERENCE = {"scopes": ("inference",)}
USAGE = {"scopes": ("usage",)}
CACHE = {"scopes": ("cache",)}
CACHE_AND_INFERENCE = {"scopes": ("cache", "inference")}

MESSAGES_PATH = "/v1/messages"
_OPENAI_PATHS = ("/v1/chat/", "/v1/completions", "/v1/responses")


def speaks_anthropic(scope: Scope) -> bool:
    """Whether errors take Anthropic's shape. On routes of neither vendor, a header decides."""
    path = scope["path"]
    if f"{path}/".startswith(f"{MESSAGES_PATH}/"):
        return True
    return not path.startswith(_OPENAI_PATHS) and any(
        name == b"anthropic-version" for name, _ in scope["headers"]
    )


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Wrap the whole app, because Litestar's middleware never sees a request it cannot route."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = f"req_{secrets.token_hex(16)}"
        scope.setdefault("state", {}).update(request_id=request_id, received_at=time.monotonic())
        id_headers = [(b"x-request-id", request_id.encode())]
        if speaks_anthropic(scope):
            id_headers.append((b"request-id", request_id.encode()))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers]
            return send(message)

        await app(scope, receive, send_with_id)

    return identified


def request_id_of(connection: Connection) -> str:
    return cast(str, connection.scope["state"]["request_id"])


def received_at_of(connection: Connection) -> float:
    return cast(float, connection.scope["state"]["received_at"])


def part(connection: Connection, kind: type[T]) -> T:
    """The server's one object of this class. `server/wiring.py` lists those that routes get."""
    return cast(T, connection.app.state["parts"][kind])


def caller_of(connection: Connection) -> Caller:
    """The caller of a route that `tenant_guard` protects."""
    return cast(Caller, connection.scope["state"]["caller"])


def caller_ref_of(connection: Connection) -> CallerRef:
    """The same caller, for use after a wait."""
    return cast(CallerRef, connection.scope["state"]["ref"])


def admin_of(connection: Connection) -> Admin:
    """The caller of a route that `admin_guard` protects."""
    return cast(Admin, connection.scope["state"]["admin"])


async def tenant_guard(connection: Connection, handler: BaseRouteHandler) -> None:
    """A route that declares no scope is open to nobody."""
    authenticator = part(connection, Authenticator)
    key = _tenant_key(connection)
    await authenticator.tenant(key)
    if not (scopes := handler.opt.get("scopes")):
        raise Refusal(Cause.FORBIDDEN, "No scope allows this method on this route.")
    ref = CallerRef(authenticator.directory, key, scopes)
    caller = ref.require(while_suspended=bool(handler.opt.get("while_suspended")))
    connection.scope["state"].update(caller=caller, ref=ref)


async def admin_guard(connection: Connection, handler: BaseRouteHandler) -> None:
    """A route that declares no scope is open to nobody."""
    authenticator = part(connection, Authenticator)
    admin = await authenticator.admin(_bearer_key(connection), handler.opt.get("scope"))
    connection.scope["state"]["admin"] = admin


def _tenant_key(connection: Connection) -> str:
    """A client may send both headers, one of them with a placeholder or another server's key."""
    bearer, plain = _bearer_key(connection), _as_typed(connection.headers.get("x-api-key", ""))
    return bearer if bearer and (is_well_formed(bearer) or not is_well_formed(plain)) else plain


def _bearer_key(connection: Connection) -> str | None:
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    return _as_typed(key) if scheme.lower() == "bearer" else None


def _as_typed(key: str) -> str:
    # Headers are decoded as Latin-1, but a key from the environment was read as UTF-8.
    return key.encode("latin-1").strip().decode(errors="surrogateescape")
