import pytest
from msgspec.structs import replace

from kvgrove.prompts.conversation import Message, Tool
from tests.prompts.chats import (
    PLAIN,
    STRICT,
    TEMPLATES,
    TOOLS,
    renderer_for,
    span_texts,
    tool_loop,
)


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return value


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return renderer_for(tmp_path_factory.mktemp("plain"), PLAIN)


def canonical_text(renderer, chat):
    return renderer.decode(renderer.render(chat, b"", True).token_ids)


@pytest.mark.parametrize("name", TEMPLATES)
def test_order_key_order_spacing_and_ids_make_no_difference(tmp_path, name):
    renderer = renderer_for(tmp_path, TEMPLATES[name])
    other = tool_loop(response='{\r\n\t"sky":"grey" }\n', call_id="toolu_2")
    other = replace(
        other, tools=tuple(replace(t, parameters=backwards(t.parameters)) for t in TOOLS)
    )
    other = replace(other, tools=other.tools[::-1])
    one, two = (renderer.render(chat, b"", True) for chat in (tool_loop(), other))
    assert one.token_ids == two.token_ids
    assert two.canonical
    assert "weather" in span_texts(renderer, one)["tool", 0]
    assert "weather" in span_texts(renderer, two)["tool", 1]
    one, two = (renderer.render(chat, b"", False) for chat in (tool_loop(), other))
    assert one.token_ids != two.token_ids
    assert not two.canonical


def test_values_never_change(plain):
    values = ["1.10", "1e400", "-0.0", "1" + "0" * 40, '"a  b\\u00e9\\/ ,:"', '{"z": 1, "z": 2}']
    tool = Tool("f", parameters={"enum": [10**40, "b", "a"], "required": ["z", "y"]})
    chat = tool_loop('{"zone": 1.10, "area": 2}', f"[ {' ,'.join(values)}]")
    text = canonical_text(plain, replace(chat, tools=(tool,)))
    assert f"[{', '.join(values)}]" in text
    assert f'{{"enum": [{10**40}, "b", "a"], "required": ["z", "y"]}}' in text
    assert '{"zone": 1.10, "area": 2}' in text


@pytest.mark.parametrize("response", ["a  b ", '{"a":1} {"a":2}', '{"a":  ', "", "[" * 2000])
def test_a_response_that_is_not_json_stays_as_it_is(plain, response):
    assert f"tool:{response}<|im_end|>" in canonical_text(plain, tool_loop(response=response))


def test_a_prompt_that_needed_no_rewriting_says_so(plain):
    assert not plain.render(replace(tool_loop(), tools=(Tool("f"),)), b"", True).canonical


def test_repeated_call_ids_get_numbers_that_later_turns_leave_alone(tmp_path):
    renderer, first = renderer_for(tmp_path, STRICT), tool_loop()
    later = replace(
        first, messages=[*first.messages, *first.messages[2:], Message("assistant", "")]
    )
    text = canonical_text(renderer, later)
    assert text.startswith(canonical_text(renderer, first))
    assert [piece[:9] for piece in text.split("#")[1:]] == ["call00001"] * 2 + ["call00002"] * 2
