"""The parser on the formats whose arguments are not JSON, and on those with channels."""

import json
import random

import msgspec
import pytest

from kvgrove.prompts.conversation import ToolCall
from kvgrove.prompts.templates.call_text import write_calls
from kvgrove.reply_parser import table
from kvgrove.reply_parser.markers import reply_markers
from kvgrove.reply_parser.shape import ReplyShape
from tests.prompts.replies.turns import channels_of, parsed
from tests.reply_parser.test_parser import LONG, random_text, stream

KINDS = {"s": ["string"], "n": ["integer"], "b": ["boolean"], "o": ["object", "array"]}
KINDS |= {"maybe": ["string", "null"], "either": ["string", "array"]}
TYPES = {"f": {key: frozenset(kinds) for key, kinds in KINDS.items()}}
ARGUMENTS = {"s": ' 12\n\t"<é>\\ \n', "n": 12, "b": False, "o": {"k": [None, "x"]}}
NEXT = "<|end|><|start|>assistant"
every_format = pytest.mark.parametrize("form", table.CALL_FORMATS, ids=lambda form: form.name)


def settings(form, **fields):
    names = frozenset({"f", "g.h"})
    own = {"calls": form, "tags": channels_of(form), "names": names, "parameter_types": TYPES}
    return own | fields


def read(form, reply, end="stop", **fields):
    """The shape goes through the wire's encoding, as on its way to the engine."""
    sent = msgspec.msgpack.encode(ReplyShape(**settings(form, **fields)))
    shape = msgspec.msgpack.decode(sent, type=ReplyShape)
    whole = parsed([reply], shape, end)
    assert parsed(reply, shape, end) == whole
    return whole


def written(form, *calls):
    return write_calls(form, [ToolCall("a1b2c3d4e", n, json.dumps(given)) for n, given in calls])


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


@every_format
def test_values_keep_their_types_and_whitespace(form):
    calls = [("f", ARGUMENTS), ("g.h", {})][: 1 if form.gap is None else 2]
    assert read(form, written(form, *calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "true", "true"),
        ("s", '"quoted"', '"quoted"'),
        ("s", "", ""),
        ("n", " 7 ", 7),
        ("n", "seven", "seven"),
        ("b", "True", True),
        ("o", "{'k': [None,]}", {"k": [None]}),
        ("o", f'["{LONG}", True]', [LONG, True]),
        ("o", f'["{LONG}", oops]', {"_malformed": ", oops]"}),
        ("maybe", "None", None),
        ("maybe", "5", "5"),
        ("either", "[draft] notes", "[draft] notes"),
        ("either", f'["{LONG}"]', [LONG]),
        ("either", f"[{LONG}]", f"[{LONG}]"),
        ("unlisted", "5", 5),
        ("unlisted", "05", "05"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_raw_text_takes_the_schemas_type(key, text, value):
    assert read(table.QWEN_XML, qwen(parameter(key, text)))[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (table.QWEN_XML, qwen("<parameter=s>\nx\n<parameter=n>\n1\n")),
        (table.QWEN_XML, qwen(parameter("s", "x") + parameter("n", 1)).removeprefix("<tool_call>")),
        (
            table.QWEN_XML,
            "<tool_call><function=f><parameter=s>x</parameter><parameter=n>1</parameter>",
        ),
        (table.QWEN_XML, '<tool_call>{"name": "f", "arguments": {"s": "x", "n": 1}}</tool_call>'),
        (table.GLM_4_7, '<tool_call>f{"s": "x", "n": 1}</tool_call>'),
        (
            table.GLM_4_7,
            "<tool_call>f\n<arg_key>s</arg_key> <arg_value>x"
            "<arg_key>n</arg_key><arg_value>1</tool_call>",
        ),
        (
            table.MINIMAX_M2,
            "<invoke name='f'><parameter name=s>x</parameter><parameter name='n'>1</invoke>",
        ),
        (table.GEMMA_4, '<|tool_call>call:f{"s": "x", n: 1,}'),
        (table.HARMONY, "<|channel|>analysis to=f<|message|>{'s': 'x', 'n': 1"),
    ],
)
def test_a_nearly_right_call_is_a_call(form, reply):
    assert read(form, reply) == ("", "", [("f", {"s": "x", "n": 1})])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (table.QWEN_XML, "Write <function=other> and <tool_call> tags."),
        (table.QWEN_XML, "```\n<function=f>\n</function>\n```"),
        (table.QWEN_XML, qwen(parameter("s", "x") + "oops\n")),
        (table.GLM_4_7, "Calls begin with the <tool_call> tag"),
        (table.GEMMA_4, '<|tool_call>call:f{s:<|"|>open}<tool_call|>'),
    ],
)
def test_what_does_not_parse_comes_back_as_text(form, reply):
    assert read(form, reply) == ("", reply, [])


def test_tags_inside_a_value_are_text():
    text = "End with </parameter>, </function> and </tool_call>; see\n<parameter=other>."
    assert read(table.QWEN_XML, qwen(parameter("s", text)))[2] == [("f", {"s": text})]


