import itertools
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from kvgrove.api.openai.responses.body import ResponseBody, read_draft
from kvgrove.api.openai.responses.reply import ResponseReply
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.protocol import SamplingDefaults
from kvgrove_tenants.directory.config import TenantConfig
from tests.api.calls import chat, error_of, ok
from tests.api.responses.asking import (
    CLOCK,
    DEFAULTS,
    WEATHER,
    ask,
    cached,
    call_text,
    read_events,
    respond,
    stream,
    text_of,
    user,
)
from tests.scripted import say

EVERYTHING = {
    "input": say(
        f"<think>Both.</think>Wait.{call_text('weather', 'Oslo')}{call_text('clock', 'Lima')}"
    ),
    "tools": [WEATHER, CLOCK],
    "max_output_tokens": 300,
}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


def outline(events):
    types = (event["type"].removeprefix("response.") for event in events)
    return [name for name, _ in itertools.groupby(types)]


def without_ids(response):
    return [{**item, "id": "", "call_id": ""} for item in response["output"]]


def test_a_response_has_the_text_tokens_and_meter_of_a_chat(http):
    messages = [{"role": "system", "content": "Be brief."}, user("Hello, world!")]
    completion = ok(chat(http, messages=messages))
    prompt_tokens = completion["usage"]["prompt_tokens"]
    reply = ask(http, instructions="Be brief.", metadata={"run": "7"})
    response = ok(reply)

    assert text_of(response) == completion["choices"][0]["message"]["content"]
    assert response["usage"] == {
        "input_tokens": prompt_tokens,
        "input_tokens_details": {"cached_tokens": prompt_tokens - 1, "cache_write_tokens": 1},
        "output_tokens": 8,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt_tokens + 8,
    }
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (response["instructions"], response["metadata"]) == ("Be brief.", {"run": "7"})
    assert ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))["output_tokens"] == 8


def test_a_stream_tells_each_step_and_adds_up_to_the_whole_response(http):
    whole, events = respond(http, **EVERYTHING), stream(http, **EVERYTHING)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(stem):
        return item("content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    assert outline(events) == [
        *("created", "in_progress"),
        *(*part("reasoning_text"), *part("output_text"), *call, *call),
        "completed",
    ]
    last = events[-1]["response"]
    assert events[0]["response"]["output"] == []
    assert without_ids(last) == without_ids(whole)
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == last["output"]
    joined = [
        "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == each["id"])
        for each in last["output"]
    ]
    assert joined == ["Both.", "Wait.", '{"city": "Oslo"}', '{"city": "Lima"}']
    assert len({each["call_id"] for each in last["output"][2:]}) == 2
    assert 0 < last["usage"]["output_tokens_details"]["reasoning_tokens"] < 20


def test_reasoning_comes_as_a_summary_when_one_is_asked_for(http):
    asked = {"reasoning": {"summary": "auto"}, "max_output_tokens": 50}
    events = stream(http, input=say("<think>Easy.</think>Four."), **asked)
    assert outline(events)[3:7] == [
        "reasoning_summary_part.added",
        "reasoning_summary_text.delta",
        "reasoning_summary_text.done",
        "reasoning_summary_part.done",
    ]
    reasoning, _ = events[-1]["response"]["output"]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Easy."}]


def test_a_call_that_is_cut_short_is_incomplete(http):
    fields = {"input": say(call_text("weather", "Oslo" * 110)), "tools": [WEATHER]}
    last = stream(http, max_output_tokens=380, **fields)[-1]
    assert last["type"] == "response.incomplete"
    (call,) = last["response"]["output"]
    assert (call["type"], call["status"]) == ("function_call", "incomplete")
    assert respond(http, previous_response_id=last["response"]["id"], input="Go on.")["usage"]


def test_a_failure_closes_the_open_item_and_ends_the_stream():
    draft = read_draft(
        json.dumps(DEFAULTS | {"stream": True}).encode(), ResponseBody, Limits(), TenantConfig()
    )
    reply = ResponseReply(draft, "req_" + "0" * 32, SamplingDefaults(), store=True)
    sent = reply.events([]) + reply.events([Delta(0, "Half a", [])])
    events = read_events((sent + reply.failure(Refusal(Cause.DEADLINE, "Too late."))).decode())
    assert outline(events)[-3:] == ["output_item.done", "error", "failed"]
    assert events[-2]["code"] == "deadline_exceeded"
    failed = events[-1]["response"]
    assert (text_of(failed), failed["output"][0]["status"]) == ("Half a", "incomplete")
    assert (failed["error"]["message"], failed["store"]) == ("Too late.", False)


