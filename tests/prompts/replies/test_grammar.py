"""What each request lets a model write, tried byte by byte."""

import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.grammars import GrammarWriter
from kvgrove.gateway.preparation.replies import ReplyPlan, ReplyPlanner
from kvgrove.gateway.refusal import Refusal
from kvgrove.gateway.request import InferenceRequest
from kvgrove.guidance import compile_grammar, token_trie
from kvgrove.prompts.conversation import Conversation, JsonFormat, Message, Tool, ToolChoice
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.replies.formats import ModelFormat, probe, reply_shape
from kvgrove.reply_parser.table import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_ARRAY, QWEN_XML
from tests.vocabularies import save_tokenizer

ARRAY, ARGS = MISTRAL_ARRAY, MISTRAL_ARGS
JSON_FORMS = [HERMES, LLAMA, ARRAY, ARGS]
TRIE = token_trie([*(bytes([byte]) for byte in range(256)), b""], [256], list)
HELLO = [Message("user", "Hello")]
UNIT = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "$defs": {"unit": {"enum": ["c", "f"]}},
}
TOOLS = (Tool("get", parameters=UNIT, strict=True), Tool("get.all"))
GOOD, BAD = '{"unit": "c"}', '{"unit": "k"}'
REQUIRED = ToolChoice("required")
WRITER = GrammarWriter(Limits())


def written(form, *calls):
    if form is ARGS:
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls)
    key = "parameters" if form is LLAMA else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    if form is HERMES:
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
    return f"[TOOL_CALLS][{', '.join(objects)}]" if form is ARRAY else "; ".join(objects)


def source(form=HERMES, reasons=False, prompt_end="", **fields):
    conversation = Conversation(HELLO, **fields)
    shape = replace(reply_shape(ModelFormat(form), conversation, prompt_end), enforced=True)
    return WRITER.write(ReplyPlan(conversation, shape, reasons, "tools", "json_format"), b"").source


def language(*args, **fields):
    compiled = compile_grammar(TRIE, source(*args, **fields))
    assert not compiled.get_error()

    def allows(text):
        matcher = compiled.deep_copy()
        for token_id in (*text.encode(), 256):
            if not matcher.compute_logit_bias()[token_id]:
                return False
            matcher.consume_token(token_id)
        return True

    return allows


@pytest.mark.parametrize("form", JSON_FORMS)
def test_a_forced_call_is_in_the_models_format_and_follows_its_schema(form):
    allows = language(form, tools=TOOLS, tool_choice=REQUIRED)
    assert allows(written(form, ("get", GOOD)))
    assert allows(written(form, ("get.all", "{}")))
    assert allows(written(form, ("get", GOOD), ("get.all", "{}"))) == (form is not LLAMA)
    for wrong in (("get", BAD), ("get", "{}"), ("get.all", GOOD), ("other", "{}")):
        assert not allows(written(form, wrong))
    assert not allows("")
    assert not allows("Hello")


@pytest.mark.parametrize("form", JSON_FORMS)
def test_a_named_tool_is_called_once(form):
    allows = language(form, tools=TOOLS, tool_choice=ToolChoice("required", ("get",)))
    assert allows(written(form, ("get", GOOD)))
    assert not allows(written(form, ("get.all", "{}")))
    assert not allows(written(form, ("get", GOOD), ("get", GOOD)))


@pytest.mark.parametrize("form", JSON_FORMS)
def test_with_strict_tools_text_is_free_and_a_call_is_valid(form):
    allows = language(form, tools=TOOLS, tool_choice=ToolChoice(parallel=False))
    lead = "" if form is LLAMA else "Let me <see> [it].\n"
    for text in ("", "Hello <tool é\n", '{"a": 1}', "<think>a</think>b"):
        assert allows(text)
    assert allows(lead + written(form, ("get", GOOD)))
    assert allows(lead + written(form, ("get.all", '{"any": 1}')))
    assert not allows(lead + written(form, ("get", BAD)))
    assert not allows(lead + written(form, ("get", GOOD), ("get", GOOD)))
    mention = "" if form is ARGS else form.opener
    assert allows(f"<think>{mention} maybe</think>\n\n" + written(form, ("get", GOOD)))
    assert not allows("<think>a</think>\n\n" + written(form, ("get", BAD)))


@pytest.mark.parametrize("form", [HERMES, ARRAY, ARGS])
@pytest.mark.parametrize("choice", [REQUIRED, ToolChoice()])
def test_a_reply_may_end_with_a_valid_call_inside_its_reasoning(form, choice):
    allows = language(form, reasons=True, tools=TOOLS, tool_choice=choice)
    call = written(form, ("get", GOOD))
    assert allows(f"<think>Hm.\n{call}")
    assert allows(f"<think>Hm.\n{call}\n{call}")
    assert allows(f"<think>Like {call}, then.</think>\n\n{call}")
    assert not allows(f"<think>Hm.\n{written(form, ('get', BAD))}")
    assert not allows("<think>Hm.")


@pytest.mark.parametrize("form", JSON_FORMS)
def test_with_the_choice_none_no_call_can_be_written(form):
    allows = language(form, tools=TOOLS, tool_choice=ToolChoice("none"))
    assert allows("Hello")
    assert not allows(written(form, ("get", GOOD)))


