import json
import random

import jsonschema
import pytest

from kvgrove.api.fields.images import IMAGE_PLACEHOLDER
from tests.api.calls import HELLO, bearer, cached_tokens, chat, error_of, events, ok
from tests.scripted import say

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "hourly": {"type": "boolean"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Oslo", "Zürich", "<|im_end|>"]}},
}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def written(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def saying(*replies):
    return [{"role": "user", "content": say(*replies)}]


TOOLS = [tool("weather.get", WEATHER), tool("now")]
ASK = {"model": "tiny", "temperature": 0, "max_tokens": 400, "tools": TOOLS}


def calls_of(choice):
    calls = choice["message"].get("tool_calls", [])
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def test_the_sdk_completes_a_tool_loop_and_the_second_call_is_cached(sdk):
    calls = written("weather.get", '{"hourly": true, "city": "Oslo"}') + "\n" + written("now", "{}")
    messages = saying(f"I will look.\n{calls}", "Rain.")
    with sdk.chat.completions.stream(messages=messages, **ASK) as stream:
        streamed = stream.get_final_completion().choices[0]
    first = sdk.chat.completions.create(messages=messages, **ASK)
    for choice in (streamed, first.choices[0]):
        made = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "I will look.")
        assert [(call.function.name, call.function.arguments) for call in made] == [
            ("weather.get", '{"hourly": true, "city": "Oslo"}'),
            ("now", "{}"),
        ]
        assert len({call.id for call in made}) == 2

    messages.append(first.choices[0].message)
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in made]
    second = sdk.chat.completions.create(messages=messages, **ASK)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Rain.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "after"),
    [
        ({}, "\n<tool_response>\nIt is noon.\n</tool_response>"),
        ({"tool_choice": "required"}, "\n<tool_response>\nIt is noon.\n</tool_response>"),
        ({"tool_choice": "required"}, "\nThat should tell us what time it is."),
        ({"tools": [tool("now", strict=True)]}, "\nThat should tell us what time it is."),
    ],
)
def test_a_model_that_runs_on_after_its_call_is_stopped(http, fields, after):
    call = written("now", "{}")
    reply = ok(chat(http, **ASK | fields, messages=saying([(call, 1), (after, 50)])))
    (choice,) = reply["choices"]
    assert (calls_of(choice), choice["finish_reason"]) == ([("now", "{}")], "tool_calls")
    assert choice["message"]["content"] is None
    assert reply["usage"]["completion_tokens"] <= len(call) + 25


def test_a_call_that_does_not_parse_comes_back_as_text(http):
    text = written("now", "{oops}")
    (choice,) = ok(chat(http, **ASK, messages=saying(text)))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
    assert "tool_calls" not in choice["message"]


def test_reasoning_is_split_from_the_answer_and_counted(http):
    messages = saying("<think>\nLet me see.\n</think>\n\nYes.")
    reply = ok(chat(http, messages=messages, max_tokens=99))
    message, usage = reply["choices"][0]["message"], reply["usage"]
    assert (message["reasoning_content"], message["content"]) == ("Let me see.", "Yes.")
    assert 0 < usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"]
    chunks = events(chat(http, messages=messages, max_tokens=99, stream=True).text)
    thought = [chunk["choices"][0]["delta"].get("reasoning", "") for chunk in chunks]
    assert "".join(thought) == "Let me see."


def test_every_choice_of_a_forced_call_is_valid_despite_stops_and_ignore_eos(http):
    fields = {"temperature": 1.5, "seed": 1, "n": 8, "stop": ["\n", '"'], "ignore_eos": True}
    choices = ok(chat(http, **ASK | fields, tool_choice=named("weather.get")))["choices"]
    for choice in choices:
        ((name, arguments),) = calls_of(choice)
        assert (name, choice["finish_reason"]) == ("weather.get", "tool_calls")
        assert choice["message"]["content"] is None
        jsonschema.validate(json.loads(arguments), WEATHER)
    assert len({calls_of(choice)[0] for choice in choices}) > 1


def test_the_deltas_of_a_call_without_arguments_join_to_an_empty_object(http):
    chunks = events(chat(http, **ASK, tool_choice=named("now"), stream=True).text)
    pieces = [p for chunk in chunks for p in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == "{}"
    assert [("id" in p, "name" in p["function"]) for p in pieces].count((True, True)) == 1


def test_the_limit_inside_the_arguments_is_length(http):
    schema = {"properties": {"text": {"type": "string", "minLength": 5000}}, "required": ["text"]}
    reply = chat(http, tools=[tool("f", schema)], tool_choice="required", max_tokens=80)
    (choice,) = ok(reply)["choices"]
    assert choice["finish_reason"] == "length"
    assert calls_of(choice)[0][1].startswith('{"text": "')


def test_the_choice_limits_the_calls_and_never_changes_the_prompt(http):
    both = written("weather.get", '{"city": "Oslo"}') + "\n" + written("now", "{}")
    ask = {**ASK, "messages": saying(both), "max_tokens": 200}

    def names(**fields):
        reply = ok(chat(http, **ask, **fields))
        assert reply["usage"]["prompt_tokens_details"]["cache_write_tokens"] == 1
        return [name for name, _ in calls_of(reply["choices"][0])]

    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("now")]}}

    ok(chat(http, **ask))
    assert names() == names(tool_choice="required") == ["weather.get", "now"]
    assert names(parallel_tool_calls=False) == ["weather.get"]
    assert names(tool_choice="none") == []
    assert names(tool_choice=allowed("required")) == ["now"]
    assert set(names(tool_choice=allowed("auto"))) == {"now"}


