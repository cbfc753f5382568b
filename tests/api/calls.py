"""Requests with small defaults, and readers for their replies."""

import json
import random

from tests.tiny import VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello, world!"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


def chat(http, **fields):
    return http.post("/v1/chat/completions", json={**GREEDY, "messages": HELLO, **fields})


def complete(http, prompt="Hello", **fields):
    return http.post("/v1/completions", json={**GREEDY, "prompt": prompt, **fields})


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached_tokens(reply):
    return ok(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]


def events(text):
    """The JSON events of a whole stream."""
    *data, last = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(each) for each in data]


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["x-request-id"].startswith("req_")
    error = reply.json()["error"]
    if "/v1/messages" in reply.url.path and "details" in error:
        assert error.pop("details") == {"error_code": error["code"]}
    assert set(error) == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 1000
    return error
