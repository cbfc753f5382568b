"""Finds the markers with which a template frames turns, reasoning, tools, calls and results.

Special tokens are left out, since `marks.py` keeps a client's text from producing any of them.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

from kvgrove.prompts.conversation import Message, ToolCall
from kvgrove.prompts.templates.traits import SAMPLE_TOOL

# Renders messages and tools as text and special tokens in turn, or as nothing if it cannot.
RenderSample = Callable[[list[Message], list[dict[str, Any]]], list[str]]

# The name in <name>, </name>, <name=…> or <name attribute="…">, or the one in [NAME] or [/NAME].
_TAG = re.compile(r"</?((?:[^\W\d]|[|\uff5c])[^\s<>=]*)(?=[^<>\n]*>)|\[/?([A-Z][A-Z_ ]{2,})\]")
# A quote or a backslash ends a name too, so that a tag is also found within JSON text.
_END_OF_NAME = r'(?![^\s>=/"\\])'
REASONING_OPENER = r"(?i:[<\[][\w:|]{0,16}think[\w:|]{0,16}[>\]])"
REASONING_CLOSER = r"(?i:[<\[]/[\w:|]{0,16}think[\w:|]{0,16}[>\]])"
_LIST_OF_TOOLS = re.compile("tools|functions", re.IGNORECASE)
_LABEL = re.compile(r"(?=.*[^\W\d]{2})(?=.*[^\w\s]).+")  # it has a word and punctuation
_SAMPLE_WORD = re.compile(r"Sample\w+|sample_\w+")

_OPENING = [Message("system", "SampleSystem"), Message("user", "SampleAsk")]
_ANSWER = Message("assistant", "SampleAnswer", reasoning="SampleThought")
_CHAT = [*_OPENING, _ANSWER, Message("user", "SampleAgain")]
_CALLS = tuple(
    ToolCall(f"SampleId{n}", "sample_tool", '{"sample_key": "SampleValue"}') for n in "01"
)
_TOOL_LOOP = [
    *_OPENING,
    Message("assistant", "SamplePreface", _CALLS, reasoning="SampleThought"),
    # The quotes show whether the template prints results as JSON strings.
    Message("tool", 'SampleResult0"', tool_call_id="SampleId0", name="sample_tool"),
    Message("tool", '"SampleResult1', tool_call_id="SampleId1", name="sample_tool"),
]


class Marker(NamedTuple):
    pattern: str  # a regular expression
    # Where it means something: in any prompt, in one with tools, calls or results, or only within
    # a tool's definition.
    scope: Literal["chat", "tool_use", "definition"]


class Markers(NamedTuple):
    tokens: frozenset[str]  # added tokens that are not special
    plain: list[Marker]  # those that are plain text
    opens_reasoning: bool  # the prompt ends with the tag that opens reasoning


def find_markers(render: RenderSample, source: str, added_tokens: Collection[str]) -> Markers:
    """`source` is the template's, and `added_tokens` are those that look like tags."""
    chat = render(_CHAT, [])
    last_turn = render([*_OPENING, _ANSWER], [])
    definitions = render(_OPENING, [SAMPLE_TOOL])
    tool_loop = render(_TOOL_LOOP, [SAMPLE_TOOL])
    printed = "\n".join([source, *chat, *last_turn, *definitions, *tool_loop])
    tokens = frozenset(token for token in added_tokens if token in printed)

    def tags_in(parts: list[str]) -> Counter[str]:
        return Counter(_tags("\n".join(parts[::2]), tokens))

    def labels_in(gaps: list[str]) -> set[str]:
        unmarked = (gap for gap in gaps if not any(token in gap for token in tokens))
        return {label for gap in unmarked if not _TAG.search(gap) for label in _labels(gap)}

    of_chat = {*tags_in(chat), *tags_in(last_turn), *labels_in(_gaps_between_turns(chat))}
    of_definitions = tags_in(definitions)
    of_tool_use = {
        *(tags_in(tool_loop) - of_definitions),
        *filter(_LIST_OF_TOOLS.search, of_definitions),
        *labels_in(_gaps_between_results(tool_loop)),
    }
    plain = [Marker(pattern, "chat") for pattern in sorted(of_chat)]
    plain += [Marker(pattern, "tool_use") for pattern in sorted(of_tool_use)]
    plain += [Marker(pattern, "definition") for pattern in sorted(of_definitions)]
    return Markers(tokens, plain, bool(re.search(rf"{REASONING_OPENER}\s*\Z", "".join(chat))))


def _tags(text: str, tokens: Collection[str]) -> Iterator[str]:
    """A pattern for each tag in the text that is no token. It matches opening and closing tags."""
    for token in tokens:
        text = text.replace(token, "\n")
    for name, bracketed_name in _TAG.findall(text):
        if bracketed_name:
            yield rf"\[/?{re.escape(bracketed_name)}\]"
        elif not _SAMPLE_WORD.search(name):  # some templates make a tag of an argument's name
            yield f"</?{re.escape(name)}{_END_OF_NAME}"


def _gaps_between_turns(parts: list[str]) -> list[str]:
    """The text between two messages, wherever no special token is in it."""
    return [gap for text in parts[::2] for gap in _SAMPLE_WORD.split(text)[1:-1]]


def _gaps_between_results(parts: list[str]) -> list[str]:
    between = re.compile('SampleResult0"(.*)"SampleResult1', re.DOTALL)
    return [gap for text in parts[::2] for gap in between.findall(text)]


def _labels(gap: str) -> Iterator[str]:
    """A pattern for each label, such as `### Response:`, in a gap that has no other marker."""
    for line in _SAMPLE_WORD.sub("\n", gap).splitlines():
        if _LABEL.fullmatch(line.strip()):
            yield re.escape(line.strip())
