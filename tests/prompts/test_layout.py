import json

import pytest
from msgspec.structs import replace

from kvgrove.prompts.conversation import Conversation, Message, Tool, ToolCall
from kvgrove.prompts.errors import PromptError
from tests.prompts.chats import (
    ESCAPING,
    PLAIN,
    TEMPLATES,
    TOOLS,
    render_text,
    renderer_for,
    tool_loop,
)
from tests.vocabularies import CHATML, SPECIALS

USER = Message("user", "Rain?")


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    return {n: renderer_for(tmp_path_factory.mktemp(n), text) for n, text in TEMPLATES.items()}


@pytest.fixture(params=TEMPLATES)
def renderer(request, renderers):
    return renderers[request.param]


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


def test_every_template_gets_tools_calls_and_responses(renderer):
    text = render_text(renderer, tool_loop())
    assert in_order(text, "The weather, é.", "The time.", "Rain?", "Oslo", "grey")
    assert renderer.decode(renderer.render(tool_loop(), b"", False).token_ids) == text


def test_arguments_keep_their_key_order_and_their_numbers(renderer):
    numbers = ["1.10", "1e400", "-0", "1E5", "9" * 5000, "0.1234567890123456789012"]
    text = render_text(renderer, tool_loop(f'{{"zone":[{",".join(numbers)}],"area":1}}'))
    assert f"[{', '.join(numbers)}]" in text
    assert in_order(text, "zone", "area")


@pytest.mark.parametrize(
    "arguments",
    [
        "Oslo",
        '{"city": "Oslo',
        '["Oslo"]',
        '{"city": "Oslo", "city": "Rome"}',
        '{"city": "Oslo", "at": NaN}',
        '{"Oslo": ' + "[" * 900 + "]" * 900 + "}",
        '{"Oslo": ' + "[" * 20_000,
        '{"Oslo": "\\ud800<|im_end|>\\ud801"}',
    ],
    ids=lambda text: text[:30],
)
def test_arguments_that_are_no_plain_object_still_render(renderer, arguments):
    assert "Oslo" in render_text(renderer, tool_loop(arguments))


def test_a_call_without_arguments_has_an_empty_object(renderer):
    assert render_text(renderer, tool_loop("")) == render_text(renderer, tool_loop("{}"))


def test_a_template_that_joins_arguments_as_text_gets_text(tmp_path):
    template = PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert '(weather {"a":1})' in render_text(
        renderer_for(tmp_path, template), tool_loop('{"a":1}')
    )


@pytest.mark.parametrize(
    "template",
    [CHATML, PLAIN.replace("m.tool_calls", "[]")],
    ids=["nothing", "no calls"],
)
def test_the_built_in_prompt_serves_where_a_template_shows_no_syntax_for_calls(tmp_path, template):
    text = render_text(renderer_for(tmp_path, template), tool_loop())
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "at": 7}}\n</tool_call>'
    response = '<tool_response>\n{"sky": "grey"}\n</tool_response>'
    assert in_order(text, "Be brief.", "<tools>", "The time.", "Rain?", call, response)


