import json
import random
import re

import pytest

from kvgrove.gateway.deltas import ChoiceReader
from kvgrove.protocol import Logprob, Output, TokenLogprobs
from kvgrove.reply_parser.calls import HELD_ARGUMENT_CHARS
from kvgrove.reply_parser.parser import ReplyParser
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.table import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_ARRAY, MISTRAL_THINK

ARRAY, ARGS = MISTRAL_ARRAY, MISTRAL_ARGS
NAMES = frozenset({"f", "math.add"})
TRICKY = r'{"b": "</tool_call> } \" \\", "a": [1e999, 123456789012345678901234567890, {}]}'
LONG = "x" * HELD_ARGUMENT_CHARS


def call(name="f", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def stream(parts, end="stop", **shape):
    """Each part is a token."""
    reader = ChoiceReader(0, ReplyShape(**{"names": NAMES, **shape}))
    deltas, start = [], 0
    for part in parts:
        entry = TokenLogprobs(Logprob(5, 0.0, part.encode()), [], start, start + len(part))
        deltas += reader.read(Output(1, [5], part, [entry]), None)
        start = entry.end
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
        (HERMES, call("nope") + call(), "", [("nope", "{}"), ("f", "{}")]),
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
    ("written", "meant"),
    [
        ('{"a": "one\ntwo\tthree"}', {"a": "one\ntwo\tthree"}),
        (f'{{"a": "{LONG}\n", "b": [1, 2,],}}', {"a": LONG + "\n", "b": [1, 2]}),
        (r'{"a": "\d+ C:\users it\'s \u00e9"}', {"a": r"\d+ C:\users it's é"}),
        (r'{"a": "\ud83d\ude42 \ud83d"}', {"a": "🙂 \ufffd"}),
        ("{'a': 'say \"hi\"', 'b': True, 'c': None}", {"a": 'say "hi"', "b": True, "c": None}),
        ("{a: 1, b_c: 'it's'}", {"a": 1, "b_c": "it's"}),
        ('{"a": "print("x", {"k": "v"})", "b": 1}', {"a": 'print("x", {"k": "v"})', "b": 1}),
        ('{"a": "x"\n "b": 2 // two\n /* end */}', {"a": "x", "b": 2}),
        ('{"a": [1, {"b": 2}', {"a": [1, {"b": 2}]}),
        ('{"a": 1}}', {"a": 1}),
        ("null", {}),
        (json.dumps('{"a": "one\ntwo"}'), {"a": "one\ntwo"}),
        (f'{{"a": "{LONG}", "b": [oops]}}', {"a": LONG, "b": {"_malformed": "oops]}}"}}),
        (f'{{"a": "{LONG}", "b": oops}}', {"a": LONG, "b": {"_malformed": ', "b": oops}}'}}),
        (f'{{"b": 1, "a": "{LONG} 5" tall"}}', {"b": 1, "a": {"_malformed": ""}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nearly_right_arguments_become_the_json_that_was_meant(written, meant):
    reply = call("f", written) + call()
    for parts in ([reply], reply):
        _, text, [(_, arguments), second], reason = read(parts)
        assert (text, json.loads(arguments), second, reason) == (
            "",
            meant,
            ("f", "{}"),
            "tool_calls",
        )


BARE = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("form", "reply", "text"),
    [
        (HERMES, f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>", ""),
        (HERMES, f"Ok.\n```xml\n<tool_call>\n{BARE}\n</tool_call>\n```", "Ok."),
        (HERMES, f"```py\nx\n```\n<tool_call>{BARE}</tool_call>", "```py\nx\n```"),
        (HERMES, f"Ok.\n```json\n{BARE}\n```\n", "Ok."),
        (HERMES, f"<function_call>\n{BARE}\n</function_call>", ""),
        (HERMES, f"{BARE}\n</tool_call>", ""),
        (HERMES, f"<tool_call>{{{BARE}}}</tool_call>", ""),
        (HERMES, f"<tool_call>[{BARE}]</tool_call>", ""),
        (HERMES, f"<tool_call>{BARE[:-2]}</tool_call>", ""),
        (HERMES, f'<tool_call>{{"type": "function", "function": {BARE}}}</tool_call>', ""),
        (HERMES, '<tool_call>{"name": "f", "a": 1}</tool_call>', ""),
        (HERMES, '<tool_call>{"why": "So", "name": "functions.f", "args": {"a": 1}}', ""),
        (HERMES, '<tool_call>f({"a": 1})</tool_call>', ""),
        (HERMES, f"<tool_call>{BARE}</tool_call>\n<tool_response>made up", ""),
        (LLAMA, f"```\n{BARE}\n```", ""),
        (ARRAY, f"[{BARE}]", ""),
        (ARRAY, f"[TOOL_CALLS]{BARE}", ""),
        (ARGS, f"[TOOL_CALLS][{BARE}]", ""),
    ],
)
def test_a_nearly_right_call_is_a_call(form, reply, text):
    for parts in ([reply], reply):
        assert read(parts, calls=form) == ("", text, [("f", '{"a": 1}')], "tool_calls")


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, call("nope")),
        (LLAMA, '{"name": "nope", "parameters": {}}'),
        (ARRAY, '[TOOL_CALLS][{"name": "nope", "arguments": {}}]'),
        (ARGS, "[TOOL_CALLS]nope[ARGS]{}"),
    ],
)
def test_a_call_to_an_unknown_name_is_a_call(form, reply):
    assert read(reply, calls=form) == ("", "", [("nope", "{}")], "tool_calls")


def test_a_strict_tool_is_called_only_where_the_grammar_guides():
    reply = f"```json\n{BARE}\n```"
    assert read(reply, enforced=True)[2]
    assert read(reply, enforced=True, strict_names=NAMES) == ("", reply, [], "stop")


@pytest.mark.parametrize(
    ("reply", "end", "reasoning", "calls"),
    [
        (f"<think>Look.\n{call()}\n{call()}", "stop", "Look.", 2),
        (f"<think>Look.\n{call()} Wait.", "stop", "Look.\nWait.", 1),
        (f"<think>{call()}\n<tool_response>made up</think>No", "stop", "", 1),
        (f"<think>Use <tool_call> tags.\n{call()}", "length", "Use <tool_call> tags.", 1),
        (f"<think>Look.\n{call()}\n</think>\n\n", "stop", "Look.", 1),
        (f"<think>{call()} No.</think>", "stop", f"{call()} No.", 0),
        (f"<think>{call()}</think>", "length", call(), 0),
        (f"<think>Like {call()}, or", "length", f"Like {call()}, or", 0),
        (f"<think>{call()[:-15]}", "length", call()[:-15], 0),
    ],
)
def test_a_whole_call_in_reasoning_that_no_answer_follows_is_the_call(reply, end, reasoning, calls):
    for parts in ([reply], reply):
        assert read(parts, end)[:3] == (reasoning, "", [("f", "{}")] * calls)


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [
        ("<think>Q: 6</think>\n\n42\nQ: 7", ("Q:", "\n"), ("Q: 6", "42", [], "stop")),
        ("Ok\n" + call("f", '{"a": "Q:"}'), ("Q:", "\n"), ("", "Ok", [("f", '{"a": "Q:"}')])),
        (f"Q{call()}:", ("Q:",), ("", "Q:", [("f", "{}")], "tool_calls")),
        (f"a Q: b {call()}", ("Q:",), ("", "a ", [], "stop")),
        (f"{call()}a Q: {call()}", ("Q:",), ("", "a ", [("f", "{}")], "tool_calls")),
    ],
)
def test_stop_strings_match_in_the_content_alone(reply, stop, expected):
    for parts in ([reply], reply):
        assert read(parts, stop=stop)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, " plain <tool text \n"),
        (HERMES, "a " + call("f", "{oops}")),
        (HERMES, call("f", '{"a": "open')),
        (HERMES, call("f", "[1]")),
        (HERMES, "<tool_call>"),
        (HERMES, '{"name": "Ada", "arguments": {}}'),
        (HERMES, '```json\n{"name": "f", "age": 3}\n```'),
        (HERMES, '```json\n{"name": "f", "parameters": {}, "description": "A tool"}\n```'),
        (HERMES, "[1] and ```py\nx = {}\n```\n" + BARE),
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


