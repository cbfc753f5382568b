"""Every failure becomes a status and OpenAI's or Anthropic's error object here."""

import logging
from typing import Any

import msgspec
from litestar import Response
from litestar.exceptions import HTTPException, MethodNotAllowedException, NotFoundException
from litestar.response.base import ASGIResponse
from litestar.types import Receive, Send

from kvgrove.api.http.context import HttpRequest, part, request_id_of, speaks_anthropic
from kvgrove.api.http.rate_headers import rate_headers, retry_headers
from kvgrove.api.http.receiving import discard_body, has_unread_body
from kvgrove.api.openai.unsupported_routes import unsupported_api
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal, TooLong, shown
from kvgrove.system.logs import request_fields
from kvgrove_tenants.errors import (
    Conflict,
    InvalidField,
    InvalidName,
    NameTaken,
    NotFound,
    RetryDiffers,
    ScopeLacking,
    StoreError,
)

_STATUS = {
    Cause.INVALID_JSON: 400,
    Cause.INVALID_VALUE: 400,
    Cause.UNSUPPORTED: 400,
    Cause.TOO_LONG: 400,
    Cause.DISCONNECTED: 400,
    Cause.INVALID_KEY: 401,
    Cause.FORBIDDEN: 403,
    Cause.SCOPE_LACKING: 403,
    Cause.SUSPENDED: 403,
    Cause.UNKNOWN_MODEL: 404,
    Cause.NOT_FOUND: 404,
    Cause.WRONG_METHOD: 405,
    Cause.STALLED: 408,
    Cause.NAME_TAKEN: 409,
    Cause.CONFLICT: 409,
    Cause.RETRY_DIFFERS: 409,
    Cause.CANCELLED: 409,
    Cause.WRONG_CHECKPOINT: 412,
    Cause.BODY_TOO_LARGE: 413,
    Cause.RATE_LIMITED: 429,
    Cause.BUDGET_SPENT: 429,
    Cause.HEADERS_TOO_LARGE: 431,
    Cause.INTERNAL: 500,
    Cause.LOADING: 503,
    Cause.DRAINING: 503,
    Cause.ENGINE_FAILED: 503,
    Cause.STORE_FAILED: 503,
    Cause.QUEUE_FULL: 503,
    Cause.DEADLINE: 504,
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    409: {"x-should-retry": "false"},  # the OpenAI SDK would retry a conflict
    503: {"retry-after": "1"},
    504: {"x-should-retry": "false"},  # the caller has said how long it will wait
    529: {"retry-after": "1"},
}
_KINDS = {Cause.RATE_LIMITED: "rate_limit_error", Cause.BUDGET_SPENT: "insufficient_quota"}
_ANTHROPIC_STATUS = _STATUS | {Cause.QUEUE_FULL: 529}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class _LingeringBody(ASGIResponse):
    """Sends all of the answer, and ends only when the client has sent all of its request."""

    patience_seconds: float

    async def send_body(self, send: Send, receive: Receive) -> None:
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        await discard_body(receive, self.patience_seconds)
        await send({"type": "http.response.body", "body": b"", "more_body": False})


class _EarlyResponse(Response[bytes]):
    """The error for a request that is refused before its body has been read."""

    def to_asgi_response(self, app: object, request: HttpRequest, **_: Any) -> ASGIResponse:
        response = _LingeringBody(
            body=self.content,
            headers=self.headers,
            media_type=self.media_type,
            status_code=self.status_code,
        )
        response.patience_seconds = part(request, Limits).stall_seconds
        return response


def error_body(refusal: Refusal) -> bytes:
    kind = "server_error" if _STATUS[refusal.cause] >= 500 else "invalid_request_error"
    error = {
        "message": refusal.message,
        "type": _KINDS.get(refusal.cause, kind),
        "param": refusal.param,
        "code": refusal.cause.value,
    }
    return msgspec.json.encode({"error": error})