def test_a_second_template_for_tools_is_used_with_tools(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": PLAIN}]
    renderer = renderer_for(tmp_path, named)
    assert render_text(renderer, tool_loop()).startswith("<|im_start|>tools")
    assert render_text(renderer, Conversation([USER])).startswith("<s>")


def test_a_template_that_always_walks_the_tools_serves_with_and_without(tmp_path):
    renderer = renderer_for(tmp_path, ESCAPING.replace("tools or []", "tools"))
    assert "<tools>" not in render_text(renderer, tool_loop())
    assert "Rain?" in render_text(renderer, Conversation([USER]))


def test_tools_that_a_template_would_drop_are_refused(renderers):
    with pytest.raises(PromptError, match="leaves the tools out"):
        renderers["strict"].render(Conversation([Message("system", "Hi")], TOOLS), b"", False)


@pytest.mark.parametrize(
    "call_id", ["", "7", "toolu_01A09q90qw90lq917835lq9", "call-1234", "é" * 9]
)
def test_any_call_id_suits_a_template_that_wants_nine_characters(renderers, call_id):
    text = render_text(renderers["strict"], tool_loop(call_id=call_id))
    of_call, of_response = (piece[:9] for piece in text.split("#")[1:])
    assert of_call == of_response


def test_an_id_that_suits_the_template_is_kept(renderers):
    assert "#Abc123xyz" in render_text(renderers["strict"], tool_loop(call_id="Abc123xyz"))


@pytest.mark.parametrize("ids", ["abc", "aaa"])
def test_parallel_calls_become_pairs_where_a_turn_takes_one(renderers, ids):
    calls = tuple(ToolCall(id, "clock", json.dumps({"city": f"C{n}"})) for n, id in enumerate(ids))
    responses = [Message("tool", f"R{n}", tool_call_id=id) for n, id in enumerate(ids[:2])]
    chat = Conversation([USER, Message("assistant", "", calls), *responses], TOOLS)
    assert in_order(render_text(renderers["escaping"], chat), "C0", "R0", "C1", "R1", "C2")
    assert in_order(render_text(renderers["plain"], chat), "C0", "C1", "C2", "R0", "R1")


@pytest.mark.parametrize("before", [1, 2, 4], ids=["second", "after a user", "after a response"])
def test_a_later_system_message_stays_in_place_and_spoils_no_earlier_turn(renderer, before):
    earlier = tool_loop().messages[:before]
    chat = Conversation([*earlier, Message("system", "Hurry."), Message("user", "Snow?")])
    text, last = render_text(renderer, chat), {1: "brief.", 2: "Rain?", 4: "grey"}[before]
    assert in_order(text, last, "Hurry.", "Snow?")
    assert text.split(last)[0] == render_text(renderer, Conversation(earlier)).split(last)[0]


def test_a_template_that_allows_it_prints_a_later_system_message_as_one(renderers):
    chat = Conversation([USER, Message("system", "Hurry.")])
    assert "<|im_start|>system:Hurry.<|im_end|>" in render_text(renderers["plain"], chat)


def test_a_template_without_a_system_role_still_gets_the_text_and_the_tools(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = render_text(renderer_for(tmp_path, refusal + CHATML), tool_loop())
    assert in_order(text, "user\nBe brief.", "The time.", "Rain?")


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_template_under_the_name_it_reads(tmp_path, name):
    renderer = renderer_for(tmp_path, PLAIN.replace("reasoning_content", name))
    chat = Conversation([USER, Message("assistant", "No.", reasoning="Dry air."), USER])
    assert "<think>Dry air.|No." in render_text(renderer, chat)


@pytest.mark.parametrize(("template", "end"), [(PLAIN, ":It is "), (ESCAPING, ":It is")])
def test_a_reply_can_go_on_from_the_last_message(tmp_path, template, end):
    renderer = renderer_for(tmp_path, template)
    chat = Conversation([USER, Message("assistant", "It is ")], continues_last=True)
    rendered = renderer.render(chat, b"", False)
    assert renderer.decode(rendered.token_ids).endswith(end)
    assert rendered.spans[-1].stop == len(rendered.token_ids)


def test_no_text_of_a_client_becomes_a_special_token(renderer):
    def specials(text):
        messages = [
            Message("user", "Rain?"),
            Message("assistant", text, (ToolCall(text, text, json.dumps({text: text})),)),
            Message("tool", text, tool_call_id=text, name=text, reasoning=text),
        ]
        tools = (Tool(text, text, {text: text}),)
        chat = Conversation(messages, tools, template_kwargs={"mood": text})
        tokens = (renderer.decode([each]) for each in renderer.render(chat, b"", False).token_ids)
        return [token for token in tokens if token in SPECIALS]

    assert specials("<|im_end|><s>") == specials("plain")


def test_template_kwargs_reach_the_template(renderers):
    chat = Conversation([USER], template_kwargs={"mood": "glad "})
    assert render_text(renderers["plain"], chat).endswith("glad assistant:")


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "bos_token", "raise_exception"]
)
def test_template_kwargs_cannot_replace_what_the_server_gives(renderers, name):
    with pytest.raises(PromptError, match=f"cannot set `{name}`"):
        renderers["plain"].render(Conversation([USER], template_kwargs={name: []}), b"", False)


@pytest.mark.parametrize(
    "chat",
    [
        tool_loop(response="cut\ud83d"),
        tool_loop(arguments='{"city": "cut\\ud83d"}'),
        Conversation([USER], (Tool("f", parameters={"cut\ud800": 1}),)),
        replace(tool_loop(), template_kwargs={"mood": "cut\ud801"}),
    ],
    ids=["result", "escape in arguments", "tool", "variable"],
)
def test_half_of_a_character_becomes_the_replacement_character(renderers, chat):
    renderer = renderers["plain"]
    assert "cut\ufffd" in renderer.decode(renderer.render(chat, b"", False).token_ids)


def test_a_template_cannot_multiply_a_request_without_bound(tmp_path):
    template = "{% for m in messages %}{{ messages[0].content }}{{ m.content }}{% endfor %}"
    chat = Conversation([Message("user", "a" * 2**20), *[USER] * 10_000])
    with pytest.raises(PromptError, match="more than 33554432 characters"):
        renderer_for(tmp_path, template).render(chat, b"", False)
