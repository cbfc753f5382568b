"""What a template would drop or fail on reaches the model, or the request is refused."""

import json

import pytest
from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation, Message, Tool
from kvgrove.prompts.errors import PromptError
from tests.prompts.chats import (
    PLAIN,
    STRICT,
    TOOLS,
    render_text,
    renderer_for,
    span_texts,
    tool_loop,
)

USER = Message("user", "Rain?")
# Prints the system prompt only in a user's turn that is the last message.
LATE_SYSTEM = PLAIN.replace(
    "for m in messages %}", "for m in messages if m.role != 'system' %}"
).replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}",
)
# Writes a signature for each tool, and takes every type but three for a list of types.
SIGNATURES = """
{%- macro spell(p) %}{% if p.type in ['string', 'integer', 'object'] %}{{ p.type }}
{%- else %}{% for t in p.type %}{{ spell({'type': t}) }}{% endfor %}{% endif %}{% endmacro %}
{%- for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}
{%- for name, p in t.function.parameters.properties.items() %} {{ name }}={{ spell(p) }}{% endfor %}
{{- t.function.parameters | tojson }}{% endfor %}""" + PLAIN.replace("if tools", "if false")


def without_text_beside_calls(template):
    return template.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
def test_the_system_prompt_is_in_every_turn_and_keeps_its_place_in_a_tool_loop(tmp_path, tools):
    renderer, loop = renderer_for(tmp_path, LATE_SYSTEM), tool_loop().messages
    turns = [loop[:2], loop, [*loop, *loop[2:]]]
    first, second, third = (renderer.render(Conversation(m, tools), b"", False) for m in turns)
    assert "user:Be brief.\n\nRain?" in renderer.decode(first.token_ids)
    assert third.token_ids[: len(second.token_ids)] == second.token_ids
    assert second.token_ids[: len(first.token_ids)] == first.token_ids
    assert span_texts(renderer, third)["message", 0] == "Be brief."
    begun = Conversation([*loop[:2], Message("assistant", "It is")], tools, continues_last=True)
    assert render_text(renderer, begun).count("Be brief.") == 1


@pytest.mark.parametrize(
    "condition",
    [
        "m.role != 'system' or not tools",
        "m.role != 'system' or tools",
        "m.role != 'system' or m == messages[0]",
        "m.role != 'system' or m == messages[0] or messages[0].role == 'system'",
        "m.role != 'system' or m != messages[1]",
        "m.role != 'system' or messages | length < 4",
        "m.role != 'assistant' or m != messages[0]",
    ],
)
def test_a_message_that_the_template_would_skip_is_read(tmp_path, condition):
    template = PLAIN.replace("for m in messages", f"for m in messages if {condition}")
    renderer = renderer_for(tmp_path, template)
    roles = {"S": "system", "U": "user", "A": "assistant"}
    for shape in ("SU", "SSU", "SUASU", "UASU", "AU"):
        messages = [Message(roles[each], f"Text{index}") for index, each in enumerate(shape)]
        for tools in (TOOLS, ()):
            text = render_text(renderer, Conversation(messages, tools))
            assert in_order(text, *(message.content for message in messages))


@pytest.mark.parametrize("template", [PLAIN, STRICT], ids=["plain", "roles must alternate"])
def test_text_beside_calls_is_read_before_them(tmp_path, template):
    renderer = renderer_for(tmp_path, without_text_beside_calls(template))
    chat = tool_loop()
    chat.messages[2] = replace(chat.messages[2], content="I will look.")
    earlier = render_text(renderer, chat).partition("grey")[0]
    assert in_order(earlier, "Rain?", "assistant:I will look.", "Oslo")
    chat.messages.append(Message("assistant", "Wet."))
    assert render_text(renderer, chat).startswith(earlier)


def test_a_users_text_after_a_result_is_a_turn_of_its_own_where_the_template_allows(tmp_path):
    check = "{% if messages[:2] | map(attribute='role') | list == ['user', 'user'] %}"
    renderer = renderer_for(tmp_path, check + "{{ raise_exception('two') }}{% endif %}" + PLAIN)
    chat = Conversation([*tool_loop().messages, Message("user", "Snow?")], TOOLS)
    assert "user:Snow?" in render_text(renderer, chat)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("for m in messages", "for m in messages[-6:]", "system"),
        ("for c in m.tool_calls", "for c in (m.tool_calls or [])[:2]", r"messages\[2\]"),
        ("{{ m.content }}", "{{ m.content if m.name != 'clock' }}", r"messages\[3\]"),
    ],
)
def test_what_no_probe_foresaw_is_refused_by_its_name(tmp_path, old, new, name):
    system, user, call, result = tool_loop().messages
    messages = [
        replace(system, source="system"),
        user,
        replace(call, tool_calls=call.tool_calls * 3),
        replace(result, name="clock"),
        result,
        result,
        user,
    ]
    with pytest.raises(PromptError, match=f"leaves out `{name}`"):
        render_text(renderer_for(tmp_path, PLAIN.replace(old, new)), Conversation(messages, TOOLS))


def test_a_tool_that_the_template_skips_is_refused(tmp_path):
    renderer = renderer_for(
        tmp_path, PLAIN.replace("t in tools", "t in tools if t.function.description != 'Tool bbb'")
    )
    tools = tuple(Tool(name, f"Tool {name * 3}") for name in "abc")
    with pytest.raises(PromptError, match="leaves the tools out"):
        render_text(renderer, Conversation([USER], tools))


def with_property(schema):
    return Tool("find", "Finds.", {"type": "object", "properties": {"key": schema}})


@pytest.mark.parametrize(
    ("tool", "read"),
    [
        (Tool("find"), 'find: {"type": "object", "properties": {}}'),
        (Tool("find", "Finds.", {}), "find: Finds."),
        (Tool("find", original={"function": {"name": "find", "description": None}}), "find: "),
        (with_property({"type": ["string", "null"]}), '{"type": "string", "nullable": true'),
        (with_property({"type": ["string", "integer", "null"]}), "key=stringinteger"),
        (with_property({"type": "null"}), '{"const": null'),
        (
            with_property({"type": "number"}),
            json.dumps(with_property({"type": "number"}).parameters),
        ),
    ],
)
def test_a_valid_tool_that_the_template_fails_on_is_spelt_more_simply(tmp_path, tool, read):
    renderer = renderer_for(tmp_path, SIGNATURES)
    rendered = renderer.render(replace(tool_loop(), tools=(tool,)), b"", False)
    text = renderer.decode(rendered.token_ids)
    assert read in text
    assert text.startswith(render_text(renderer, Conversation(tool_loop().messages[:2], (tool,))))
    assert span_texts(renderer, rendered)["tool", 0].startswith("find")
