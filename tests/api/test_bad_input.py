import codecs
import json
import random
import re
import socket
from http.client import HTTPResponse

import httpx
import pytest

from kvgrove.api.openai.chat import ChatBody
from kvgrove.api.openai.completions import CompletionBody
from tests.api.calls import GREEDY, HELLO, chat, complete, error_of, ok, token_ids
from tests.tiny import VOCAB_SIZE


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("temperature", [-0.1, 2.1, "hot", True, 10**400]),
        ("top_p", [-1, 1.1]),
        ("top_k", [-2, 0.5]),
        ("min_p", [-1, 2]),
        ("presence_penalty", [3]),
        ("frequency_penalty", [-3]),
        ("repetition_penalty", [0, 1e300]),
        ("max_tokens", [-1, -(10**400), 1.5, "2"]),
        ("max_completion_tokens", [0]),
        ("n", [0, 129, 10**30]),
        ("seed", [2**64, -(2**63) - 1]),
        ("stop", [7, [7], ["x"] * 65, "x" * 1025]),
        ("stop_token_ids", [[-1], [VOCAB_SIZE], [5] * 1025]),
        ("logit_bias", [{"-1": 1}, {str(VOCAB_SIZE): 1}, {"9" * 30: 1}, {"a": 1}, {"5": 101}]),
        ("cache_salt", [7, "x" * 1025]),
        ("model", [None, 7]),
    ],
)
def test_a_bad_value_is_refused_by_name_before_any_stream(http, field, values):
    for value in values:
        for call in (chat, complete):
            error = error_of(call(http, stream=True, **{field: value}), 400)
            assert error["param"].startswith(field), error
            assert field in error["message"]


def test_the_entries_of_logit_bias_are_limited(http):
    error = error_of(chat(http, logit_bias=dict.fromkeys(map(str, range(1025)), 1)), 400)
    assert error["message"] == "`logit_bias` has 1025 entries; the limit is 1024."


def message(**fields):
    return {"messages": [{"role": "user", **fields}]}


