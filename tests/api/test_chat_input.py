import json
from types import SimpleNamespace

import pytest

from kvgrove.api.http.exchange import Origin
from kvgrove.api.openai.chat import translate
from kvgrove.gateway.limits import Limits
from tests.api.calls import HELLO

ORIGIN = Origin("req_1", "checkpoint", SimpleNamespace(config=None))


def read(**fields):
    body = json.dumps({"model": "tiny", "messages": HELLO, **fields}).encode()
    return translate(body, Limits(), ORIGIN)[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Yes", "reasoning": "Hm"},
        {"content": "Yes", "reasoning_content": "Hm"},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]},
    ],
)
def test_every_spelling_of_reasoning_in_the_history_is_the_same(fields):
    message = read(messages=[{"role": "assistant", **fields}]).prompts[0].messages[0]
    assert (message.reasoning, message.content) == ("Hm", "Yes")


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, None),
        ({"prompt_cache_options": {}}, 1800),
        ({"prompt_cache_options": {"mode": "explicit"}}, None),
        ({"prompt_cache_retention": "in_memory"}, None),
        ({"prompt_cache_retention": "24h"}, 86400),
        ({"cache_control": {"type": "ephemeral"}}, 300),
    ],
)
def test_cache_options_lease_the_prompt(fields, seconds):
    assert read(**fields).lease_seconds == seconds


def test_markers_lease_their_message_or_tool():
    markers = [
        {"cache_control": {"ttl": "1h"}},
        {"prompt_cache_breakpoint": {"mode": "explicit"}},
        {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"}},
        {},
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": "a", **m}]} for m in markers]
    tool = {"function": {"parameters": {}, "name": "f"}, "type": "function"}
    (chat,) = read(messages=messages, tools=[tool | markers[0]]).prompts
    assert [message.lease_seconds for message in chat.messages] == [3600, 1800, 43200, None]
    assert chat.tools[0].lease_seconds == 3600
    assert json.dumps(chat.tools[0].original) == json.dumps(tool)


def test_template_options_are_passed_on():
    given = {"enable_thinking": True, "style": "brief"}
    (chat,) = read(
        messages=[*HELLO, {"role": "assistant", "content": "Well,"}],
        reasoning_effort="none",
        chat_template_kwargs=given,
        continue_final_message=True,
        add_generation_prompt=False,
    ).prompts
    assert (chat.template_kwargs, chat.continues_last) == (given | {"thinking": True}, True)