@pytest.mark.parametrize("form", JSON_FORMS)
def test_with_tools_and_a_format_the_reply_is_one_or_the_other(form):
    schema = {"type": "object", "properties": {"name": {"$ref": "#/$defs/n"}}}
    schema["$defs"] = {"n": {"enum": ["getter"]}}
    allows = language(form, tools=TOOLS, json_format=JsonFormat(schema))
    assert allows('{"name": "getter"}')
    assert allows(written(form, ("get", GOOD)))
    assert not allows(written(form, ("get", BAD)))
    assert not allows("Hello")


def test_whitespace_is_bounded():
    allows = language(json_format=JsonFormat())
    assert allows(json.dumps({"a": [1, {"b": None}]}, indent=4))
    assert allows('{"a":1}')
    for padded in ("{" + " " * 40 + "}", "{\n\n\n}", " {}", "{} ", "[]"):
        assert not allows(padded)


def test_a_model_that_reasons_may_do_so_first():
    thought = "<think>\nHm {\n</think>\n\n{}"
    assert not language(json_format=JsonFormat())(thought)
    assert language(reasons=True, json_format=JsonFormat())(thought)
    assert language(reasons=True, json_format=JsonFormat())("{}")
    assert not language(reasons=True, prompt_end="</think>\n\n", json_format=JsonFormat())(thought)
    opened = language(prompt_end="<think>\n", json_format=JsonFormat())
    assert opened("Hm</think>{}")
    assert not opened("{}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(path := tmp_path_factory.mktemp("tokenizer"))
    return path


def plan(folder, template=None, **fields):
    conversation = Conversation(HELLO, **fields)
    request = InferenceRequest(model="m", prompts=[conversation])
    planner = ReplyPlanner(Renderer(folder, template))
    return planner.plan(request, conversation, [5])


def chain(links):
    steps = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nope"}, "nope"),
        ({"$ref": "#"}, "No value"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "not a regular expression"),
        ({"type": "string", "pattern": "a" * 3000}, "the limit is 2048"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": [10**30]}, "63 bits"),
        ({"const": "a" * 600_000}, "the limit is 524288"),
        (chain(3000), "the limit is 10000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        source(json_format=JsonFormat(schema, strict=True))
    assert refused.value.param == "json_format"


def test_a_chain_of_references_too_long_for_an_ordinary_stack_compiles():
    assert source(json_format=JsonFormat(chain(2000)))


def test_text_without_end_is_forced_a_token_at_a_time():
    schema = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    matcher = compile_grammar(TRIE, source(json_format=JsonFormat(schema)))
    for token_id in b'"aaa':
        assert matcher.compute_logit_bias()[token_id]
        matcher.consume_token(token_id)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"anyOf": [{"type": "string", "pattern": r"^(?!\.)\w+@\w+$"}]}, "looks ahead"),
        ({"type": "array", "items": {"type": "string", "pattern": r"\bword\b"}}, "looks ahead"),
        ({"type": "number", "maximum": 1.7976931348623157e308}, "range"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(field, cause):
    schema = {"properties": {"a": field}}
    assert source(tools=(Tool("f", parameters=schema),), tool_choice=REQUIRED)
    with pytest.raises(Refusal, match=rf"tools\[1\].*At `properties\.a.*{cause}"):
        source(tools=(Tool("f"), Tool("g", parameters=schema, strict=True)))


def test_what_schema_libraries_add_and_rules_out_nothing_is_accepted():
    fields = {
        "format": {"type": "string", "format": "path"},
        "propertyNames": {"type": "string"},
        "record": {"type": "object", "propertyNames": {"type": "string"}},
        "day": {"type": "string", "format": "date"},
    }
    allows = language(json_format=JsonFormat({"type": "object", "properties": fields}))
    assert allows('{"format": "a", "propertyNames": "b", "record": {"c": 1}, "day": "2020-01-31"}')
    assert not allows('{"day": "soon"}')


def test_a_call_format_that_cannot_be_read_is_refused(folder):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}CALL {{ c.function | tojson }}{% endfor %}{% endfor %}"
    )
    for choice in (ToolChoice(), REQUIRED):
        with pytest.raises(Refusal, match="cannot read"):
            plan(folder, template, tools=TOOLS, tool_choice=choice)
    assert not plan(folder, template, tools=TOOLS, tool_choice=ToolChoice("none")).shape.names


@pytest.mark.parametrize(
    ("name", "form", "think"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", HERMES, None),
        ("Qwen-Qwen3-0.6B", HERMES, "<think>"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", HERMES, None),
        ("microsoft-Phi-3.5-mini-instruct", HERMES, None),
        ("meta-llama-Llama-3.1-8B-Instruct", LLAMA, None),
        ("meta-llama-Llama-3.2-3B-Instruct", LLAMA, None),
        ("mistralai-Mistral-Nemo-Instruct-2407", ARRAY, None),
        ("Mistral-Small-3.2-24B-Instruct-2506", ARGS, None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", ARGS, "[THINK]"),
        ("Qwen3-Coder", QWEN_XML, None),
    ],
)
def test_the_format_is_picked_from_a_real_template(folder, name, form, think):
    path = Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "")) / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(f"NOT CHECKED: KVGROVE_TEST_TEMPLATES names no folder with {path.name}")
    found = probe(Renderer(folder, str(path)))
    assert (found.calls, found.tags.opener if found.reasons else None) == (form, think)
