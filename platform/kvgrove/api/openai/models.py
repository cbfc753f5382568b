"""The served model, under each of its names."""

import time
from urllib.parse import unquote

from litestar import get

from kvgrove.api.http.context import INFERENCE, HttpRequest, part, speaks_anthropic
from kvgrove.api.openapi import reply_shapes
from kvgrove.api.openapi.operation import Feature, Operation
from kvgrove.gateway.preparation.validation import ServedNames
from kvgrove.gateway.state import ServerState


@get("/models", opt=INFERENCE)
async def list_models(request: HttpRequest) -> dict[str, object]:
    names = part(request, ServedNames).listed
    page: dict[str, object] = {"object": "list", "data": [_model(request, name) for name in names]}
    if speaks_anthropic(request.scope):
        page |= {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return page


@get("/models/{name:path}", opt=INFERENCE)
async def retrieve_model(request: HttpRequest) -> dict[str, object]:
    # The router tidies slashes, which a name such as /models/llama must keep.
    name = unquote(request.scope["raw_path"].partition(b"/models/")[2])
    part(request, ServedNames).check(name)
    return _model(request, name)


def _model(request: HttpRequest, name: str) -> dict[str, object]:
    state = part(request, ServerState)
    context_tokens = state.fleet.info.context_tokens
    model: dict[str, object] = {
        "id": name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "kvgrove",
        "max_model_len": context_tokens,
    }
    if speaks_anthropic(request.scope):
        model |= {
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(state.started_at)),
            "lifecycle": "active",
            "max_input_tokens": context_tokens,
            "max_tokens": context_tokens,
        }
    return model


FEATURE = Feature(
    for_tenants={
        list_models: Operation("List the served model's names", reply=reply_shapes.ModelList),
        retrieve_model: Operation("Get the model by one of its names", reply=reply_shapes.Model),
    },
)
