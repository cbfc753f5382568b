import random

from kvgrove.engine.reply_watcher import ReplyWatcher
from kvgrove.reply_parser.parser import ReplyParser
from kvgrove.reply_parser.shape import ReplyShape

NAMES = frozenset({"f"})
CALL = '<tool_call>{"name": "f", "arguments": {"a": "Q: b"}}</tool_call>'


def test_the_reply_ends_at_the_token_where_the_gateways_parser_ends_it():
    rng = random.Random(0)
    bits = ["<think>", "</think>", CALL, "<tool_response>", "Q:", "\n", "<end>", "word " * 50]
    ended = 0
    for _ in range(200):
        stop = rng.choice([(), ("Q:",), ("\n",), ("word " * 60,)])
        shape = ReplyShape(names=NAMES, stop=stop, turn_ends=rng.choice([(), ("<end>",)]))
        watcher, parser = ReplyWatcher(shape), ReplyParser(shape)
        reply, size = "".join(rng.choices(bits, k=8)), rng.randint(1, 9)
        for at in range(0, len(reply), size):
            parser.push(reply[at : at + size])
            assert watcher.push(reply[at : at + size]) == parser.has_ended, reply
        ended += parser.has_ended
    assert 50 < ended < 190


def test_ordinary_text_is_parsed_in_batches(monkeypatch):
    watcher, batches = ReplyWatcher(ReplyShape(names=NAMES, stop=("Q:",))), []
    monkeypatch.setattr(watcher.parser, "push", lambda text: batches.append(text) or [])
    for _ in range(128):
        assert not watcher.push(" a:>")
    assert batches == [" a:>" * 64] * 2


def test_it_names_the_first_tool_that_the_reply_called():
    other_call = CALL.replace('"f"', '"g"')
    for reply, tool in [(CALL + other_call, "f"), (other_call + "x" * 300, "g"), ("Done.", "")]:
        watcher = ReplyWatcher(ReplyShape(names=frozenset("fg")))
        for character in reply:
            watcher.push(character)
        assert watcher.first_tool() == tool
