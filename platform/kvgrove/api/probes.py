"""What supervisors and Prometheus poll: liveness, readiness and metrics."""

from litestar import HttpMethod, Response, get, route
from prometheus_client import generate_latest

from kvgrove.api.http.context import READ, HttpRequest, part
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.service import Gateway
from kvgrove.gateway.state import ServerState
from kvgrove_tenants.usage.ledger import Ledger


@route("/live", http_method=[HttpMethod.GET, HttpMethod.HEAD])
async def live() -> dict[str, str]:
    return {"status": "live"}


@route("/health", http_method=[HttpMethod.GET, HttpMethod.HEAD])
async def health(request: HttpRequest) -> dict[str, str]:
    part(request, Gateway).check_health()
    # A request that comes all the same waits for a replica.
    if not part(request, ServerState).fleet.serving:
        problem = "No model worker is running. The server's log has the cause."
        raise Refusal(Cause.ENGINE_FAILED, problem)
    return {"status": "ok"}


@get("/metrics", opt=READ, media_type="text/plain")
async def scrape(request: HttpRequest) -> Response[str]:
    metrics, state = part(request, Telemetry).metrics, part(request, ServerState)
    if state.is_loaded:
        await metrics.refresh_engine(state.fleet.stats)
        metrics.count_replicas(state.fleet)
    metrics.usage_backlog.set(part(request, Ledger).backlog)
    text = generate_latest(metrics.registry).decode()
    return Response(text, media_type="text/plain; version=0.0.4")
