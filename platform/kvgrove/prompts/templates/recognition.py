"""Finds the rows of the table of formats that a chat template follows."""

import json
import re

from kvgrove.prompts.conversation import ToolCall
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.templates.call_text import write_calls
from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.parser import ReplyParser
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.table import (
    CALL_FORMATS,
    GRANITE_THINK,
    HARMONY_CHANNELS,
    REASONING_FORMATS,
    THINK,
)


def printed_call_format(
    turn: str, call: ToolCall, declared: CallFormat | None
) -> CallFormat | None:
    """The format whose parser reads `call` from `turn`, which the template printed for it.

    Of several rows, it is the one that would write the call most alike. `declared` comes last.
    """
    fitting = [form for form in CALL_FORMATS if _reads(form, turn, call)]
    if not fitting:
        return declared if declared is not None and _reads(declared, turn, call) else None

    def likeness(form: CallFormat) -> tuple[bool, int]:
        written = write_calls(form, [call])
        return not form.is_bare, common_length(written, _from_opener(form, turn, call))

    return max(fitting, key=likeness)


def described_call_format(source: str) -> CallFormat | None:
    """The format that a template which prints no calls tells the model to use."""
    return next((form for form in CALL_FORMATS if any(s in source for s in form.signs)), None)


def reasoning_format(turn: str, thought: str, source: str) -> ReasoningFormat | None:
    """`turn` is what the template printed for an answer with `thought` as its reasoning."""
    if "<response></response>" in source and THINK.opener in source:
        return GRANITE_THINK
    after_thought = turn.partition(thought)[2].lstrip()
    text = turn + source

    def is_mentioned(tags: ReasoningFormat) -> bool:
        return all(each.strip() in text for each in (tags.opener, tags.closer, tags.answer_opener))

    mentioned = list(filter(is_mentioned, REASONING_FORMATS))
    for tags in mentioned:
        if after_thought.startswith(tags.closer):
            return tags
    if pair := re.search(rf"<([^<>\s/]+)>\s*{thought}\s*</\1>", turn):
        return ReasoningFormat(f"<{pair[1]}>", f"</{pair[1]}>")
    return next(iter(mentioned), THINK if THINK.opener in turn else None)


def _from_opener(form: CallFormat, turn: str, call: ToolCall) -> str:
    """The turn from the opener of its call on, or "" if it has none."""
    last_value = str([*json.loads(call.arguments).values()][-1])
    opener = form.head.partition("{name}")[0] if form.is_bare else form.opener
    start = turn.rfind(opener, 0, max(turn.find(last_value), 0))
    return turn[start:] if start >= 0 else ""


def _reads(form: CallFormat, turn: str, call: ToolCall) -> bool:
    text = _from_opener(form, turn, call)
    if form.is_bare and not text.startswith(write_calls(form, [call])):
        return False
    # Every format's parser also takes a JSON object, which does not make it the template's.
    is_object = re.match(r'[\s\[]*\{\s*"[^"]*"\s*:\s*"', text.removeprefix(form.opener))
    if not form.is_bare and form.is_object != bool(is_object or '"arguments"' in text[:40]):
        return False
    tags = HARMONY_CHANNELS if form.has_name_in_header else THINK
    shape = ReplyShape(tags=tags, reasoning="absent", calls=form, names=frozenset({call.name}))
    pieces = ReplyParser(shape).finish(text, is_cut=False)
    read = pieces[0].call if pieces else None
    if read is None or read.name != call.name:
        return False
    return bool(json.loads(read.arguments) == json.loads(call.arguments))
