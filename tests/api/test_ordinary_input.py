"""Bodies that common clients write, and replies that they can read."""

import json
import random

import pytest

from kvgrove.api.http import body
from kvgrove.gateway.refusal import Refusal
from tests.api.anthropic import asking as messages
from tests.api.calls import HELLO, chat, complete, error_of, events, ok
from tests.api.dialects import CONVERSATIONS, PATHS, body_for, post, translated
from tests.scripted import say

SHORT = {"temperature": 0, "max_tokens": 2}


@pytest.mark.parametrize("dialect", PATHS)
def test_a_whole_float_serves_as_an_integer(http, dialect):
    floats = {"max_tokens": 2.0, "seed": 7.0, "top_k": 4e1, "n": 1.0, "stop_token_ids": [9.0, 8]}
    integers = {"max_tokens": 2, "seed": 7, "top_k": 40, "n": 1, "stop_token_ids": [9, 8]}
    assert repr(translated(dialect, **floats)) == repr(translated(dialect, **integers))
    usage = ok(post(http, dialect, **floats))["usage"]
    assert usage.get("output_tokens", usage.get("completion_tokens")) == 2


def test_mending_floats_changes_nothing_else():
    assert translated("completions", prompt=[[5.0, 6], "7"]).prompts == [[5, 6], "7"]
    schema = {"type": "number", "maximum": 10.0}
    (conversation,) = translated("chat", max_tokens=2.0, json_schema=schema).prompts
    assert json.dumps(conversation.json_format.schema) == json.dumps(schema)
    for field, value in [("top_k", 1.5), ("stream", "true"), ("stop_token_ids", [1.0, 1.5])]:
        with pytest.raises(Refusal) as caught:
            translated("chat", max_tokens=2.0, **{field: value})
        assert caught.value.param.startswith(field)


def test_an_admins_body_takes_whole_floats_and_half_an_emoji(admin, http):
    tenant = admin.post("/admin/tenants", json={"name": "floats", "priority": 2.0})
    assert tenant.status_code == 201, tenant.text
    assert '"priority":2,' in admin.get("/admin/tenants/floats").text
    error_of(admin.patch("/admin/tenants/floats", json={"priority": 2.5}), 400)
    error_of(admin.patch("/admin/tenants/floats", content=b'{"weight": 1e999}'), 400)
    session = {"x-session-id": "a\ufffd".encode()}
    ok(http.post("/v1/completions", json=body_for("completions"), headers=session))
    ok(http.post("/v1/cache/purge", content=b'{"session_id": "a\\ud83d"}'))


@pytest.mark.parametrize("echo", [False, True])
def test_a_completion_of_no_tokens_computes_its_prompt(http, echo):
    fields = {"max_tokens": 0, "echo": echo, "n": 2}
    whole = ok(complete(http, "Once upon a time", **fields))
    expected = "Once upon a time" if echo else ""
    assert [(c["text"], c["finish_reason"]) for c in whole["choices"]] == [(expected, "length")] * 2
    assert whole["usage"]["completion_tokens"] == 0

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(complete(http, "Once upon a time", **fields, **options).text)
    first = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
    assert ("".join(c["text"] for c in first), first[-1]["finish_reason"]) == (expected, "length")
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == whole["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("dialect", PATHS)
def test_half_an_emoji_is_read_as_a_replacement_character(http, dialect):
    cut = {"words": "Cut \ud83d", "stop": "\ude00", "user": "\ud83d!", "unknown": {"\ud83d": 1}}
    mended = {"words": "Cut \ufffd", "stop": "\ufffd", "user": "\ufffd!"}
    assert translated(dialect, **cut) == translated(dialect, **mended)
    ok(post(http, dialect, **cut, **SHORT))


def test_half_an_emoji_may_end_a_tools_result_or_a_warmups_text(http):
    call = messages.use(input={"city": "\ud83d"})
    turns = [*HELLO, messages.assistant(call), messages.user(messages.result("Sunny \ud83c"))]
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        ok(http.post(path, content=json.dumps({"model": "tiny", "messages": turns, **SHORT})))
    script = {"name": "cut", "prompts": [{"system": "Cut \ud83d"}]}
    ok(http.post("/v1/warmup", content=json.dumps(script)))


def test_mending_surrogates_keeps_pairs_and_escaped_backslashes():
    rng = random.Random(0)
    pieces = ["\\ud83d", "\\uDE00", "\\uD83D", "\\ude42", "\\\\", "ud83d", "\\u00e9", "\\n", "é"]
    for _ in range(2000):
        data = f'"{"".join(rng.choices(pieces, k=rng.randrange(7)))}"'.encode()
        expected = "".join("\ufffd" if "\ud800" <= c <= "\udfff" else c for c in json.loads(data))
        assert json.loads(body.without_lone_surrogates(data)) == expected


def test_an_ordinary_body_is_never_mended(monkeypatch):
    monkeypatch.delattr(body, "without_lone_surrogates")
    monkeypatch.delattr(body, "_with_integers")
    request = translated("chat", words="🙂", temperature=1.0, max_tokens=2)
    assert request.prompts[0].messages[0].content == "🙂"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", CONVERSATIONS)
def test_reasoning_can_be_left_out_of_the_reply(http, dialect, stream):
    words, fields = say("<think>QQQ</think>ZZZ"), {"temperature": 0, "stream": stream}

    def letters(**more):
        reply = post(http, dialect, words, **fields, **more)
        assert reply.status_code == 200, reply.text
        return {"Q", "Z"}.intersection(reply.text)

    assert letters() == {"Q", "Z"}
    assert letters(include_reasoning=False) == letters(reasoning={"exclude": True}) == {"Z"}


def test_a_schema_beside_json_object_shapes_the_reply(http):
    schema = {"const": {"a": 1}}
    reply = chat(http, max_tokens=32, response_format={"type": "json_object", "schema": schema})
    assert json.loads(ok(reply)["choices"][0]["message"]["content"]) == {"a": 1}


def test_a_text_block_has_only_its_text(http):
    (block,) = ok(post(http, "messages", say("Hi")))["content"]
    assert block == {"type": "text", "text": "Hi"}
    streamed = messages.events(post(http, "messages", say("Hi"), stream=True).text)
    assert streamed[1]["content_block"] == {"type": "text", "text": ""}
