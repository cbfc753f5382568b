import random

import pytest

from kvgrove.prompts.conversation import Conversation, Message, ToolCall
from kvgrove.prompts.templates.tool_results import MISSING_RESULT, in_call_order
from tests.prompts.chats import TEMPLATES, TOOLS, renderer_for, span_texts

USER = Message("user", "U")


def calls(*ids, names="ffff"):
    made = (ToolCall(each, name, "{}") for each, name in zip(ids, names, strict=False))
    return Message("assistant", "C", tuple(made))


def result(call_id, text=None, name=""):
    return Message("tool", text or call_id, tool_call_id=call_id, name=name)


@pytest.mark.parametrize(
    ("messages", "read"),
    [
        ([calls("a", "b"), result("b"), result("a")], ["C", "a", "b"]),
        ([calls("a", "b"), result("b"), USER, result("a")], ["C", "a", "b", "U"]),
        ([calls("a"), calls("b"), result("b"), result("a")], ["C", "a", "C", "b"]),
        ([calls("a"), USER, calls("b"), result("b"), result("a")], ["C", "a", "U", "C", "b"]),
        ([calls("a", "b", "c"), result("b")], ["C", MISSING_RESULT, "b"]),
        ([calls("a", "b"), result("a", "1"), result("a", "2"), result("b")], ["C", "1\n2", "b"]),
        ([calls("a"), result("a", "1"), result("a", "2")], ["C", "1", "2"]),
        ([calls("a", "b"), result("b"), result("x"), result("y")], ["C", "x", "b", "y"]),
        ([calls("a"), USER, calls("a"), result("a")], ["C", "U", "C", "a"]),
        ([calls("a"), calls("a"), result("a", "1"), result("a", "2")], ["C", "1", "C", "2"]),
        ([calls("", "", names="fg"), result("", "G", "g"), result("", "F", "f")], ["C", "F", "G"]),
        ([USER, result("x")], ["U", "x"]),
    ],
)
def test_each_result_stands_in_the_place_of_its_call(messages, read):
    assert [each.message.content for each in in_call_order(messages)] == read


@pytest.mark.parametrize("canonical", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_order_of_arrival_changes_no_token_though_ids_repeat(tmp_path, name, canonical):
    renderer, rng = renderer_for(tmp_path, TEMPLATES[name]), random.Random(0)
    ordered, shuffled = [USER], [USER]
    for turn in range(6):
        ids = rng.sample("abcd", rng.randint(1, 4))
        results = [result(each, f"R{turn}{each}") for each in ids]
        ordered += [calls(*ids), *results]
        shuffled += [calls(*ids), *rng.sample(results, len(results))]
    one, two = (
        renderer.render(Conversation(m, TOOLS), b"", canonical) for m in (ordered, shuffled)
    )
    assert ordered != shuffled
    assert one.token_ids == two.token_ids
    texts = span_texts(renderer, two)
    assert all(texts["message", i] == m.content for i, m in enumerate(shuffled) if m.role == "tool")
