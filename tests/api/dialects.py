"""One small request in each of the four dialects, sent to a server or only translated."""

import json
from types import SimpleNamespace

from kvgrove.api.anthropic.body import UNSUPPORTED, MessagesBody
from kvgrove.api.anthropic.translation import request_to_run
from kvgrove.api.http.body import decode
from kvgrove.api.http.exchange import Origin
from kvgrove.api.openai import chat, completions
from kvgrove.api.openai.responses.body import ResponseBody, read_draft
from kvgrove.api.openai.responses.translation import neutral_request
from kvgrove.gateway.limits import Limits
from kvgrove_tenants.directory.config import TenantConfig

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
CONVERSATIONS = ("chat", "messages", "responses")


def body_for(dialect, words="Hello", **fields):
    turns = [{"role": "user", "content": words}]
    own = {
        "chat": {"messages": turns},
        "completions": {"prompt": words},
        "messages": {"messages": turns, "max_tokens": 64},
        "responses": {"input": words},
    }
    return {"model": "tiny", **own[dialect], **fields}


def post(http, dialect, words="Hello", **fields):
    """With escapes for all but ASCII, as JavaScript and Python write a lone surrogate."""
    return http.post(PATHS[dialect], content=json.dumps(body_for(dialect, words, **fields)))


def translated(dialect, **fields):
    """The neutral request. Raises the `Refusal` that the route would."""
    data, limits, config = (
        json.dumps(body_for(dialect, **fields)).encode(),
        Limits(),
        TenantConfig(),
    )
    if dialect == "messages":
        return request_to_run(decode(data, MessagesBody, UNSUPPORTED, limits), limits, config)
    if dialect == "responses":
        draft = read_draft(data, ResponseBody, limits, config)
        return neutral_request(draft, draft.items)
    translate = chat.translate if dialect == "chat" else completions.translate
    return translate(data, limits, Origin("req_1", "", SimpleNamespace(config=config)))[0]