def test_the_limit_inside_the_arguments_is_length_and_keeps_only_a_call_that_was_opened():
    cut = '<tool_call>{"name": "f", "arguments": {"a": "b'
    assert read([f"So. {cut}"], "length") == ("", "So. ", [], "length")
    assert read([cut + LONG], "length") == ("", "", [("f", '{"a": "b' + LONG)], "length")
    assert read([cut], "length", enforced=True) == ("", "", [("f", '{"a": "b')], "length")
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
        ("[THINK]a[/THINK]b", {"tags": MISTRAL_THINK}, "a", "b"),
        (f"<think>{call()}</think>b", {}, call(), "b"),
        ("</think>\n\nb", {}, "", "b"),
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
    reader, _ = stream(["<think>", "a", call(), "</think>", "\n", "d"])
    assert reader.reasoning_tokens == 4


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>a</think>Dry.<end>User: Hi", ("a", "Dry.", [], "stop")),
        (f"{call()}<end>{call()}", ("", "", [("f", "{}")], "tool_calls")),
        (f"<think>a{call()}<end>b</think>c", ("a", "", [("f", "{}")], "tool_calls")),
    ],
)
@pytest.mark.parametrize("end", ["<end>", "\n\n### User:"], ids=repr)
def test_a_plain_text_end_of_turn_ends_the_reply_and_is_no_stop_string(reply, expected, end):
    reply = reply.replace("<end>", end)
    for parts in ([reply], reply):
        assert read(parts, turn_ends=(end,)) == expected
        assert stream(parts, turn_ends=(end,))[1][-1].stop_string is None


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        values = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
        return values if rng.random() < 0.5 else {random_text(rng): each for each in values}
    return rng.choice([None, True, -1.5e-7, 12, random_text(rng), random_text(rng), LONG])


