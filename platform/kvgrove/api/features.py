"""Every feature, and every route's entry in the OpenAPI document."""

from kvgrove.api.admin import keys, overview, replicas, simulation, tenants
from kvgrove.api.anthropic import routes as messages
from kvgrove.api.openai import chat, completions, models
from kvgrove.api.openai.responses import routes as responses
from kvgrove.api.openapi.operation import Operation
from kvgrove.api.openapi.reply_shapes import Probe
from kvgrove.api.tenant import cache, requests, sessions, usage, warmups

FEATURES = (
    keys.FEATURE,
    tenants.FEATURE,
    cache.FEATURE,
    chat.FEATURE,
    completions.FEATURE,
    messages.FEATURE,
    models.FEATURE,
    overview.FEATURE,
    replicas.FEATURE,
    requests.FEATURE,
    responses.FEATURE,
    sessions.FEATURE,
    simulation.FEATURE,
    usage.FEATURE,
    warmups.FEATURE,
)
# By the handler's name, which is also the `operationId` that generated clients depend on.
OPERATIONS = {
    "live": Operation("Whether the process answers", reply=Probe),
    "health": Operation("Whether requests can be served", reply=Probe),
    "retrieve_schema": Operation("This document"),
    "scrape": Operation("Prometheus metrics", text_type="text/plain"),
    **{
        route.handler_name: operation
        for feature in FEATURES
        for route, operation in (*feature.for_tenants.items(), *feature.for_admins.items())
    },
}
