"""Finds where a template put each tool and message, and which it left out.

The chat is rendered a second time, with flags around its texts. That rendering is never
tokenised: it only lends its flags' places to the real one, where the two agree. The flags are
lone surrogates, which no request holds.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, product
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, Span
from kvgrove.prompts.encoder import Encoded
from kvgrove.prompts.prefix import common_length

_Json = dict[str, Any]
_Owner = tuple[Literal["tool", "message"], int]
# A template may escape a flag, as it does all that is not ASCII.
_FLAG = re.compile(r"(?:\ud804|\\ud804)([0-9]{1,9})(?:\ud805|\\ud805)")
_INDENTS = (None, 4, 2)
_THINK_END = "</think>"


class _Flag(NamedTuple):
    kind: Literal["tool", "message"]
    indexes: list[int]  # several for equal user messages, which some templates compare
    reach: Callable[[str, int], tuple[int, int]]  # from its place in the prompt to the text's


class Locator:
    """Finds the token spans of one rendering's tools and messages."""

    def __init__(
        self, messages: Iterable[tuple[int | None, Message]], tools: Iterable[tuple[int, _Json]]
    ) -> None:
        """Each comes with its index in the request. A message without one is not located."""
        self._flags: list[_Flag] = []
        # For each text, call and tool that the model must read, the numbers of its flags.
        self._required: list[range] = []
        self._reasoning: dict[int, int] = {}  # by message, the number of the flag that opens it
        self._users: dict[str, tuple[list[int], str]] = {}
        self.messages = [
            message if index is None else self._flag_message(index, message)
            for index, message in messages
        ]
        self.tools = [self._flag_tool(*each) for each in tools]

    def left_out(self, places: list[tuple[int, int]], flagged: list[str]) -> list[_Owner]:
        """The tools and messages of which `flagged` lacks a text or a call. Reasoning may lack."""
        printed = {number for number, _ in places}
        missing = [numbers for numbers in self._required if printed.isdisjoint(numbers)]
        if missing:  # a flag that was printed may still have no place in the real text
            printed = set(map(int, _FLAG.findall("".join(flagged))))
        flags = (self._flags[numbers[0]] for numbers in missing if printed.isdisjoint(numbers))
        return [(flag.kind, flag.indexes[0]) for flag in flags]

    def dropped_reasoning(self, places: list[tuple[int, int]]) -> list[int]:
        """The indexes of the messages whose reasoning was not printed."""
        printed = {number for number, _ in places} if self._reasoning else set()
        return [index for index, number in self._reasoning.items() if number not in printed]

    def spans(
        self, parts: list[str], places: list[tuple[int, int]], encoded: list[Encoded]
    ) -> list[Span]:
        """The token span of each tool and message.

        `parts` is the real rendering, and `encoded` its tokens.
        """
        text = "".join(parts)
        part_chars = [0, *accumulate(map(len, parts))]
        part_tokens = [0, *accumulate(len(each.token_ids) for each in encoded)]

        def token_at(char: int) -> int:
            part = bisect_right(part_chars, char) - 1
            return part_tokens[part] + bisect_right(encoded[part].ends, char - part_chars[part])

        def token_after(char: int) -> int:
            part = bisect_left(part_chars, char) - 1
            ends, within = encoded[part].ends, char - part_chars[part]
            # The bytes of one character may be several tokens, which all end with it.
            last = max(bisect_right(ends, within), min(bisect_left(ends, within) + 1, len(ends)))
            return part_tokens[part] + last

        spans: list[Span] = []
        for (kind, index), (first, last) in self._extents(text, places).items():
            if first < last:
                start = max(token_at(first), spans[-1].stop if spans else 0)
                if start < (stop := token_after(last)):
                    spans.append(Span(kind, index, start, stop))
        return spans

    def _extents(self, text: str, places: list[tuple[int, int]]) -> dict[_Owner, tuple[int, int]]:
        """The spans in characters.

        What is printed twice, or in two places, counts where it stands first.
        """
        extents: dict[_Owner, tuple[int, int]] = {}
        met: defaultdict[int, int] = defaultdict(int)
        previous: _Owner | None = None
        for number, place in places:
            if number >= len(self._flags):  # a client's text spells an escaped flag
                continue
            flag = self._flags[number]
            if met[number] < len(flag.indexes):
                owner = flag.kind, flag.indexes[met[number]]
                met[number] += 1
                if owner == previous or owner not in extents:
                    start, stop = flag.reach(text, place)
                    first, last = extents.get(owner, (start, stop))
                    extents[owner] = min(first, start), max(last, stop)
                    if previous is not None and previous != owner:
                        # A guessed end may overshoot.
                        first, last = extents[previous]
                        extents[previous] = first, min(last, start)
                    previous = owner
        return extents

    def _add_flags(self, *flags: _Flag, required: bool = True) -> list[str]:
        """The spellings of the flags of one text, call or tool."""
        numbers = range(len(self._flags), len(self._flags) + len(flags))
        self._flags += flags
        if required:
            self._required.append(numbers)
        return [f"\ud804{number}\ud805" for number in numbers]

    def _flag_message(self, index: int, message: Message) -> Message:
        if message.role == "user":
            if message.content not in self._users:
                indexes: list[int] = []
                self._users[message.content] = indexes, self._flag_text(indexes, message.content)
            indexes, content = self._users[message.content]
            indexes.append(index)
            return replace(message, content=content)
        calls = []
        for call in message.tool_calls:
            reach = _call_reach(call.name, call.arguments)
            (flag,) = self._add_flags(_Flag("message", [index], reach))
            calls.append(replace(call, name=flag + call.name))
        if message.reasoning.strip() or (
            message.role == "assistant" and _THINK_END in message.content
        ):
            self._reasoning[index] = len(self._flags)
        reasoning = self._flag_text([index], message.reasoning, required=False)
        content = self._flag_text([index], message.content)
        return replace(message, content=content, reasoning=reasoning, tool_calls=tuple(calls))

    def _flag_text(self, indexes: list[int], text: str, required: bool = True) -> str:
        """Put flags around a text.

        The flags stand inside the outer spaces, so that a template can still trim those.
        """
        if not (core := text.strip()):
            return text
        lead, trail = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]

        def from_start(prompt: str, place: int) -> tuple[int, int]:
            kept = (each for each in _spellings(lead) if prompt.endswith(each, 0, place))
            return place - len(next(kept, "")), place

        def from_end(prompt: str, place: int) -> tuple[int, int]:
            kept = (each for each in _spellings(trail) if prompt.startswith(each, place))
            # A template that cuts off a reasoning block takes the first flag with it.
            answer = core.rpartition(_THINK_END)[2].lstrip()
            start = place - len(answer) if prompt.endswith(answer, 0, place) else place
            return start, place + len(next(kept, ""))

        flags = _Flag("message", indexes, from_start), _Flag("message", indexes, from_end)
        opening, closing = self._add_flags(*flags, required=required)
        return lead + opening + core + closing + trail

    def _flag_tool(self, index: int, tool: _Json) -> _Json:
        function = tool.get("function", tool)
        (flag,) = self._add_flags(_Flag("tool", [index], _tool_reach(tool, function)))
        flagged = function | {"name": f"{flag}{function.get('name', '')}"}
        return flagged if function is tool else tool | {"function": flagged}