def random_text(rng):
    bits = [*"\"'\\/,:{}[] \n\x01é🙂", "</tool_call>", "```", "//", "<think>"]
    return "".join(rng.choices(bits, k=rng.randint(0, 6)))


def test_valid_arguments_come_back_exactly_as_written():
    rng = random.Random(0)
    for _ in range(300):
        style = {"indent": rng.choice([None, 0, 70]), "ensure_ascii": rng.random() < 0.5}
        arguments = json.dumps({random_text(rng): random_value(rng)}, **style)
        assert read([call("f", arguments)])[1:3] == ("", [("f", arguments)])


def damaged_call(rng):
    text = call("f", json.dumps({"a": rng.choice(["", LONG]), "b": random_value(rng, 1)}))
    at = rng.randrange(len(text) - 40, len(text))
    return text[:at] + random_text(rng) + text[at + rng.choice([0, 1, 3, 99]) :]


@pytest.mark.parametrize("form", [HERMES, LLAMA, ARRAY, ARGS], ids=lambda form: form.name)
def test_streamed_and_whole_replies_agree_and_every_opened_call_is_completed(form):
    rng = random.Random(form.name)
    bits = [form.opener, "</tool_call>", "<think>", "</think>", " ", "\n", "text", "<", "[", "]"]
    bits += ['{"name": "f", "arguments": ', '{"name": "f", "parameters": {}}', "f[ARGS]", "{}"]
    bits += ["}", '"', "\\", ", ", ";", TRICKY, f'{{"a": "{LONG}"', call(), "[TOOL_CALLS]f[ARGS]{}"]
    bits += ['[TOOL_CALLS][{"name": "f", "arguments": ', "```json\n", "```", "<tool_response>"]
    with_calls = 0
    for _ in range(150):
        damaged = damaged_call(rng).replace("<tool_call>", form.opener)
        reply = "".join(rng.choices([*bits, *[damaged] * 4], k=rng.randint(1, 8)))
        cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.choice([1, 5, len(reply)])))
        parts = [reply[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        end = rng.choice(["stop", "stop", "length"])
        shape = {"calls": form, "enforced": rng.random() < 0.2, "parallel": rng.random() < 0.8}
        shape["stop"] = rng.choice([(), (), ("xt", "\n<")])
        whole = read([reply], end, **shape)
        assert read(parts, end, **shape) == whole, parts

        _, deltas = stream(reply, end, **shape)
        opened = [piece.name for delta in deltas for piece in delta.calls if piece.id]
        assert opened == [name for name, _ in whole[2]]
        for _, arguments in whole[2][: -1 if end == "length" else None]:
            assert isinstance(json.loads(arguments), dict), reply
        scored = b"".join(entry.chosen.utf8 for delta in deltas for entry in delta.logprobs)
        assert scored.decode() == whole[1], reply
        with_calls += bool(opened)
    assert with_calls > 25


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", call("f", '{"a": "')[:-14]])
@pytest.mark.parametrize("filler", [" ", "<", "a"])
def test_text_is_never_read_twice(start, filler):
    parser = ReplyParser(ReplyShape(names=NAMES))
    for text in (start, *filler * 100):
        parser.push(text)
    assert len(parser._cursor._text) <= len("</tool_call>")