def test_an_opened_call_whose_value_never_ends_is_spoilt():
    reply = f"<tool_call>\n<function=f>\n<parameter=s>\n{LONG}"
    assert read(table.QWEN_XML, reply)[2] == [("f", {"s": {"_malformed": ""}})]


def test_a_strict_tool_is_not_called_without_the_opener_that_starts_its_grammar():
    reply = qwen("").removeprefix("<tool_call>\n")
    assert read(table.QWEN_XML, reply, enforced=True, strict_names=frozenset("f"))[1:] == (
        reply,
        [],
    )


@pytest.mark.parametrize("form", [table.QWEN_XML, table.GLM_4_5, table.MINIMAX_M2, table.GEMMA_4])
def test_a_call_in_reasoning_that_no_answer_follows_is_the_call(form):
    call = written(form, ("f", {"n": 1}))
    assert read(form, f"<think>Look.\n{call}") == ("Look.", "", [("f", {"n": 1})])
    assert read(form, f"<think>{call}</think>No") == (call, "No", [])


@every_format
@pytest.mark.parametrize("arguments", [{"s": "word " * 400}, {"o": ["word"] * 400}], ids=["s", "o"])
def test_long_values_stream(form, arguments):
    reply = written(form, ("f", arguments))
    _, deltas = stream([reply[at : at + 5] for at in range(0, len(reply), 5)], **settings(form))
    pieces = [piece.arguments for delta in deltas for piece in delta.calls]
    assert len(pieces) > 300
    assert json.loads("".join(pieces)) == arguments


@every_format
def test_damaged_replies_agree_however_they_are_split_and_complete_their_calls(form):
    rng, with_calls = random.Random(form.name), 0
    for _ in range(25):
        arguments = {"s": rng.choice(["", LONG]), "o": [rng.choice(["", LONG]), 1], "n": 1}
        reply = written(form, ("f", arguments))
        for _ in range(rng.randint(1, 2)):
            at = rng.choice([rng.randrange(60), len(reply) - rng.randrange(90)])
            reply = reply[:at] + random_text(rng) + reply[at + rng.choice([0, 1, 12, 999]) :]
        reply += rng.choice(["", "text", written(form, ("f", {}))])
        end = rng.choice(["stop", "stop", "length"])
        _, content, calls = read(form, reply, end)
        assert all(isinstance(each, dict) for _, each in calls[: -1 if end == "length" else None])
        _, deltas = stream(reply, end, **settings(form))
        scored = b"".join(entry.chosen.utf8 for delta in deltas for entry in delta.logprobs)
        assert scored.decode() == content, reply
        with_calls += bool(calls)
    assert with_calls > 3


@pytest.mark.parametrize(
    ("reply", "fields", "expected"),
    [
        (f"<|channel|>analysis<|message|>a{NEXT}<|channel|>final<|message|>b", {}, ("a", "b", [])),
        (
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis<|message|>b",
            {},
            ("a\nb", "", []),
        ),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
            {},
            ("", "Wait.", [("f", {})]),
        ),
        ("<|channel|>analysis to=python<|message|>1 + 1", {}, ("1 + 1", "", [])),
        (
            f"<|channel|>analysis<|message|>Q: a{NEXT}<|channel|>final<|message|>b Q: c",
            {"stop": ("Q:",)},
            ("Q: a", "b ", []),
        ),
        (
            '<|channel|>final<|message|>{"name": "f", "arguments": {}}',
            {},
            ("", '{"name": "f", "arguments": {}}', []),
        ),
        (
            '<|channel|>final<|message|>{"a": "<|end|>"}',
            {"calls_follow_text": False},
            ("", '{"a": "<|end|>"}', []),
        ),
        (" goes on", {"continues": True, "reasoning": "absent"}, ("", " goes on", [])),
        ("No header\nat all", {}, ("", "No header\nat all", [])),
        ("<|channel|>final No end", {}, ("", "No end", [])),
    ],
)
def test_harmonys_headers_say_what_each_message_is(reply, fields, expected):
    assert read(table.HARMONY, reply, **fields) == expected


def test_reasoning_tokens_run_to_the_end_of_the_analysis():
    tokens = ["<|channel|>", "analysis", "<|message|>", "a", "<|end|>", "<|start|>", "assistant"]
    reader, _ = stream(
        [*tokens, "<|channel|>", "final", "<|message|>", "b"], **settings(table.HARMONY)
    )
    assert reader.reasoning_tokens == 5


def test_an_answers_own_tags_are_left_out_only_at_its_ends():
    fields = {"tags": table.GRANITE_THINK}
    reply = "<think>a</think><response>Use </response> here.</response>"
    assert read(table.HERMES, reply, **fields) == ("a", "Use </response> here.", [])
    assert read(table.HERMES, "<response>b</response>", **fields)[1] == "<response>b</response>"


def test_a_reply_shows_a_special_token_only_if_the_vocabulary_has_its_format():
    harmony = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"}
    assert reply_markers({*harmony, "<|return|>"}, {}) & {*harmony, "<|return|>"} == harmony
    assert reply_markers({"<|end|>", "\n"}, {}).isdisjoint({"<|end|>", "\n"})
