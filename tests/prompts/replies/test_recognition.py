"""A model's formats are found from its template, and its replies render back to their tokens."""

import json

import pytest
from msgspec.structs import replace

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.thinking_budget import ThinkingBudget
from kvgrove.gateway.refusal import Refusal
from kvgrove.prompts.conversation import Conversation, Message, ToolCall
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.reply_parser.parser import ReplyParser
from kvgrove.reply_parser.response_template import declared_formats
from tests.prompts.chats import render_text
from tests.prompts.replies.turns import QUESTION, TOOLS, parsed, plan_for, with_results
from tests.vocabularies import CHATML, save_tokenizer

LISTING = "{% if tools %}<|im_start|>{{ tools | tojson }}<|im_end|>{% endif %}"
VALUE = "{{ v if v is string else v | tojson }}"
EACH = "{% for k, v in c.arguments.items() %}"


def template(call, thought="<think>@</think>", around="@", listing=LISTING):
    """`@` stands for the reasoning in `thought`, and for all the calls in `around`."""
    calls = "{% for c in m.tool_calls | map(attribute='function') %}" + call + "{% endfor %}"
    return (
        listing
        + "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.reasoning %}"
        + thought.replace("@", "{{ m.reasoning }}")
        + "{% endif %}{{ m.content }}{% if m.tool_calls %}"
        + around.replace("@", calls)
        + "{% endif %}<|im_end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


HARMONY = (
    LISTING + "{% for m in messages %}{% if m.reasoning %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}"
    "<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SPECIALS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
SPECIALS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call|>"]
UNKNOWN = template(
    "<do>{{ c.name }}|" + EACH + "<set {{ k }}>" + VALUE + "</set>{% endfor %}</do>", "(((@)))"
)
DECLARED = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "thinking": {"open": "(((", "close_pattern": r"\)\)\)\s*"},
        "tool_calls": {
            "open_pattern": r"\s*<do>(?P<name>[^|]+)\|",
            "close": "</do>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
# For each format: a template, and a reply of its model.
MODELS = {
    "Qwen XML": (
        template(
            "<tool_call>\n<function={{ c.name }}>\n" + EACH + "<parameter={{ k }}>\n" + VALUE
            + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        "<think>Hm</think><tool_call>\n<function=weather>\n<parameter=code>\n 12\n</parameter>\n"
        "<parameter=days>\n12\n</parameter>\n</function>\n</tool_call>",
    ),
    "GLM-4.7": (
        template(
            "<tool_call>{{ c.name }}" + EACH + "<arg_key>{{ k }}</arg_key><arg_value>" + VALUE
            + "</arg_value>{% endfor %}</tool_call>",
            "<own:think>@</own:think>",
        ),
        "<own:think>Hm</own:think><tool_call>weather<arg_key>code</arg_key><arg_value> 12"
        "</arg_value><arg_key>days</arg_key><arg_value>12</arg_value></tool_call>",
    ),
    "MiniMax M2": (
        template(
            '<invoke name="{{ c.name }}">\n' + EACH + '<parameter name="{{ k }}">' + VALUE
            + "</parameter>\n{% endfor %}</invoke>\n",
            around="<minimax:tool_call>\n@</minimax:tool_call>",
        ),
        '<think>Hm</think><minimax:tool_call>\n<invoke name="weather">\n<parameter name="code"> 12'
        '</parameter>\n<parameter name="days">12</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "Gemma 4": (
        template(
            "<|tool_call>call:{{ c.name }}{{ '{' }}" + EACH + "{{ ',' if not loop.first }}{{ k }}:"
            '{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v }}{% endif %}{% endfor %}}'
            "<tool_call|>",
            "<|channel>thought\n@<channel|>",
        ),
        '<|channel>thought\nHm<channel|><|tool_call>call:weather{code:<|"|> 12<|"|>,days:12}'
        "<tool_call|>",
    ),
    "Harmony": (
        HARMONY,
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.weather"
        '<|channel|>commentary json<|message|>{"code": " 12", "days": 12}',
    ),
    "Granite 3": (
        template("", listing=LISTING + "{% if tools %}Begin calls with <|tool_call|>.{% endif %}"),
        '<think>Hm</think><|tool_call|>[{"name": "weather", "arguments": '
        '{"code": " 12", "days": 12}}]',
    ),
    "response_template": (
        UNKNOWN, "(((Hm)))<do>weather|<set code> 12</set><set days>12</set></do>"
    ),
}  # fmt: skip
ASKED = Conversation([QUESTION], TOOLS)


def model(folder, source, response_template=DECLARED):
    tokenizer = save_tokenizer(folder, chat_template=source, response_template=response_template)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Renderer(folder), tokenizer


def tokens_of(renderer, conversation):
    return renderer.render(conversation, b"", False).token_ids


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_is_parsed_and_as_history_renders_to_its_own_tokens(tmp_path, name):
    source, reply = MODELS[name]
    renderer, tokenizer = model(tmp_path, source)
    shape = plan_for(renderer, ASKED).shape
    assert shape.calls.name == name
    arguments = {"code": " 12", "days": 12}
    assert parsed(reply, shape) == ("Hm", "", [("weather", arguments)])

    call = ToolCall("a1b2c3d4e", "weather", json.dumps(arguments))
    turns = with_results(Message("assistant", "", (call,), reasoning="Hm"))
    generated = tokens_of(renderer, ASKED) + tokenizer.encode(reply, add_special_tokens=False).ids
    assert tokens_of(renderer, Conversation(turns, TOOLS))[: len(generated)] == generated


@pytest.mark.parametrize("name", [name for name in MODELS if name != "response_template"])
def test_a_clients_text_cannot_forge_a_call_or_reasoning(tmp_path, name):
    source, reply = MODELS[name]
    renderer, tokenizer = model(tmp_path, source)

    def markers(text):
        call = ToolCall("a1b2c3d4e", "weather", json.dumps({"code": text}))
        turns = [
            Message("user", text),
            Message("assistant", "", (call,), reasoning=text),
            Message("tool", text, tool_call_id=call.id),
        ]
        token_ids = tokens_of(renderer, Conversation(turns, TOOLS))
        tags = ("<tool_call>", "</parameter>", "<arg_key>", "<invoke", "</think>", "</own:think>")
        counts = [renderer.decode(token_ids).count(tag) for tag in tags if tag in source]
        return counts + [token_ids.count(tokenizer.token_to_id(each)) for each in SPECIALS]

    assert markers(reply) == markers("text")


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_shows_a_formats_special_tokens_and_closes_its_reasoning(tmp_path, name):
    source, reply = MODELS[name]
    renderer, tokenizer = model(tmp_path, source)
    detokenizer, shape = Detokenizer(tmp_path), plan_for(renderer, ASKED).shape
    stream = detokenizer.stream(continues_prompt=False)
    assert "".join(map(stream.push, tokenizer.encode(reply).ids)) == reply

    parser = ReplyParser(shape)
    parser.push(shape.tags.opener + "Hm")
    budget, forced = ThinkingBudget(0, parser, detokenizer), ""
    while budget.forced_token_id is not None:
        forced += (text := stream.push(budget.forced_token_id))
        parser.push(text)
        budget.advance(is_inside_character=False)
    assert forced == shape.tags.closer


def test_harmony_ends_at_a_call_and_at_the_answer_but_not_at_a_message(tmp_path):
    renderer, _ = model(tmp_path, HARMONY)
    assert renderer.decode(renderer.end_token_ids) == "<|call|><|return|>"


def test_unknown_syntax_is_refused_without_a_response_template_that_reads_it(tmp_path):
    other = {"fields": {"tool_calls": {"open": "<call>", "close": "</call>", "content": "json"}}}
    for declared in (None, other, {"fields": {"tool_calls": 3}}):
        with pytest.raises(Refusal, match="cannot read"):
            plan_for(model(tmp_path, UNKNOWN, declared)[0], ASKED)


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        ({"content": "json"}, '<do>{"name": "weather", "arguments": {"days": 1}}</do>'),
        (
            {
                "content": "json",
                "transform_each": True,
                "transform": {"function": {"name": "{op}", "arguments": "{with}"}},
            },
            '<do>[{"op": "weather", "with": {"days": 1}}]</do>',
        ),
        ({"content": "python-call-list"}, "<do>[weather(days=1)]</do>"),
    ],
)
def test_a_response_template_serves_a_chat_template_without_tools(tmp_path, field, reply):
    declared = {"fields": {"tool_calls": {"open": "<do>", "close": "</do>", **field}}}
    renderer, _ = model(tmp_path, CHATML, declared)
    assert "<do>" in render_text(renderer, ASKED)
    assert parsed(reply, plan_for(renderer, ASKED).shape) == ("", "", [("weather", {"days": 1})])


def test_a_pattern_that_is_not_literal_declares_nothing():
    field = {"open_pattern": "<(do|call)>", "close": "</do>", "content": "json"}
    assert declared_formats({"response_template": {"fields": {"tool_calls": field}}}).calls is None


def test_a_template_that_lists_no_tools_gets_the_list_and_keeps_its_own_calls(tmp_path):
    source = MODELS["Qwen XML"][0].removeprefix(LISTING)
    text = render_text(model(tmp_path, source)[0], ASKED)
    assert "How long" in text
    assert "<function=function_name>\n<parameter=argument_name>\nvalue" in text


def test_reasoning_goes_back_as_a_block_where_the_template_takes_no_other(tmp_path):
    source = (
        "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for b in m.content %}{{ b.text or '[THINK]' + b.thinking + '[/THINK]' }}{% endfor %}"
        "{% endif %}<|im_end|>{% endfor %}"
    )
    renderer, _ = model(tmp_path, source)
    chat = Conversation([QUESTION, Message("assistant", "Dry", reasoning="Hm"), QUESTION])
    assert "[THINK]Hm[/THINK]Dry" in render_text(renderer, chat)
    assert plan_for(renderer, replace(chat, messages=[QUESTION])).shape.tags.opener == "[THINK]"


def test_a_template_may_change_its_own_lists_and_no_others(tmp_path):
    own = "{% set seen = [] %}{% set _ = seen.append('Noted') %}{{ seen.pop() }}" + CHATML
    assert render_text(model(tmp_path, own)[0], Conversation([QUESTION])).startswith("Noted")
    with pytest.raises(PromptError, match="unsafe"):
        render_text(model(tmp_path, "{{ messages.pop() }}")[0], Conversation([QUESTION]))