def test_an_empty_reply_is_still_a_message(http):
    response = respond(http, input=say(""))
    assert response["status"] == "completed"
    assert [part["text"] for part in response["output"][0]["content"]] == [""]


def test_logprobs_are_those_of_a_chat_streamed_or_not(http):
    expected = ok(chat(http, logprobs=True, top_logprobs=2))["choices"][0]["logprobs"]["content"]
    for entry in expected:
        for token in (entry, *entry["top_logprobs"]):
            # The last digits depend on what else is in the batch.
            token["logprob"] = pytest.approx(token["logprob"], abs=1e-3)
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    assert respond(http, **fields)["output"][0]["content"][0]["logprobs"] == expected
    deltas = (event for event in stream(http, **fields) if "delta" in event)
    assert [entry for event in deltas for entry in event["logprobs"]] == expected


def test_a_miss_is_explained_in_the_clients_own_places(http):
    def diverged_at(instructions, last):
        items = [user("One. " * 20), {"role": "assistant", "content": "Two."}, user(last * 20)]
        reply = ask(http, instructions=instructions * 20, input=items, max_output_tokens=1)
        return ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))["cache"]["diverged_at"]

    diverged_at("Be brief. ", "Three. ")
    assert diverged_at("Be brief. ", "Four. ") == "input[2]"
    assert diverged_at("Say much. ", "Four. ") == "instructions"


def test_prewarm_caches_the_prompt_and_generates_nothing(http):
    warmed = respond(http, prompt_cache_options={"prewarm": True})
    assert (warmed["status"], warmed["output"]) == ("completed", [])
    assert warmed["usage"]["output_tokens"] == 0
    assert cached(respond(http)) == warmed["usage"]["input_tokens"] - 1


@pytest.mark.parametrize("stored", [True, False])
def test_the_sdk_streams_a_tool_loop_whose_second_call_is_cached(sdk, stored):
    question = [user("Is it raining?" + say(call_text("weather", "Lima"), "It is dry."))]
    fields = {
        "model": "tiny",
        "instructions": "Use the tools.",
        "tools": [openai.pydantic_function_tool(Weather, name="weather")],
        "store": stored,
        "temperature": 0,
        "max_output_tokens": 200,
    }
    with sdk.responses.stream(input=question, tool_choice="required", **fields) as events:
        snapshots = [e.snapshot for e in events if e.type.endswith("arguments.delta")]
        first = events.get_final_response()
    (call,) = first.output
    assert (call.parsed_arguments, snapshots[-1]) == (Weather(city="Lima"), call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    history = {"input": [*question, *first.output, result]}
    if stored:
        history = {"previous_response_id": first.id, "input": [result]}
    with sdk.responses.stream(**history, **fields) as events:
        second = events.get_final_response()
    assert second.output_text == "It is dry."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_the_sdk_parses_a_structured_reply(sdk):
    response = sdk.responses.parse(**DEFAULTS | {"max_output_tokens": 100}, text_format=Weather)
    assert response.output_parsed.city in ("Oslo", "Lima")


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input": []}, "input", "invalid_value"),
        ({"input": "Hello " * 5000}, "input", "context_length_exceeded"),
        ({"max_output_tokens": 0}, "max_output_tokens", "invalid_value"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice", "invalid_value"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "nope"}}}},
            "text.format",
            "invalid_value",
        ),
    ],
)
def test_a_refusal_comes_before_any_stream_and_in_the_clients_words(http, fields, param, code):
    error = error_of(ask(http, stream=True, **fields), 400)
    assert (error["param"], error["code"]) == (param, code)


def test_replies_fit_this_servers_own_document(http):
    document = ok(http.get("/schema"))
    closed = {
        name: {"additionalProperties": False, **schema}
        for name, schema in document["components"]["schemas"].items()
    }
    schema = {"$ref": "#/components/schemas/ResponseObject", "components": {"schemas": closed}}
    jsonschema.Draft202012Validator(schema).validate(respond(http, top_logprobs=1, **EVERYTHING))


def test_events_and_listings_fit_openais_specification(http, shared_data):
    components = json.loads((shared_data / "specs/openai-openapi.json").read_text())["components"]
    events = stream(http, **EVERYTHING)
    later = respond(http, previous_response_id=events[-1]["response"]["id"])
    listing = ok(http.get(f"/v1/responses/{later['id']}/input_items"))
    names = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in components["schemas"].items()
        if name.startswith("Response") and name.endswith("Event") and "properties" in schema
    }
    # The specification has no null for the usage of a response in progress, though OpenAI sends it.
    one_of_each = {event["type"]: event for event in events[2:]}
    checks = [(names[kind], event) for kind, event in one_of_each.items()]
    for name, value in [*checks, ("Response", later), ("ResponseItemList", listing)]:
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)
