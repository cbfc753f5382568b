"""CORS for the tenants' routes. Pages of other origins never reach the operator's."""

from collections.abc import Sequence

from litestar.config.cors import CORSConfig
from litestar.types import ASGIApp, Receive, Scope, Send

_UNITS = ("requests", "tokens")
_RATE_FIELDS = ("limit", "remaining", "reset")
_EXPOSED_HEADERS = (
    "x-request-id",
    "request-id",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "x-max-tokens-clamped-to",
    "x-dropped-images",
    "x-next-cursor",
    *(f"x-ratelimit-{field}-{unit}" for field in _RATE_FIELDS for unit in _UNITS),
    *(f"anthropic-ratelimit-{unit}-{field}" for field in _RATE_FIELDS for unit in _UNITS),
)


def cors_config(allowed_origins: Sequence[str]) -> CORSConfig:
    return CORSConfig(allow_origins=list(allowed_origins), expose_headers=list(_EXPOSED_HEADERS))


def cors_only_for_tenants(app: ASGIApp) -> ASGIApp:
    """Hide `Origin` outside /v1, because Litestar applies CORS to every request that has it."""

    async def confined(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith("/v1/"):
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"origin"]
        await app(scope, receive, send)

    return confined
