"""Requests for responses, and a reader that holds their streams to the SDK's own types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.calls import ok

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "weather", "description": "Looks it up", "parameters": CITY}
CLOCK = {**WEATHER, "name": "clock"}
DEFAULTS = {"model": "tiny", "input": "Hello, world!", "temperature": 0, "max_output_tokens": 8}

_EVENT = TypeAdapter(ResponseStreamEvent)


def ask(http, **fields):
    return http.post("/v1/responses", json={**DEFAULTS, **fields})


def respond(http, **fields):
    response = ok(ask(http, **fields))
    Response.model_validate(response)
    return response


def stream(http, **fields):
    reply = ask(http, stream=True, **fields)
    assert reply.status_code == 200, reply.text
    return read_events(reply.text)


def read_events(text):
    events = []
    for block in text.split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
            _EVENT.validate_python(events[-1])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def user(content):
    return {"role": "user", "content": content}


def call_text(name, city):
    call = json.dumps({"name": name, "arguments": {"city": city}})
    return f"<tool_call>\n{call}\n</tool_call>"


def text_of(response):
    messages = (item for item in response["output"] if item["type"] == "message")
    return "".join(part["text"] for item in messages for part in item["content"])


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]
