"""Liveness and readiness. Neither needs a key."""

from litestar import HttpMethod, route

from kvgrove.api.http.context import HttpRequest, gateway_of


@route("/live", http_method=[HttpMethod.GET, HttpMethod.HEAD])
async def live() -> dict[str, str]:
    return {"status": "live"}


@route("/health", http_method=[HttpMethod.GET, HttpMethod.HEAD])
async def health(request: HttpRequest) -> dict[str, str]:
    gateway_of(request).check_ready()
    return {"status": "ok"}
