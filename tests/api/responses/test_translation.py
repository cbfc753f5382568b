"""What a body becomes, with no server: the same conversation as through chat completions."""

import json

import pytest
from msgspec.structs import replace

from kvgrove.api.fields.images import IMAGE_PLACEHOLDER
from kvgrove.api.http.exchange import Origin
from kvgrove.api.openai import chat
from kvgrove.api.openai.responses.body import ResponseBody, read_draft
from kvgrove.api.openai.responses.translation import neutral_request
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal
from kvgrove.prompts.conversation import JsonFormat, ToolChoice
from kvgrove.prompts.templates.layout import definition
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import Quota, TenantConfig
from tests.api.responses.asking import CITY, CLOCK, WEATHER, user

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def translated(config=None, **fields):
    data = json.dumps({"model": "tiny", "input": "Hi", **fields}).encode()
    draft = read_draft(data, ResponseBody, Limits(), config or TenantConfig())
    return neutral_request(draft, draft.items)


def conversation(**fields):
    return translated(**fields).prompts[0]


def text(words, kind="input_text", **more):
    return {"type": kind, "text": words, **more}


def call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": '{"b":1}'}


def output(call_id, value):
    return {"type": "function_call_output", "call_id": call_id, "output": value}


def test_items_fold_into_the_messages_of_a_chat():
    ours = conversation(
        instructions="Be brief.",
        tools=[{**WEATHER, "strict": False}, {"strict": True, **CLOCK}],
        input=[
            {"role": "developer", "content": "Use tools."},
            {"type": "message", "role": "user", "content": [text("Oslo "), text("and Lima?")]},
            {"type": "reasoning", "summary": [], "content": [text("Two.", "reasoning_text")]},
            {"role": "assistant", "id": "m", "content": [text("One ", "output_text")]},
            call("a"),
            {"role": "assistant", "content": "moment."},
            call("b"),
            output("a", "cold"),
            output("b", [text("warm")]),
            {"type": "reasoning", "summary": [text("Done.", "summary_text")]},
            {"role": "assistant", "content": "Cold.", "phase": "commentary"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No more."}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
            user("Thanks"),
        ],
    )
    function = {"name": "weather", "arguments": '{"b":1}'}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in "ab"]
    functions = [
        {"name": "weather", "description": "Looks it up", "parameters": CITY},
        {"name": "clock", "description": "Looks it up", "parameters": CITY, "strict": True},
    ]
    body = {
        "model": "tiny",
        "tools": [{"type": "function", "function": each} for each in functions],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Use tools."},
            user("Oslo and Lima?"),
            {
                "role": "assistant",
                "content": "One moment.",
                "reasoning": "Two.",
                "tool_calls": calls,
            },
            {"role": "tool", "tool_call_id": "a", "content": "cold"},
            {"role": "tool", "tool_call_id": "b", "content": "warm"},
            {"role": "assistant", "content": "Cold.", "reasoning": "Done."},
            {"role": "assistant", "content": "No more."},
            user("Thanks"),
        ],
    }
    origin = Origin("req_", "", Caller("", "", TenantConfig(), "", Quota(), b""))
    theirs = chat.translate(json.dumps(body).encode(), Limits(), origin)[0].prompts[0]

    assert [replace(message, source="") for message in ours.messages] == theirs.messages
    assert json.dumps([*map(definition, ours.tools)]) == json.dumps(body["tools"])
    places = ["instructions", *(f"input[{index}]" for index in (0, 1, 2, 7, 8, 9, 11, 13))]
    assert [message.source for message in ours.messages] == places


@pytest.mark.parametrize(
    ("given", "mode", "names"),
    [
        (None, "auto", ()),
        ("none", "none", ()),
        ("required", "required", ()),
        ({"type": "function", "name": "clock"}, "required", ("clock",)),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}, "required", ("clock",)),
        ({"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}, "auto", ("clock",)),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, "none", ()),
    ],
)
def test_each_tool_choice(given, mode, names):
    chosen = conversation(tool_choice=given, parallel_tool_calls=False).tool_choice
    assert chosen == ToolChoice(mode, names, parallel=False)


def test_formats_and_effort():
    schema = {"type": "json_schema", "name": "city", "schema": CITY}
    assert conversation(text={"format": schema}).json_format == JsonFormat(CITY)
    assert conversation(text={"format": {"type": "json_object"}}).json_format == JsonFormat()
    assert conversation(text={"verbosity": "low"}).json_format is None
    assert conversation().template_kwargs == {}
    assert conversation(reasoning={"effort": "none"}).template_kwargs["enable_thinking"] is False


def test_cache_options_and_breakpoints_become_leases():
    marked = [
        user([text("a", prompt_cache_breakpoint={"mode": "explicit"})]),
        user([text("b", prompt_cache_breakpoint={"mode": "explicit", "ttl": "30m"})]),
        user("c"),
    ]
    explicit = translated(input=marked, prompt_cache_options={"mode": "explicit", "ttl": "12h"})
    assert explicit.lease_seconds is None
    assert [each.lease_seconds for each in explicit.prompts[0].messages] == [43200, 1800, None]
    assert translated(prompt_cache_options={"ttl": "30m"}).lease_seconds == 1800
    assert translated(prompt_cache_retention="24h").lease_seconds == 86400
    assert translated(prompt_cache_key="only a hint").lease_seconds is None


def test_a_tenant_may_have_a_placeholder_for_images():
    items = [user([text("See: "), IMAGE]), call("a"), output("a", [IMAGE])]
    asked, _, result = conversation(
        config=TenantConfig(on_image="placeholder"), input=items
    ).messages
    assert (asked.content, result.content) == (f"See: {IMAGE_PLACEHOLDER}", IMAGE_PLACEHOLDER)


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1].type", "web_search"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function", "beside `type`"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name", "required"),
        ({"input": [user([IMAGE])]}, "input[0].content[0]", "input_image"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0]", "input_file"),
        ({"input": [user([{"type": "input_text"}])]}, "input[0].content[0].text", "missing"),
        ({"input": [{"type": "mcp_call", "output": {}}]}, "input[0].type", "mcp_call"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "not supported"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role", "tool"),
        ({"input": [{}]}, "input[0].role", "required"),
        ({"input": [call("a"), output("b", "")]}, "input[1].call_id", "previous_response_id"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format.type", "grammar"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"metadata": {"note": "x" * 513}}, "metadata", "512"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(fields, param, named):
    with pytest.raises(Refusal) as refusal:
        translated(**fields)
    assert refusal.value.param == param
    assert named in refusal.value.message