def anthropic_error_body(refusal: Refusal, request_id: str) -> bytes:
    """Anthropic's fields, and the `param` and `code` that the other dialects have."""
    error = {
        "type": _ANTHROPIC_KINDS.get(_ANTHROPIC_STATUS[refusal.cause], "invalid_request_error"),
        "message": refusal.message,
        "param": refusal.param,
        "code": refusal.cause.value,
        "details": {"error_code": refusal.cause.value},
    }
    # Clients compact their history on this sentence. With no room at all, that would never end.
    if isinstance(refusal, TooLong) and refusal.most_tokens > 0:
        numbers = f"{refusal.prompt_tokens} tokens > {refusal.most_tokens} maximum"
        error |= {"message": f"prompt is too long: {numbers}", "detail": refusal.message}
    return msgspec.json.encode({"type": "error", "error": error, "request_id": request_id})


def error_response(request: HttpRequest, error: Exception) -> Response[bytes]:
    refusal = _refusal_for(request, error)
    if for_anthropic := speaks_anthropic(request.scope):
        status = _ANTHROPIC_STATUS[refusal.cause]
        body = anthropic_error_body(refusal, request_id_of(request))
    else:
        status, body = _STATUS[refusal.cause], error_body(refusal)
    headers = dict(_HEADERS.get(status, {}))
    if isinstance(error, HTTPException) and error.status_code == status:
        headers.update(error.headers or {})
    if refusal.rates is not None:
        headers |= rate_headers(refusal.rates, for_anthropic=for_anthropic)
        headers |= retry_headers(refusal.retry_seconds)
    # Of the operator's calls and the probes, only those with a bad key are rejected requests.
    for_tenants = request.scope["path"].startswith("/v1/")
    if for_tenants or status in (401, 403):
        caller = request.scope["state"].get("caller")
        part(request, Telemetry).rejected(caller.tenant_id if caller else "", refusal)
    # Its frames hold the prompt, in a cycle that only a full collection would free.
    refusal.__traceback__ = None
    lingers = refusal.cause is not Cause.STALLED and has_unread_body(request)
    return (_EarlyResponse if lingers else Response)(
        body, status_code=status, headers=headers, media_type="application/json"
    )


def _refusal_for(request: HttpRequest, error: Exception) -> Refusal:
    path = shown(request.scope["path"])
    log = logging.getLogger(__name__)
    match error:
        case Refusal():
            return error
        case InvalidName():
            return Refusal(Cause.INVALID_VALUE, str(error), "name")
        case NameTaken():
            return Refusal(Cause.NAME_TAKEN, str(error), "name")
        case InvalidField():
            return Refusal(Cause.INVALID_VALUE, str(error), error.field)
        case NotFound():
            return Refusal(Cause.NOT_FOUND, str(error))
        case Conflict():
            return Refusal(Cause.CONFLICT, str(error))
        case RetryDiffers():
            return Refusal(Cause.RETRY_DIFFERS, str(error), "Idempotency-Key")
        case ScopeLacking():
            return Refusal(Cause.SCOPE_LACKING, str(error))
        case NotFoundException() | MethodNotAllowedException() if api := unsupported_api(
            request.scope["path"]
        ):
            problem = f"The {api} API is not supported by this server"
            return Refusal(
                Cause.NOT_FOUND, f"{problem}: there is no route {request.method} {path}."
            )
        case NotFoundException():
            hint = _way_to_the_routes(request.scope["path"])
            return Refusal(Cause.NOT_FOUND, f"There is no route {request.method} {path}. {hint}")
        case MethodNotAllowedException():
            return Refusal(Cause.WRONG_METHOD, f"The route {path} does not take {request.method}.")
        case HTTPException() if error.status_code < 500:
            return Refusal(Cause.INVALID_VALUE, error.detail)
        case StoreError():
            # The message has the database's path, which is the operator's business.
            log.error("A request failed. %s", error, extra=request_fields(request_id_of(request)))
            return Refusal(
                Cause.STORE_FAILED, "The tenant database failed. The server's log has the cause."
            )
        case _:
            log.error(
                "A request failed.", exc_info=error, extra=request_fields(request_id_of(request))
            )
            return Refusal(
                Cause.INTERNAL,
                f"The server failed. Its log has the cause, under {request_id_of(request)}.",
            )


def _way_to_the_routes(path: str) -> str:
    if path.startswith("/v1/v1/"):
        return "This client adds /v1 itself, so leave that out of its base URL."
    return "The API is under /v1, /schema lists its routes, and the console is at /console."
