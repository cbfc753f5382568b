"""Replies that a random model would never give, read by Anthropic's SDK."""

import json

import anthropic
import httpx2
import pytest

from kvgrove.api.anthropic import signatures
from kvgrove.api.anthropic.body import MessagesBody
from kvgrove.api.anthropic.reply import PING, MessagesReply
from kvgrove.api.fields.conversation import Thinking
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.reply_parser.pieces import CallDelta
from tests.api.anthropic.asking import events
from tests.api.calls import HELLO

AT_FIRST = Usage(prompt_tokens=100, cached_tokens=70, cache_write_tokens=0, output_tokens=0)
AT_LAST = Usage(100, 70, 0, output_tokens=9, reasoning_tokens=2)
ARGUMENTS = '{"id": 123456789012345678901234567890, "city": "Zürich"}'
CALLS = (CallDelta(0, "call_a", "weather", ARGUMENTS), CallDelta(1, "call_b", "clock", "{}"))
WHOLE = Delta(0, "Let me look.", [], "tool_calls", "Hmm, weather.", CALLS)
PIECES = [
    Delta(0, "", [], prompt_usage=AT_FIRST),
    Delta(0, "", [], reasoning="Hmm, "),
    Delta(0, "Let me", [], reasoning="weather."),
    Delta(0, " look.", [], calls=(CallDelta(0, "call_a", "weather", ""),)),
    Delta(0, "", [], calls=(CallDelta(0, "", "", ARGUMENTS[:9]),)),
    Delta(0, "", [], calls=(CallDelta(0, "", "", ARGUMENTS[9:]), CALLS[1])),
    Delta(0, "", [], "tool_calls"),
]


def writer(display=None):
    body = MessagesBody(
        model="m", messages=[], max_tokens=9, thinking=Thinking("enabled", display=display)
    )
    return MessagesReply(body, "req_1")


def streamed(reply, pieces):
    parts = [reply.events([]), PING, *(reply.events([piece]) for piece in pieces)]
    return b"".join([*parts, reply.closing(AT_LAST)])


def gathered(stream_bytes):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=stream_bytes))
    http = httpx2.Client(transport=transport)
    with (
        anthropic.Anthropic(base_url="http://127.0.0.1", api_key="a", http_client=http) as sdk,
        sdk.messages.stream(model="m", max_tokens=9, messages=HELLO) as stream,
    ):
        return stream.get_final_message()


@pytest.mark.parametrize("display", [None, "omitted"])
def test_the_stream_builds_the_same_message_as_the_whole_reply(display):
    whole = anthropic.types.Message.model_validate_json(writer(display).whole([WHOLE], AT_LAST))
    built = gathered(streamed(writer(display), PIECES))

    assert built.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True)
    thinking, words, weather, clock = whole.content
    if display:
        assert (thinking.thinking, signatures.carried(thinking.signature)) == ("", WHOLE.reasoning)
    else:
        assert (thinking.thinking, thinking.signature) == (WHOLE.reasoning, signatures.PLAIN)
    assert (words.text, weather.input, clock.input) == (WHOLE.text, json.loads(ARGUMENTS), {})
    assert (whole.id, whole.stop_reason, clock.id) == ("msg_1", "tool_use", "call_b")
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (30, 70)
    assert whole.usage.output_tokens_details.thinking_tokens == 2


def test_each_block_is_closed_before_the_next_opens():
    found = events(streamed(writer(), PIECES).decode())
    frames = [(e["type"], e.get("index")) for e in found if e["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    last = [("message_delta", None), ("message_stop", None)]
    assert frames == [("message_start", None), *blocks, *last]


def test_arguments_that_were_cut_short_leave_the_reply_valid():
    cut = Delta(0, "", [], "length", calls=(CallDelta(0, "call_a", "weather", '{"city": "Zü'),))
    whole = json.loads(writer().whole([cut], AT_LAST))
    assert (whole["stop_reason"], whole["content"][0]["input"]) == ("max_tokens", {})
    assert gathered(streamed(writer(), [cut])).stop_reason == "max_tokens"
