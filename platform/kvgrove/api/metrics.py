"""What Prometheus scrapes."""

from contextlib import suppress

from litestar import Response, get
from prometheus_client import generate_latest

from kvgrove.api.http.context import READ, HttpRequest, gateway_of
from kvgrove.gateway.refusal import Refusal


@get("/metrics", opt=READ, media_type="text/plain")
async def scrape(request: HttpRequest) -> Response[str]:
    gateway = gateway_of(request)
    metrics = gateway.metrics
    await metrics.refresh_engine(lambda: gateway.fleet.stats())
    with suppress(Refusal):  # the model is loading
        metrics.count_replicas(gateway.fleet)
    metrics.usage_backlog.set(gateway.ledger.backlog)
    return Response(
        generate_latest(metrics.registry).decode(), media_type="text/plain; version=0.0.4"
    )
