import json
import random
from datetime import datetime

import anthropic
import httpx
import pytest

from kvgrove.api.anthropic.body import MessagesBody
from tests.api import calls
from tests.api.anthropic.asking import (
    MARKER,
    WEATHER,
    assistant,
    client,
    create,
    error_of,
    events,
    prompt_tokens,
    result,
    text,
    use,
    user,
)
from tests.api.calls import HELLO, bearer, chat, ok
from tests.tiny import EOS_TOKEN_ID

COUNT = "/v1/messages/count_tokens"
ASK = {"model": "tiny", "max_tokens": 8, "messages": HELLO, "extra_body": {"temperature": 0}}


@pytest.fixture
def claude(server, key):
    with client(server, key) as sdk:
        yield sdk


def test_a_reply_is_that_of_chat_completions_streamed_or_not(claude, http):
    cold = claude.messages.create(**ASK)
    with claude.beta.messages.stream(**ASK) as stream:
        opening = next(iter(stream)).message.usage.model_copy()
        warm = stream.get_final_message()
    other = ok(chat(http))
    tokens = other["usage"]["prompt_tokens"]

    assert cold.content[0].text == warm.content[0].text == other["choices"][0]["message"]["content"]
    assert (cold.stop_reason, warm.stop_reason) == ("max_tokens", "max_tokens")
    assert (cold.usage.input_tokens, cold.usage.cache_creation_input_tokens) == (tokens, 0)
    for usage in (opening, warm.usage):
        assert (usage.cache_read_input_tokens, prompt_tokens(usage)) == (tokens - 1, tokens)
    assert (opening.output_tokens, warm.usage.output_tokens) == (0, 8)
    assert ok(http.get(f"/v1/requests/{cold._request_id}"))["output_tokens"] == 8
    assert ok(http.get("/v1/usage"))["data"][0]["requests"] == 3