def test_text_without_calls_runs_to_its_limit_under_ignore_eos(http):
    fields = {"tool_choice": "none", "ignore_eos": True, "max_tokens": 20}
    reply = ok(chat(http, **ASK | fields, messages=saying("Hi")))
    assert reply["usage"]["completion_tokens"] == 20


def test_a_strict_tool_overrules_the_model(http):
    messages = saying(written("f", '{"city": "Paris"}'))
    fields = {"tools": [tool("f", WEATHER, strict=True)], "parallel_tool_calls": False}
    (choice,) = ok(chat(http, **ASK | fields, messages=messages))["choices"]
    jsonschema.validate(json.loads(calls_of(choice)[0][1]), WEATHER)


def test_the_legacy_functions_get_a_legacy_reply(http):
    fields = {"functions": [{"name": "now"}], "function_call": {"name": "now"}, "max_tokens": 99}
    (choice,) = ok(chat(http, **fields))["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "now", "arguments": "{}"}
    history = [*HELLO, choice["message"], {"role": "function", "name": "now", "content": "noon"}]
    ok(chat(http, **fields, messages=history))


def test_a_format_is_enforced(http):
    reply = chat(http, response_format=json_schema(WEATHER), max_tokens=400, temperature=1, seed=0)
    (choice,) = ok(reply)["choices"]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), WEATHER)

    messages = saying('{"a": [1, null]} and more')
    reply = chat(http, response_format={"type": "json_object"}, messages=messages, max_tokens=99)
    assert ok(reply)["choices"][0]["message"]["content"] == '{"a": [1, null]}'


def test_a_schema_without_end_runs_to_the_limit(http):
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    reply = chat(http, tools=[tool("f", endless)], tool_choice="required", max_tokens=60)
    assert ok(reply)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": json_schema({"type": "nope"})}, "response_format"),
        ({"response_format": json_schema({"$ref": "#"})}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"tools": [tool("f", {"type": "nope"})], "tool_choice": "required"}, "tools[0]"),
        ({"tools": [tool("f"), tool("f")]}, "tools[1]"),
        ({"tools": [tool('a"b')]}, "tools[0]"),
        ({"tools": [tool("f", 7)]}, "tools[0].function.parameters"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [tool(f"f{n}") for n in range(1025)]}, "tools"),
        ({"tools": TOOLS, "tool_choice": named("absent")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"prompt_cache_options": {"ttl": "ever"}}, "prompt_cache_options.ttl"),
    ],
)
def test_a_fault_is_refused_by_its_path_before_any_stream(http, fields, param):
    error = error_of(chat(http, stream=True, **fields), 400)
    assert (error["code"], error["param"]) == ("invalid_value", param)


def test_no_value_in_a_tool_or_a_schema_makes_the_server_fail(http):
    rng = random.Random(0)
    values = [0, -1, 1e308, 10**30, True, None, "", "#", "object", "\\", [], [[]], {}, {"a": 1}]
    keywords = ["type", "properties", "required", "items", "enum", "$ref", "$id", "x-guidance"]
    keywords += ["pattern", "anyOf", "additionalProperties", "const", "maxItems", "$schema"]
    for _ in range(60):
        schema = {rng.choice(keywords): rng.choice(values) for _ in range(2)}
        forced = {"tools": [tool("f", schema)], "tool_choice": "required"}
        reply = chat(http, **rng.choice([forced, {"response_format": json_schema(schema)}]))
        assert reply.status_code in (200, 400), (schema, reply.text)


def test_oversized_tools_and_arguments_are_refused_before_they_are_tokenised(http):
    words = "word " * 200_000
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": words}}
    for fields in (
        {"tools": [tool("f", description=words)]},
        {"tools": [tool("f", remark=words)]},
        {"messages": [{"role": "tool", "tool_call_id": "1", "content": ""}] * 16_000},
        {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]},
    ):
        error = error_of(chat(http, **fields), 400)
        assert error["code"] == "context_length_exceeded"
        assert "at least" in error["message"].partition("and the reply")[0]


def test_cache_markers_never_change_the_tokens(http):
    control = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    part = {"type": "text", "text": HELLO[0]["content"], **control}
    part["prompt_cache_breakpoint"] = {"mode": "explicit"}
    prompt_tokens = ok(chat(http, tools=TOOLS))["usage"]["prompt_tokens"]
    marked = chat(
        http,
        tools=[TOOLS[0], TOOLS[1] | control],
        messages=[{"role": "user", "content": [part]}],
        prompt_cache_options={"mode": "explicit", "ttl": "30m"},
    )
    assert cached_tokens(marked) == prompt_tokens - 1


def test_a_request_that_stores_nothing_reports_no_cache_writes(http):
    details = ok(chat(http, cache_store=False))["usage"]["prompt_tokens_details"]
    assert details == {"cached_tokens": 0, "cache_write_tokens": 0}


def test_a_tenant_may_choose_a_placeholder_for_images(server, http):
    http.headers.update(bearer(server.new_tenant(on_image="placeholder")))
    plain = ok(chat(http, messages=[{"role": "user", "content": IMAGE_PLACEHOLDER}]))
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    reply = chat(http, messages=[{"role": "user", "content": image}])
    assert cached_tokens(reply) == plain["usage"]["prompt_tokens"] - 1