@pytest.mark.parametrize(
    ("call", "fields", "param"),
    [
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": None}, "messages"),
        (chat, {"messages": HELLO * 16_385}, "messages"),
        (chat, {"messages": [{"content": "x"}]}, "messages[0].role"),
        (chat, message(role="wizard" * 9999), "messages[0].role"),
        (chat, message(content=7), "messages[0].content"),
        (chat, message(content=[{"type": "text"}]), "messages[0].content[0].text"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (complete, {"logprobs": -1}, "logprobs"),
        (complete, {"prompt": ["a"] * 9, "n": 128}, "n"),
        *[
            (complete, {"prompt": prompt}, "prompt")
            for prompt in ("", [], [[]], ["a", ""], [5, "a"], [-1], [VOCAB_SIZE], [[2**70]])
        ],
        (complete, {"prompt": ["a"] * 1025}, "prompt"),
    ],
)
def test_a_bad_prompt_is_refused_by_its_path(http, call, fields, param):
    error = error_of(call(http, **fields), 400)
    assert (error["code"], error["param"]) == ("invalid_value", param)


@pytest.mark.parametrize(
    ("call", "fields", "named"),
    [
        (chat, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
        (chat, {"response_format": {"type": "grammar"}}, "grammar"),
        (complete, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"modalities": ["text", "audio"]}, "modalities"),
        (chat, {"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        (chat, {"add_generation_prompt": False}, "add_generation_prompt"),
        (chat, message(content=[{"type": "image_url", "image_url": {"url": "x"}}]), "image_url"),
        (chat, message(content=[{"type": "file"}]), "file"),
        (complete, {"suffix": "end"}, "suffix"),
        (complete, {"best_of": 3, "n": 2}, "best_of"),
        (complete, {"echo": True, "logprobs": 0}, "logprobs"),
        (complete, {"guided_regex": "a+"}, "guided_regex"),
        (complete, {"min_tokens": 4}, "min_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, call, fields, named):
    error = error_of(call(http, **fields), 400)
    assert error["code"] == "unsupported_parameter"
    assert named in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"model": "tiny", ', "truncated"),
        (b"{'model': 'tiny'}", "byte 1"),
        (b"[]", "Expected `object`"),
        (b'{"model": "tiny", "prompt": "a", "temperature": NaN}', "invalid character"),
        (b'{"model": "tiny", "prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"model": "tiny", "prompt": "a", "seed": ' + b"9" * 9999 + b"}", "seed"),
        (b'{"x": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
        (b'{"model": "tiny", "prompt": "caf\xe9"}', "UTF-8"),
        (b'{"model": "tiny", "prompt": "a", "suffix": "\xff"}', "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_explained(http, body, cause):
    assert cause in error_of(http.post("/v1/completions", content=body), 400)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_a_body_works_as_editors_save_it_and_curl_sends_it(http, encoding, content_type):
    text = json.dumps({**GREEDY, "prompt": "café"}, indent=2, ensure_ascii=False)
    body = codecs.encode(text.replace("\n", "\r\n") + "\r\n\r\n", encoding)
    headers = {"content-type": content_type} if content_type else {}
    reply = http.post("/v1/completions", content=body, headers=headers)
    assert ok(reply)["choices"] == ok(complete(http, "café"))["choices"]


def test_a_prompt_that_cannot_fit_gets_the_numbers(http):
    error = error_of(complete(http, token_ids(4096), stream=True), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    assert "model's maximum context length is 4096 tokens. The prompt has 4096" in error["message"]

    error = error_of(chat(http, **message(content="word " * 1_000_000)), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert re.search(r"at least \d+ tokens \(50000\d\d characters\)", error["message"])


def test_an_oversized_body_is_refused_before_it_is_sent(server, key):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
            "Content-Length: 99999999999\r\n\r\n".encode()
        )
        reply = HTTPResponse(connection)
        reply.begin()
        assert reply.status == 413
        assert b"99999999999 bytes; the limit is 16777216" in reply.read()


def test_an_oversized_body_of_undeclared_length_is_refused(http):
    reply = http.post("/v1/completions", content=(b" " * 2**20 for _ in range(17)))
    assert error_of(reply, 413)["code"] == "body_too_large"


def test_unknown_models_routes_and_methods_have_the_same_shape(http):
    assert error_of(chat(http, model="other"), 404)["code"] == "model_not_found"
    assert error_of(chat(http, model="gpt-" + "x" * 9999), 404)["code"] == "model_not_found"
    assert "/v1/embeddings" in error_of(http.post("/v1/embeddings"), 404)["message"]
    wrong_method = http.get("/v1/completions")
    assert "GET" in error_of(wrong_method, 405)["message"]
    assert "POST" in wrong_method.headers["allow"]
    for path in ("/", "/v1", "/%ff%00%0a", "/v1/requests/%ff", "/v1/models/%00", "/v1/requests/"):
        error_of(http.get(path), 404)


def test_no_value_in_any_field_makes_the_server_fail(http):
    values = [0, 1, -1, 2, 0.01, 100, 1e-320, 1e308, 2**63, True, "", "\0", "🙂", [], [0], [[]], {}]
    values += [[None], {"0": -100}, {"include_usage": 1}, [{"role": "user"}], None]
    rng = random.Random(0)
    statuses = set()
    for _ in range(200):
        call, shape = rng.choice([(chat, ChatBody), (complete, CompletionBody)])
        field = rng.choice([f for f in shape.__struct_fields__ if not f.startswith("max_")])
        fields = {"temperature": 1, "max_tokens": 2, field: rng.choice(values)}
        reply = call(http, **fields)
        assert reply.status_code < 500, (fields, reply.text)
        statuses.add(reply.status_code)
    assert statuses >= {200, 400}


@pytest.mark.parametrize(
    ("path", "hint"),
    [("/", "at /console"), ("/chat/completions", "under /v1"), ("/v1/v1/messages", "base URL")],
)
def test_a_wrong_base_url_is_shown_the_way(http, path, hint):
    assert hint in error_of(http.post(path, json={}), 404)["message"]
