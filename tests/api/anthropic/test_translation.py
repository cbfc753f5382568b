import json

import pytest

from kvgrove.api.anthropic import signatures
from kvgrove.api.anthropic.body import UNSUPPORTED, MessagesBody
from kvgrove.api.anthropic.translation import request_to_run
from kvgrove.api.fields.images import IMAGE_PLACEHOLDER
from kvgrove.api.http.body import decode
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.prompts.conversation import JsonFormat, Message, ToolCall, ToolChoice
from kvgrove_tenants.directory.config import TenantConfig
from tests.api.anthropic.asking import MARKER, WEATHER, assistant, result, text, use, user
from tests.api.calls import GREEDY, HELLO

BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=4f1a9;"
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def read(data, config=None):
    body = decode(data, MessagesBody, UNSUPPORTED, Limits())
    return request_to_run(body, Limits(), config or TenantConfig())


def encoded(**fields):
    return json.dumps({**GREEDY, "messages": HELLO, **fields}).encode()


def conversation(config=None, **fields):
    return read(encoded(**fields), config).prompts[0]


def said(**fields):
    return [(each.role, each.content) for each in conversation(**fields).messages]


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        ([text(BILLING), text("Be brief."), text("\nBe kind.")], "Be brief.\nBe kind."),
        (f"{BILLING}\nBe brief.", "Be brief."),
        ([text(f"{BILLING}\r\n\nBe brief.")], "\nBe brief."),
        (f"Explain {BILLING}\nto me.", f"Explain {BILLING}\nto me."),
        ([text(BILLING)], None),
    ],
)
def test_the_billing_line_is_dropped_alone(system, kept):
    assert said(system=system)[:-1] == ([("system", kept)] if kept else [])


def test_a_users_own_text_keeps_such_a_line():
    assert said(messages=[user(text(BILLING))]) == [("user", BILLING)]


def test_results_follow_their_calls_and_messages_name_the_clients_places():
    turns = [
        user(text("Hi")),
        assistant(text("Looking."), use("a", input={"z": 1, "a": [2]}), use("b"), use("c")),
        user(
            text("First, "),
            result([text("4 "), text("°C")], "a"),
            result("no such city", "b", is_error=True),
            result(None, "c"),
            text("go on."),
        ),
        {"role": "system", "content": "Hurry."},
    ]
    calls = [("a", '{"z": 1, "a": [2]}'), ("b", "{}"), ("c", "{}")]
    assert conversation(system="Be brief.", messages=turns).messages == [
        Message("system", "Be brief.", source="system"),
        Message("user", "Hi", source="messages[0]"),
        Message(
            "assistant",
            "Looking.",
            tuple(ToolCall(call_id, "weather", arguments) for call_id, arguments in calls),
            source="messages[1]",
        ),
        Message("tool", "4 °C", tool_call_id="a", source="messages[2]"),
        Message("tool", "Error: no such city", tool_call_id="b", source="messages[2]"),
        Message("tool", "", tool_call_id="c", source="messages[2]"),
        Message("user", "First, go on.", source="messages[2]"),
        Message("system", "Hurry.", source="messages[3]"),
    ]


def test_an_inputs_numbers_are_kept_as_written():
    numbers = b'{"id": 123456789012345678901234567890, "rate": 1.10, "far": 1e400}'
    data = encoded(messages=[*HELLO, assistant(use(input="HERE")), user(result("ok"))])
    (call,) = read(data.replace(b'"HERE"', numbers)).prompts[0].messages[1].tool_calls
    assert call.arguments == numbers.decode()
    with pytest.raises(Refusal, match="UTF-8"):
        read(data.replace(b'"HERE"', b'{"a": "\xff"}'))


def test_turns_of_one_role_in_a_row_are_one_turn():
    turns = [user(text("a"), text("b")), user(text("c")), assistant(text("d")), assistant(use())]
    assert said(messages=turns) == [("user", "a\nb\n\nc"), ("assistant", "d")]


def test_a_system_message_may_last_until_the_next_user_turn():
    note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert said(messages=[*HELLO, note])[-1] == ("system", "Hurry.")
    later = said(messages=[*HELLO, note, assistant(text("Hi")), *HELLO])
    assert [role for role, _ in later] == ["user", "assistant", "user"]


@pytest.mark.parametrize(
    ("block", "reasoning"),
    [
        ({"type": "thinking", "thinking": "Hmm", "signature": "any"}, "Hmm"),
        ({"type": "thinking", "thinking": "", "signature": signatures.carrying("Hö")}, "Hö"),
        ({"type": "thinking", "thinking": "", "signature": "kvgrove:é"}, ""),
        ({"type": "redacted_thinking", "data": "opaque"}, ""),
    ],
)
def test_thinking_in_history_becomes_reasoning(block, reasoning):
    message = conversation(messages=[*HELLO, assistant(block, text("Hi")), *HELLO]).messages[1]
    assert (message.reasoning, message.content) == (reasoning, "Hi")


