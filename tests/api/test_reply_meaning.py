"""The client gets what the model meant, in every dialect, whole and streamed."""

import json
from typing import NamedTuple

import pytest

from tests.api.anthropic import asking as messages
from tests.api.calls import bearer, chat, complete, error_of, events, ok
from tests.api.responses import asking as responses
from tests.scripted import say

NUMBER = {"type": "integer"}
SCHEMA = {"type": "object", "properties": {"z": NUMBER, "m": NUMBER, "a": {"type": "string"}}}


class Reply(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()


def written(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def ask_chat(http, script, stream, *, tools=None, budget=None, stop=()):
    fields = {"messages": [{"role": "user", "content": say(script)}], "max_tokens": 600}
    fields |= {"stop": stop, "thinking_token_budget": budget}
    if tools:
        fields["tools"] = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        fields["tool_choice"] = tools
    if stream:
        chunks = events(chat(http, **fields, stream=True).text)
        parts = [chunk["choices"][0]["delta"] for chunk in chunks]
    else:
        parts = [ok(chat(http, **fields))["choices"][0]["message"]]
    calls = []
    for piece in (piece for part in parts for piece in part.get("tool_calls", [])):
        if "id" in piece:
            calls.append([piece["function"]["name"], ""])
        calls[-1][1] += piece["function"]["arguments"]
    return Reply(
        "".join(part.get("reasoning", "") for part in parts),
        "".join(part.get("content") or "" for part in parts),
        tuple((name, json.loads(arguments)) for name, arguments in calls),
    )


def message_blocks(http, script, stream, *, tools=None, budget=None, stop=()):
    fields = {"messages": [{"role": "user", "content": say(script)}], "max_tokens": 600}
    fields["stop_sequences"] = stop
    if budget is not None:
        fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
    if tools:
        fields["tools"] = [{"name": "f", "input_schema": SCHEMA}]
        fields["tool_choice"] = {"type": "any" if tools == "required" else tools}
    if not stream:
        return ok(messages.create(http, **fields))["content"]
    blocks = []
    for event in messages.events(messages.create(http, **fields, stream=True).text):
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() - {"type"}:
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    return [b | {"input": json.loads(b.get("partial_json", "{}"))} for b in blocks]


def ask_messages(*args, **options):
    blocks = message_blocks(*args, **options)
    return Reply(
        "".join(block.get("thinking", "") for block in blocks),
        "".join(block.get("text", "") for block in blocks),
        tuple((b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"),
    )


def response_items(http, script, stream, *, tools=None, budget=None):
    fields = {"input": say(script), "max_output_tokens": 600, "store": False}
    if budget is not None:
        fields["thinking_token_budget"] = budget
    if tools:
        fields["tools"] = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}]
        fields["tool_choice"] = tools
    if not stream:
        return responses.respond(http, **fields)["output"]
    found = responses.stream(http, **fields)
    return [event["item"] for event in found if event["type"] == "response.output_item.done"]


def ask_responses(*args, **options):
    items = response_items(*args, **options)

    def text_of(kind):
        return "".join(p["text"] for item in items if item["type"] == kind for p in item["content"])

    calls = [item for item in items if item["type"] == "function_call"]
    made = tuple((call["name"], json.loads(call["arguments"])) for call in calls)
    return Reply(text_of("reasoning"), text_of("message"), made)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


WITH_STOPS = pytest.mark.parametrize("ask", [ask_chat, ask_messages])
EVERY_DIALECT = pytest.mark.parametrize("ask", [ask_chat, ask_messages, ask_responses])


@WITH_STOPS
def test_stop_strings_apply_to_the_content_alone(http, ask, stream):
    script = "<think>Question: 6x7</think>42 Question: 7x8"
    assert ask(http, script, stream, stop=["Question:"]) == Reply("Question: 6x7", "42 ")
    reply = ask(http, written('{"a": "Question:"}'), stream, tools="auto", stop=["Question:", "\n"])
    assert reply == Reply(calls=(("f", {"a": "Question:"}),))


def test_the_engine_stops_where_the_content_does(http):
    messages = [{"role": "user", "content": say([("<think>Q:</think>42 Q:", 1), (" on", 99)])}]
    reply = ok(chat(http, messages=messages, stop=["Q:"], max_tokens=400))
    assert reply["usage"]["completion_tokens"] <= len("<think>Q:</think>42 Q:")


@WITH_STOPS
def test_a_stop_string_may_be_or_hold_a_special_token(http, ask, stream):
    script = "one<|im_start|>two\n<|im_start|>user three"
    assert ask(http, script, stream, stop=["<|im_start|>"]).text == "one"
    assert ask(http, script, stream, stop=["\n<|im_start|>user"]).text == "onetwo"


def test_a_special_token_stops_a_completion_whose_logprobs_are_those_of_its_text(http, stream):
    fields = {"stop": ["<|endoftext|>"], "max_tokens": 40, "logprobs": 0, "stream": stream}
    reply = complete(http, say("é one<|endoftext|>two"), **fields)
    choices = [each["choices"][0] for each in (events(reply.text) if stream else [ok(reply)])]
    assert "".join(choice["text"] for choice in choices) == "é one"
    assert "".join(token for c in choices for token in c["logprobs"]["tokens"]).endswith(" one")
    assert choices[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize("ending", ["", "STOP more", "\n" + written("{}")], ids=repr)
def test_logprobs_cover_the_content_alone(http, stream, ending):
    script = f"<think>Hm é</think>\n\nIt is 🙂 42{ending}"
    fields = {"messages": [{"role": "user", "content": say(script)}], "max_tokens": 200}
    fields |= {"tools": [{"type": "function", "function": {"name": "f"}}], "stop": ["STOP"]}
    reply = chat(http, **fields, logprobs=True, stream=stream)
    choices = [each["choices"][0] for each in (events(reply.text) if stream else [ok(reply)])]
    entries = [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "It is 🙂 42"


def test_the_logprobs_of_a_response_cover_its_text_alone(http, stream):
    fields = {"input": say("<think>Hm</think>\n\n42"), "max_output_tokens": 99, "top_logprobs": 1}
    if stream:
        response = responses.stream(http, **fields)[-1]["response"]
    else:
        response = responses.respond(http, **fields)
    (part,) = response["output"][-1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] == "42"


@EVERY_DIALECT
def test_a_whole_call_in_reasoning_that_is_never_closed_is_the_call(http, ask, stream):
    reply = ask(http, "<think>Look.\n" + written('{"m": 1}'), stream, tools="auto")
    assert reply == Reply("Look.", "", (("f", {"m": 1}),))


@EVERY_DIALECT
@pytest.mark.parametrize("canonical", [False, True])
def test_a_forced_call_keeps_arguments_in_any_order(server, http, ask, stream, canonical):
    if canonical:
        http.headers.update(bearer(server.new_tenant(canonical_tools=True)))
    arguments = {"a": "x", "m": 2, "z": 3}
    reply = ask(http, written(json.dumps(arguments)), stream, tools="required")
    assert reply == Reply(calls=(("f", arguments),))


@EVERY_DIALECT
def test_reasoning_is_closed_at_its_budget_and_the_answer_follows(http, ask, stream):
    reply = ask(http, f"<think>{'~' * 90}</think>\n\n42", stream, budget=20)
    assert reply == Reply("~" * 20, "42")
    assert ask(http, "<think>~~</think>42", stream, budget=20) == Reply("~~", "42")


@EVERY_DIALECT
def test_nearly_right_calls_are_calls(http, ask, stream):
    long = "line\n" * 56
    script = written(f'{{"a": "{long}",}}') + "\n" + written("{}", "unknown")
    reply = ask(http, script, stream, tools="auto")
    assert reply == Reply(calls=(("f", {"a": long}), ("unknown", {})))
    fenced = 'Ok.\n```json\n{"name": "f", "arguments": {"m": 1}}\n```'
    assert ask(http, fenced, stream, tools="auto") == Reply("", "Ok.", (("f", {"m": 1}),))


@pytest.mark.parametrize("ask", [message_blocks, response_items])
def test_text_after_a_call_keeps_its_place(http, ask, stream):
    blocks = ask(http, f"First {written('{}')} then {written('{}')}", stream, tools="auto")
    assert [block["type"] in ("text", "message") for block in blocks] == [True, False] * 2


def test_only_a_strict_schema_is_refused_for_a_pattern_that_looks_ahead(http, stream):
    schema = {
        "type": "object",
        "properties": {"pin": {"type": "string", "pattern": "^(?!0)[0-9]+$"}},
    }

    def ask(strict):
        given = {"name": "reply", "schema": schema, "strict": strict}
        return chat(
            http, response_format={"type": "json_schema", "json_schema": given}, stream=stream
        )

    assert ask(False).status_code == 200
    assert "At `properties.pin`, the pattern looks ahead" in error_of(ask(True), 400)["message"]
