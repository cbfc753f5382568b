import json
import random
import re

import pytest

from kvgrove.intake.deltas import ChoiceReader
from kvgrove.prompts.replies.formats import CallFormat, ReplyShape, ThinkTags
from kvgrove.prompts.replies.parser import HELD_ARGUMENT_CHARS, ReplyParser
from kvgrove.protocol import Output

HERMES, LLAMA, ARRAY, ARGS = CallFormat
NAMES = frozenset({"f", "math.add"})
TRICKY = r'{"b": "</tool_call> } \" \\", "a": [1e999, 123456789012345678901234567890, {}]}'
LONG = "x" * HELD_ARGUMENT_CHARS


def call(name="f", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def stream(parts, end="stop", **shape):
    reader = ChoiceReader(0, ReplyShape(**{"names": NAMES, **shape}))
    deltas = [delta for part in parts for delta in reader.read(Output(1, [5], part), None)]
    return reader, deltas + reader.read(Output(1), end)


def read(parts, end="stop", **shape):
    reader, deltas = stream(parts, end, **shape)
    whole = reader.whole(deltas)
    calls = [(each.name, each.arguments) for each in whole.calls]
    return whole.reasoning, whole.text, calls, whole.finish_reason


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (HERMES, call(), "", [("f", "{}")]),
        (
            HERMES,
            f"Sure.\n\n{call('math.add', TRICKY)}\n{call()}\n",
            "Sure.",
            [("math.add", TRICKY), ("f", "{}")],
        ),
        (HERMES, f"Before {call()} after", "Before after", [("f", "{}")]),
        (HERMES, '<tool_call>{"arguments":{"a":1},"name":"f"}', "", [("f", '{"a":1}')]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, call("f", json.dumps('{"a": 1}')), "", [("f", '{"a": 1}')]),
        (HERMES, call().removesuffix("</tool_call>") * 2, "", [("f", "{}")] * 2),
        (HERMES, call("nope") + call(), call("nope"), [("f", "{}")]),
        (LLAMA, f'{{"name": "f", "parameters": {TRICKY}}}', "", [("f", TRICKY)]),
        (
            LLAMA,
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; '
            '{"name": "math.add", "parameters": {}}',
            "",
            [("f", "{}"), ("math.add", "{}")],
        ),
        (
            ARRAY,
            '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abcdefghi"}, '
            f'{{"name": "f", "arguments": {TRICKY}}}]',
            "",
            [("f", "{}"), ("f", TRICKY)],
        ),
        (
            ARGS,
            f"Ok[TOOL_CALLS]f[ARGS]{{}}[TOOL_CALLS]math.add[CALL_ID]abcdefghi[ARGS]{TRICKY}",
            "Ok",
            [("f", "{}"), ("math.add", TRICKY)],
        ),
    ],
)
def test_calls_are_read_with_their_arguments_as_written(form, reply, text, calls):
    for parts in ([reply], reply):
        assert read(parts, calls=form) == ("", text, calls, "tool_calls")


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, " plain <tool text \n"),
        (HERMES, "a " + call("f", "{oops}")),
        (HERMES, call("f", '{"a": 1,}')),
        (HERMES, call("f", '{"a": {"b": 1')),
        (HERMES, call("f", '{"a": "open')),
        (HERMES, call("f", "[1]")),
        (HERMES, call("unknown")),
        (HERMES, call("f", f'{{"a": "{LONG}" oops}}')),
        (HERMES, call("f", '{"a": ' + "[" * 5000 + "]" * 5000 + ",}")),
        (HERMES, "<tool_call>"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, 'Try {"name": "f", "parameters": {}}'),
        (ARRAY, "[TOOL_CALLS][]"),
        (ARGS, "[TOOL_CALLS]f[ARGS]{"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_does_not_parse_comes_back_as_text(form, reply):
    for parts in ([reply], reply):
        assert read(parts, calls=form) == ("", reply, [], "stop")


def test_a_short_broken_call_is_never_announced():
    _, deltas = stream(call("f", '{"a": oops}'))
    assert not any(delta.calls for delta in deltas)


def test_long_arguments_stream_as_they_are_written():
    words = ["word "] * 5000
    _, deltas = stream(['<tool_call>{"name": "f", "arguments": {"a": "', *words, '"}}'])
    pieces = [piece for delta in deltas for piece in delta.calls]
    assert len(pieces) > 4900
    assert [bool(piece.id or piece.name) for piece in pieces[:3]] == [True, False, False]
    assert json.loads("".join(piece.arguments for piece in pieces)) == {"a": "".join(words)}


def test_the_limit_inside_the_arguments_is_length():
    cut = '<tool_call>{"name": "f", "arguments": {"a": "b'
    assert read([cut], "length") == ("", "", [("f", '{"a": "b')], "length")
    assert read([call()], "length")[3] == "length"


def test_two_calls_have_their_own_indexes_and_ids_that_every_template_takes():
    _, deltas = stream([call() + call()])
    first, second = (piece for delta in deltas for piece in delta.calls)
    assert (first.index, second.index) == (0, 1)
    assert first.id != second.id
    assert re.fullmatch("[A-Za-z0-9]{9}", first.id)


@pytest.mark.parametrize(
    ("reply", "shape", "reasoning", "text"),
    [
        ("\n<think>\nA <b>\n\nc\n</think>\n\nD\n", {}, "A <b>\n\nc", "D\n"),
        ("Hm\n</think>\n\nYes", {"reasoning": "open"}, "Hm", "Yes"),
        (" on</think>Yes", {"reasoning": "open", "continues": True}, " on", "Yes"),
        ("<think>never </thi", {}, "never </thi", ""),
        ("[THINK]a[/THINK]b", {"tags": ThinkTags("[THINK]", "[/THINK]")}, "a", "b"),
        (f"<think>{call()}</think>b", {}, call(), "b"),
        ("Use <think>a</think>", {}, "", "Use <think>a</think>"),
        ("<think>a</think>", {"reasoning": "absent"}, "", "<think>a</think>"),
        (f'"{call()}"', {"calls_follow_text": False}, "", f'"{call()}"'),
        (call(), {"names": frozenset()}, "", call()),
    ],
)
def test_reasoning_is_split_from_the_answer(reply, shape, reasoning, text):
    for parts in ([reply], reply):
        assert read(parts, **shape) == (reasoning, text, [], "stop")


def test_reasoning_tokens_run_to_the_closing_tag():
    reader, _ = stream(["<think>", "a", "b", "</think>", "c", "d"])
    assert reader.reasoning_tokens == 4


@pytest.mark.parametrize("form", CallFormat)
def test_no_way_of_splitting_changes_the_result(form):
    rng = random.Random(form.value)
    bits = [form.opener, "</tool_call>", "<think>", "</think>", " ", "\n", "text", "<", "[", "]"]
    bits += ['{"name": "f", "arguments": ', '{"name": "f", "parameters": {}}', "f[ARGS]", "{}"]
    bits += ["}", '"', "\\", ", ", ";", TRICKY, f'{{"a": "{LONG}"', call(), "[TOOL_CALLS]f[ARGS]{}"]
    bits += ['[TOOL_CALLS][{"name": "f", "arguments": ']
    with_calls = 0
    for _ in range(500):
        reply = "".join(rng.choices(bits, k=rng.randint(1, 12)))
        cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.choice([1, 5, len(reply)])))
        parts = [reply[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        end = rng.choice(["stop", "length"])
        shape = {"calls": form, "enforced": rng.random() < 0.2, "parallel": rng.random() < 0.8}
        whole = read([reply], end, **shape)
        assert read(parts, end, **shape) == whole, parts
        with_calls += bool(whole[2])
    assert with_calls > 10


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", call("f", '{"a": "')[:-14]])
@pytest.mark.parametrize("filler", [" ", "<", "a"])
def test_text_is_never_read_twice(start, filler):
    parser = ReplyParser(ReplyShape(names=NAMES))
    for text in (start, *filler * 100):
        parser.push(text)
    assert len(parser._cursor._text) <= len("</tool_call>")
