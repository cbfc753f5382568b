"""The grammar of each format allows the calls that its parser reads, and only valid ones."""

import json
import random

import jsonschema
import pytest
from msgspec.structs import replace

from kvgrove.gateway.preparation.replies import ReplyPlan
from kvgrove.gateway.refusal import Refusal
from kvgrove.guidance import compile_grammar
from kvgrove.prompts.conversation import Conversation, JsonFormat, Tool, ToolChoice
from kvgrove.prompts.replies.formats import ModelFormat, reply_shape
from kvgrove.reply_parser import table
from tests.prompts.replies.test_grammar import HELLO, REQUIRED, TRIE, WRITER
from tests.prompts.replies.turns import channels_of, parsed
from tests.reply_parser.test_formats import every_format, written

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 12},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": ["boolean", "null"]},
        "code": {"type": "string", "pattern": r"^\d{3}$|^a/b$"},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "stops": {
            "type": "array",
            "maxItems": 2,
            "items": {"properties": {"at": {"enum": ["x", 1]}}, "required": ["at"]},
        },
    },
    "required": ["unit", "days"],
    "$defs": {"unit": {"enum": ["c", "f"]}},
}
TOOLS = (Tool("f", parameters=SCHEMA, strict=True), Tool("f.all"))
GOOD = {"days": 2, "text": ' a\n"<b> ', "unit": "c", "exact": True, "code": "007", "day": None}
GOOD |= {"stops": [{"at": "x"}]}
CHANGES = [{"unit": "k"}, {"days": 0}, {"code": "1234"}, {"day": "soon"}, {"other": 1}]
CHANGES += [{"text": "x" * 13}, {"stops": [{}]}]
NOTATIONS = [table.QWEN_XML, table.GLM_4_7, table.MINIMAX_M2, table.GEMMA_4, table.MUSE]
NOTATIONS += [row for row in table.CALL_FORMATS if row.name in ("DeepSeek V4", "Kimi K3", "LFM2")]
each_notation = pytest.mark.parametrize("form", NOTATIONS, ids=lambda form: form.name)


class Language:
    def __init__(self, form, tags=None, **fields):
        conversation = Conversation(HELLO, **fields)
        model = ModelFormat(form, tags or channels_of(form), reasons=True)
        self.shape = replace(reply_shape(model, conversation, ""), enforced=True)
        plan = ReplyPlan(conversation, self.shape, True, "tools", "json_format")
        self.compiled = compile_grammar(TRIE, WRITER.write(plan, b"").source)

    def __contains__(self, text):
        matcher = self.compiled.deep_copy()
        for token_id in (*text.encode(), 256):
            if not matcher.compute_logit_bias()[token_id]:
                return False
            matcher.consume_token(token_id)
        return True

    def random_call(self, rng, start):
        matcher, text = self.compiled.deep_copy(), bytearray(start.encode())
        assert matcher.consume_tokens(list(text))
        while not (bias := matcher.compute_logit_bias())[256]:
            assert len(text) < 5000
            allowed = [byte for byte in range(256) if bias[byte]]
            text.append(rng.choice([byte for byte in allowed if byte < 128] or allowed))
            assert matcher.consume_token(text[-1])
        return text.decode()


def thought(form):
    tags = channels_of(form)
    return f"{tags.opener}Hm <a>{tags.closer}{tags.message_start}"


@every_format
def test_a_forced_call_is_in_the_models_format_and_follows_its_schema(form):
    allowed = Language(form, tools=TOOLS, tool_choice=REQUIRED)
    call = written(form, ("f", GOOD))
    assert call in allowed
    assert thought(form) + call in allowed
    assert (written(form, ("f.all", {}), ("f", GOOD)) in allowed) == (form.gap is not None)
    assert written(form, ("f", {"days": 2})) not in allowed
    assert written(form, ("g", {})) not in allowed
    assert "Hello" not in allowed


@each_notation
def test_each_keyword_is_enforced_in_each_notation(form):
    allowed = Language(form, tools=TOOLS, tool_choice=REQUIRED)
    assert [each for each in CHANGES if written(form, ("f", GOOD | each)) in allowed] == []


