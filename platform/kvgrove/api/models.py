"""The served model, under each of its names."""

from urllib.parse import unquote

from litestar import get

from kvgrove.api.context import HttpRequest, gateway_of
from kvgrove.intake.gateway import Gateway


@get("/models")
async def list_models(request: HttpRequest) -> dict[str, object]:
    gateway = gateway_of(request)
    return {"object": "list", "data": [_model(gateway, name) for name in gateway.names.listed]}


@get("/models/{name:path}")
async def retrieve_model(request: HttpRequest) -> dict[str, object]:
    # The router tidies slashes, which a name such as /models/llama must keep.
    name = unquote(request.scope["raw_path"].partition(b"/models/")[2])
    gateway = gateway_of(request)
    gateway.names.check(name)
    return _model(gateway, name)


def _model(gateway: Gateway, name: str) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": gateway.started_at,
        "owned_by": "kvgrove",
        "max_model_len": gateway.model_info().context_tokens,
    }