def test_the_thinking_option_goes_to_the_template():
    assert conversation().template_kwargs == {}
    for kind, enabled in [("enabled", True), ("adaptive", True), ("disabled", False)]:
        found = conversation(thinking={"type": kind, "budget_tokens": 1024}).template_kwargs
        assert found == {"enable_thinking": enabled, "thinking": enabled}


@pytest.mark.parametrize(
    ("last", "continues", "count"),
    [(assistant(text("It is")), True, 2), (assistant(), False, 1), (assistant(use()), False, 2)],
)
def test_only_text_is_a_prefill(last, continues, count):
    found = conversation(messages=[*HELLO, last])
    assert (found.continues_last, len(found.messages)) == (continues, count)


@pytest.mark.parametrize(
    ("given", "choice"),
    [
        (None, ToolChoice("auto")),
        ({"type": "none"}, ToolChoice("none")),
        ({"type": "auto", "disable_parallel_tool_use": True}, ToolChoice("auto", parallel=False)),
        ({"type": "any"}, ToolChoice("required")),
        ({"type": "tool", "name": "weather"}, ToolChoice("required", ("weather",), parallel=False)),
    ],
)
def test_every_tool_choice(given, choice):
    assert conversation(tools=[WEATHER], tool_choice=given).tool_choice == choice


def test_a_tools_examples_reach_the_model():
    (tool,) = conversation(tools=[{**WEATHER, "input_examples": [{"city": "Zürich"}]}]).tools
    assert tool.description == 'The weather in a city.\nExample inputs: [{"city": "Zürich"}]'


def test_both_names_of_the_output_format():
    given = {"type": "json_schema", "schema": WEATHER["input_schema"]}
    for fields in ({"output_format": given}, {"output_config": {"format": given, "effort": "low"}}):
        assert conversation(**fields).json_format == JsonFormat(WEATHER["input_schema"])


def test_markers_become_leases_wherever_they_stand():
    turns = [
        user(text("a", **HOUR), text("b", **MARKER)),
        assistant(use(**MARKER), use("b")),
        user(result([text("c", **HOUR)]), result("d", "b"), text("e", **MARKER)),
    ]
    tools = [{**WEATHER, **HOUR}]
    request = read(encoded(system=[text("s", **MARKER)], tools=tools, messages=turns, **MARKER))
    (found,) = request.prompts
    assert (request.lease_seconds, found.tools[0].lease_seconds) == (300, 3600)
    assert [each.lease_seconds for each in found.messages] == [300, 3600, 300, 3600, None, 300]


def test_a_tenant_may_have_a_placeholder_for_images():
    turns = [user(result([text("Shot: "), IMAGE]), IMAGE)]
    found = said(config=TenantConfig(on_image="placeholder"), messages=turns)
    assert found == [("tool", f"Shot: {IMAGE_PLACEHOLDER}"), ("user", IMAGE_PLACEHOLDER)]


SEARCHED = {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"error_code": "x"}}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"messages": [user(text("a"), IMAGE)]}, "messages[0].content[1]", "image"),
        ({"messages": [user(result([IMAGE]))]}, "messages[0].content[0].content[0]", "image"),
        ({"messages": [user({"type": "document"})]}, "messages[0].content[0]", "document"),
        ({"messages": [assistant(SEARCHED)]}, "messages[0].content[0]", "web_search_tool_result"),
        (
            {"messages": [user(result("", status="running"))]},
            "messages[0].content[0].status",
            "run",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools[0]", "web_search_2025"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "mcp_servers"),
        (
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0]",
            "compact_20260112",
        ),
    ],
)
def test_what_is_not_served_is_refused_by_name(fields, param, named):
    with pytest.raises(Refusal, match=named) as raised:
        conversation(**fields)
    assert (raised.value.cause, raised.value.param) == (Cause.UNSUPPORTED, param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [], "system": "Be brief."}, "messages"),
        ({"messages": [assistant()]}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [user(use())]}, "messages[0].content[0]"),
        ({"messages": [assistant(result("a"))]}, "messages[0].content[0]"),
        ({"messages": [assistant(use(input="{}"))]}, "messages[0].content[0].input"),
        ({"messages": [assistant(use(None))]}, "messages[0].content[0].id"),
        ({"messages": [user(result("a", None))]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [user(result({"a": 1}))]}, "messages[0].content[0].content"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"cache_control": {"type": "ephemeral", "ttl": "2h"}}, "cache_control.ttl"),
    ],
)
def test_a_fault_is_named_by_its_place(fields, param):
    with pytest.raises(Refusal) as raised:
        conversation(**fields)
    assert (raised.value.cause, raised.value.param) == (Cause.INVALID_VALUE, param)