def test_a_conversation_has_the_tokens_that_it_has_in_chat_completions(claude, http):
    function = {"name": "weather", "description": WEATHER["description"]}
    function |= {"parameters": WEATHER["input_schema"], "strict": True}
    call = {"name": "weather", "arguments": '{"city": "Zürich"}'}
    as_chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {
            "role": "assistant",
            "content": "Looking.",
            "tool_calls": [{"id": "toolu_1", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "toolu_1", "content": "4 °C"},
        {"role": "user", "content": "Well?"},
        {"role": "system", "content": "Hurry."},
    ]
    first = ok(chat(http, messages=as_chat, tools=[{"type": "function", "function": function}]))
    prompt = {
        "model": "tiny",
        "system": [text("Be "), text("brief.", **MARKER)],
        "tools": [{**WEATHER, "strict": True, **MARKER}],
        "messages": [
            *HELLO,
            assistant(text("Looking."), use(input={"city": "Zürich"})),
            user(result([text("4 °C")], **MARKER), text("Well?")),
            {"role": "system", "content": "Hurry."},
        ],
        **MARKER,
    }
    usage = claude.messages.create(**prompt, max_tokens=1).usage

    tokens = first["usage"]["prompt_tokens"]
    assert (prompt_tokens(usage), usage.cache_read_input_tokens) == (tokens, tokens - 1)
    assert claude.messages.count_tokens(**prompt).input_tokens == tokens
    assert claude.beta.messages.count_tokens(**prompt).input_tokens == tokens


def test_the_streaming_helper_completes_a_tool_loop_whose_second_call_is_cached(claude):
    def turn(messages, **fields):
        ask = {**ASK, "messages": messages, "tools": [WEATHER], **fields}
        with claude.messages.stream(**ask) as stream:
            return stream.get_final_message()

    first = turn(HELLO, max_tokens=200, tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    assert (first.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "weather")
    assert call.input in ({"city": "Oslo"}, {"city": "Zürich"})

    second = turn([*HELLO, assistant(call), user(result("4 °C", call.id))])
    assert second.content[0].type == "text"
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first.usage)


def test_a_reply_follows_the_output_schema(claude):
    given = {"format": {"type": "json_schema", "schema": WEATHER["input_schema"]}}
    reply = claude.messages.create(**{**ASK, "max_tokens": 200}, output_config=given)
    assert reply.stop_reason == "end_turn"
    assert json.loads(reply.content[0].text) in ({"city": "Oslo"}, {"city": "Zürich"})


def test_a_prefill_is_continued_where_it_ends(http):
    raw = "<|im_start|>user\nHello, world!<|im_end|>\n<|im_start|>assistant\nThe quick"
    expected = ok(calls.complete(http, raw))
    reply = ok(create(http, messages=[*HELLO, assistant(text("The quick"))]))
    assert reply["content"][0]["text"] == expected["choices"][0]["text"]
    assert reply["usage"]["cache_read_input_tokens"] == expected["usage"]["prompt_tokens"] - 1


def test_a_reply_says_what_ended_it(http):
    words = ok(create(http, max_tokens=24))["content"][0]["text"]
    stop = next(char for char in words[1:] if char.isascii() and char != words[0])
    fields = {"max_tokens": 24, "stop_sequences": ["never said", stop]}
    whole = ok(create(http, **fields))
    ending = events(create(http, **fields, stream=True).text)[-2]["delta"]

    assert whole["content"][0]["text"] == words.partition(stop)[0]
    for found in (whole, ending):
        assert (found["stop_reason"], found["stop_sequence"]) == ("stop_sequence", stop)
    ended = ok(create(http, logit_bias={EOS_TOKEN_ID: 100}))
    assert (ended["stop_reason"], ended["stop_sequence"], ended["content"]) == (
        "end_turn",
        None,
        [],
    )


def test_no_tokens_at_all_warms_the_cache(claude):
    cold = claude.messages.create(**{**ASK, "max_tokens": 0})
    with claude.messages.stream(**{**ASK, "max_tokens": 0}) as stream:
        warm = stream.get_final_message()
    for reply in (cold, warm):
        assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == (
            [],
            "max_tokens",
            0,
        )
    tokens = prompt_tokens(cold.usage)
    assert claude.messages.create(**ASK).usage.cache_read_input_tokens == tokens - 1


def test_a_marker_leases_the_prompt_up_to_its_place(server, admin, http):
    http.headers.update(bearer(server.new_tenant("leasing-messages")))

    def leased_tokens(system_marker, **fields):
        ok(
            create(
                http,
                system=[text("~" * 320, **system_marker)],
                messages=[user(text("^" * 320))],
                **fields,
            )
        )
        return ok(admin.get("/admin/cache"))["tenants"]["leasing-messages"]["leased_tokens"]

    # Each of these characters is a token, and a page has 16.
    assert leased_tokens({}) == 0
    assert 320 <= leased_tokens(MARKER) <= 336
    assert 640 <= leased_tokens({}, **MARKER) <= 672


def test_diagnostics_say_what_changed_since_a_message(server, claude):
    turns = [user(text("Hello, world! " * 9)), assistant(text("Hi")), user(text("Go on. " * 9))]
    ask = {**ASK, "system": "Be brief.", "tools": [WEATHER], "messages": turns}
    first = claude.messages.create(**ask, diagnostics={"previous_message_id": None})

    def diagnosed(sdk=claude, **changes):
        since = {"previous_message_id": first.id}
        with sdk.messages.stream(**ask | changes, diagnostics=since) as stream:
            return stream.get_final_message().diagnostics

    assert first.diagnostics is None
    assert diagnosed(messages=[*turns, assistant(text("No")), *HELLO]) is None
    for kind, changes in [
        ("system_changed", {"system": "Be kind."}),
        ("tools_changed", {"tools": [{**WEATHER, "name": "climate"}]}),
        ("messages_changed", {"messages": [*HELLO, *turns[1:]]}),
    ]:
        reason = diagnosed(**changes).cache_miss_reason
        assert reason.type == kind
        assert 0 < reason.cache_missed_input_tokens <= prompt_tokens(first.usage)
    with client(server, server.new_tenant()) as other:
        assert diagnosed(other).cache_miss_reason.type == "previous_message_not_found"


def test_the_key_may_come_in_either_header(server, key):
    for headers, status in [
        ({"x-api-key": key}, 200),
        ({"x-api-key": key, **bearer("placeholder")}, 200),
        ({"x-api-key": "placeholder", **bearer(key)}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({}, 401),
    ]:
        with httpx.Client(base_url=server.url, headers=headers, timeout=120) as http:
            reply = create(http, COUNT)
        assert reply.status_code == status, headers
    assert error_of(reply, 401, "authentication_error")["code"] == "invalid_api_key"


def test_every_failure_has_anthropics_shape(server, http):
    bad = "invalid_request_error"
    for path in ("/v1/messages", f"{COUNT}?beta=true"):
        assert error_of(http.post(path, content=b"{"), 400, bad)["code"] == "invalid_json"
        error_of(create(http, path, model="other"), 404, "not_found_error")
        error_of(http.get(path), 405, bad)
        error_of(http.post(path, headers=bearer(server.admin_key)), 403, "permission_error")
    error_of(http.post("/v1/messages/other"), 404, "not_found_error")
    error_of(http.post("/v1/messages", content=b" " * (2**24 + 1)), 413, "request_too_large")
    assert error_of(create(http, stop_sequences=["a"] * 99), 400, bad)["param"] == "stop_sequences"
    long_name = {"user_id": "a" * 9999}
    assert error_of(create(http, metadata=long_name), 400, bad)["param"] == "metadata.user_id"


def test_a_long_prompt_gets_the_sentence_that_clients_compact_on(server, http):
    turns = [user(text("~" * 5000))]
    tokens = ok(create(http, COUNT, messages=turns))["input_tokens"]
    error = error_of(create(http, messages=turns, stream=True), 400, "invalid_request_error")
    assert error["message"] == f"prompt is too long: {tokens} tokens > 4095 maximum"
    assert "maximum context length is 4096" in error["detail"]

    tokens = ok(create(http, COUNT))["input_tokens"]
    http.headers.update(bearer(server.new_tenant(tokens_per_minute=10)))
    message = create(http).json()["error"]["message"]
    assert message == f"prompt is too long: {tokens} tokens > 10 maximum"

    # No compaction could help this one.
    http.headers.update(bearer(server.new_tenant(on_overflow="refuse")))
    assert "lower `max_tokens`" in create(http, max_tokens=32_000).json()["error"]["message"]


def test_quotas_come_in_anthropics_headers_and_count_each_end_user(server, http):
    quota = {"requests_per_minute": 7, "end_user_quota": {"monthly_token_budget": 30}}
    http.headers.update(bearer(server.new_tenant(**quota)))
    served = create(http, metadata={"user_id": "first"}, max_tokens=30)
    refused = create(http, metadata={"user_id": "first"})

    assert error_of(refused, 429, "rate_limit_error")["code"] == "insufficient_quota"
    assert refused.headers["x-should-retry"] == "false"
    assert served.headers["anthropic-ratelimit-requests-remaining"] == "6"
    for reply in (served, refused):
        assert reply.headers["anthropic-ratelimit-requests-limit"] == "7"
        assert datetime.fromisoformat(reply.headers["anthropic-ratelimit-requests-reset"]).tzinfo
    ok(create(http, metadata={"user_id": "second"}))


def test_the_sdk_lists_the_models(claude):
    listed = [anthropic.types.ModelInfo(**each.to_dict()) for each in claude.models.list()]
    assert [each.id for each in listed] == ["tiny", "/models/org/tiny"]
    assert claude.models.retrieve("gpt-any").max_input_tokens == 4096
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.models.retrieve("other")
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_the_sdk_finds_an_errors_code(claude):
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.messages.create(**{**ASK, "model": "other"})
    assert (raised.value.type, raised.value.error_code) == ("not_found_error", "model_not_found")


def test_routes_that_are_not_served_are_refused_by_name(claude, http):
    for path, name in [
        ("embeddings", "Embeddings"),
        ("audio/speech", "Audio"),
        ("responses/compact", "Compaction"),
        ("responses/resp_1/cancel", "Background Responses"),
    ]:
        message = calls.error_of(http.post(f"/v1/{path}", json={}), 404)["message"]
        assert f"The {name} API is not supported" in message
    assert "not supported" not in calls.error_of(http.get("/v1/filesystem"), 404)["message"]
    calls.error_of(http.get("/v1/chat/completions"), 405)
    for listing, name in [(claude.messages.batches, "Message Batches"), (claude.files, "Files")]:
        with pytest.raises(anthropic.NotFoundError, match=f"The {name} API") as raised:
            listing.list()
        assert raised.value.body["type"] == "error"


def test_no_value_in_any_field_makes_the_server_fail(http):
    values = [0, -1, 1e308, 2**70, True, "", "\0", "🙂", [], [0], [{}], {}, {"type": "any"}, None]
    values += [[WEATHER, WEATHER], [text("")], [result("a")], [use()], [user()], [assistant()]]
    rng, statuses = random.Random(0), set()
    for _ in range(150):
        blocks = [text("a"), use(), result("b"), {"type": "thinking", "thinking": "c"}]
        fields = {"tools": [{**WEATHER}]}
        fields["messages"] = [user(blocks[0]), assistant(blocks[3], blocks[1]), user(blocks[2])]
        place = rng.choice([fields, fields, *fields["tools"], *fields["messages"], *blocks])
        names = MessagesBody.__struct_fields__ if place is fields else [*place]
        place[rng.choice(names)] = rng.choice(values)
        reply = create(http, **fields | {"max_tokens": 2})
        assert reply.status_code < 500, (fields, reply.text)
        statuses.add(reply.status_code)
    assert statuses >= {200, 400}