def flag_places(parts: list[str], flagged: list[str]) -> list[tuple[int, int]]:
    """Each flag's number and its place in `parts`. `flagged` renders a locator's conversation."""
    places = []
    offset = 0
    for part, twin in zip(parts, flagged, strict=False):
        pieces = _FLAG.split(twin)
        bare = "".join(pieces[::2])
        same_head = len(part)
        same_tail = 0
        if bare != part:
            same_head = common_length(part, bare)
            same_tail = common_length(part[same_head:][::-1], bare[same_head:][::-1])
        for number, place in zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False):
            if place <= same_head:
                places.append((int(number), offset + place))
            elif len(bare) - place <= same_tail:
                places.append((int(number), offset + len(part) - (len(bare) - place)))
        if bare != part and len(parts) != len(flagged):
            break
        offset += len(part)
    return places


def _spellings(text: str) -> tuple[str, ...]:
    """The text as it is, and as a JSON string holds it."""
    return (text, json_text.write(text)[1:-1]) if text else ()


def _tool_reach(tool: _Json, function: _Json) -> Callable[[str, int], tuple[int, int]]:
    def reach(prompt: str, place: int) -> tuple[int, int]:
        for ensure_ascii, indent in product((False, True), _INDENTS):
            for value in (tool, function):
                printed = json_text.write(value, ensure_ascii, indent)
                start = prompt.find(printed, max(place - len(printed), 0), place + len(printed))
                if 0 <= start <= place:
                    return start, start + len(printed)
        return place, _end_of_words(prompt, place, function)

    return reach


def _call_reach(name: str, arguments: str) -> Callable[[str, int], tuple[int, int]]:
    def reach(prompt: str, place: int) -> tuple[int, int]:
        parsed = json_text.read_object(arguments)
        for printed in (json_text.write(arguments if parsed is None else parsed), arguments):
            if (start := _find_near(prompt, printed, place + len(name))) >= 0:
                return place, start + len(printed)
        return place, _end_of_words(prompt, place, [name, parsed])

    return reach


def _end_of_words(prompt: str, place: int, value: object) -> int:
    """For a template with a notation of its own: where the last of the value's words ends."""
    for word in _words(value):
        if (start := _find_near(prompt, word, place)) >= 0:
            place = start + len(word)
    return place


def _find_near(prompt: str, text: str, place: int) -> int:
    """Find text close to a position.

    A template puts no more than a few words of its own between two of the client's.
    """
    return prompt.find(text, place, place + 64 + len(text))


def _words(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += reversed([each for entry in item.items() for each in entry])
        elif isinstance(item, list):
            pending += reversed(item)
        elif item is not None:
            yield str(item)