@each_notation
def test_whatever_a_grammar_allows_is_parsed_as_a_valid_call(form):
    allowed = Language(form, tools=TOOLS, tool_choice=ToolChoice("required", ("f",)))
    rng = random.Random(0)
    start = "".join(written(form, ("f", GOOD)).partition("f")[:2])  # past any reasoning
    for _ in range(15):
        _, content, [(_, arguments)] = parsed([allowed.random_call(rng, start)], allowed.shape)
        assert not content
        jsonschema.validate(arguments, SCHEMA)


@every_format
def test_with_strict_tools_text_is_free_and_a_call_is_valid(form):
    allowed = Language(form, tools=TOOLS, tool_choice=ToolChoice(parallel=False))
    tags = channels_of(form)
    text = f"{tags.answer_opener}Let me <see>."
    lead = text + tags.closer + tags.message_start if tags.has_channels else text
    lead = thought(form) + ("" if form.is_bare else lead)
    assert text in allowed
    assert lead + written(form, ("f", GOOD)) in allowed
    assert lead + written(form, ("f.all", {"any": [1, "a"], "key": "b"})) in allowed
    assert lead + written(form, ("f", GOOD | {"unit": "k"})) not in allowed
    assert lead + written(form, ("f", GOOD), ("f", GOOD)) not in allowed
    assert lead + written(form, ("f", GOOD)) not in Language(
        form, tools=TOOLS, tool_choice=ToolChoice("none")
    )


@pytest.mark.parametrize("tags", [*table.REASONING_FORMATS, table.GRANITE_THINK], ids=str)
def test_a_json_reply_may_follow_reasoning(tags):
    allowed = Language(table.HERMES, tags, json_format=JsonFormat())
    start = f"{tags.opener}Hm{tags.closer}{tags.message_start}{tags.answer_opener}"
    reply = start + json.dumps({"a": tags.closer}) + "".join(tags.answer_closers)
    assert reply in allowed
    assert start + "Hello" not in allowed
    assert parsed(reply, allowed.shape) == ("Hm", json.dumps({"a": tags.closer}), [])


@pytest.mark.parametrize("form", [table.QWEN_XML, table.GLM_4_5, table.GEMMA_4])
def test_a_call_inside_reasoning_is_guided_too(form):
    allowed = Language(form, tools=TOOLS)
    assert "<think>Hm\n" + written(form, ("f", GOOD)) in allowed
    assert "<think>Hm\n" + written(form, ("f", {})) not in allowed


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2026-02-28T23:59:01.5+01:00", "2026-02-30T00:00:00Z"),
        ("duration", "P1Y2MT3H", "P"),
        ("email", "a.b+c@example.org", "a@b@c"),
        ("hostname", "a-b.example", "-a"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uri", "https://example.org/a?b=%20#c", "no scheme"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ],
)
def test_formats_hold_in_raw_text(name, good, bad):
    tool = Tool("f", parameters={"properties": {"a": {"type": "string", "format": name}}})
    allowed = Language(table.QWEN_XML, tools=(tool,), tool_choice=REQUIRED)
    assert written(table.QWEN_XML, ("f", {"a": good})) in allowed
    assert written(table.QWEN_XML, ("f", {"a": bad})) not in allowed


def test_a_string_cannot_pass_for_an_array_that_breaks_the_schema():
    either = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
    tool = Tool("f", parameters={"properties": {"a": either}})
    allowed = Language(table.QWEN_XML, tools=(tool,), tool_choice=REQUIRED)
    calls = [written(table.QWEN_XML, ("f", {"a": value})) for value in ("x", [1], ["x"])]
    assert [call in allowed for call in calls] == [True, True, False]


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ({"a>b": {"type": "string"}}, "cannot be written in this model's format"),
        ({"a": {"type": "string", "pattern": "^(?!x)"}}, "looks ahead"),
        ({"a": {"type": "nope"}}, "nope"),
    ],
)
def test_a_schema_that_the_format_cannot_hold_is_refused(properties, cause):
    tool = Tool("f", parameters={"properties": properties}, strict=True)
    with pytest.raises(Refusal, match=rf"tools\[0\].*{cause}"):
        Language(table.QWEN_XML, tools=(tool,))
