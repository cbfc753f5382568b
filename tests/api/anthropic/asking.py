"""Messages requests with small defaults, and readers for their replies."""

import json

import anthropic

from tests.api.calls import GREEDY, HELLO

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
MARKER = {"cache_control": {"type": "ephemeral"}}


def client(server, key):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=240)


def create(http, path="/v1/messages", **fields):
    return http.post(path, json={**GREEDY, "messages": HELLO, **fields})


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(call_id="toolu_1", **fields):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {}, **fields}


def result(content, call_id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def events(stream_text):
    """The events of a stream but for its pings. Each must be named as its data says."""
    found = []
    for chunk in stream_text.removesuffix("\n\n").split("\n\n"):
        name, data = chunk.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return [event for event in found if event["type"] != "ping"]


def error_of(reply, status, kind):
    assert reply.status_code == status, reply.text
    body = reply.json()
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert body["request_id"] == reply.headers["request-id"] == reply.headers["x-request-id"]
    return body["error"]
