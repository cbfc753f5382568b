"""Keeps a client's text from forging a marker of the template that is not a special token.

A marker that is an added token keeps its characters. A break is put in it, which the encoder
drops, so that it is tokenised as ordinary text. A marker that is plain text has no other tokens to
fall back on, so its first punctuation mark becomes a character reference, as in XML.
"""

import re
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, ToolCall
from kvgrove.prompts.templates.markers import REASONING_CLOSER, REASONING_OPENER, Markers

_Value = TypeVar("_Value")
_PUNCTUATION = re.compile(r"[^\w\s]")
_REASONING_TAG = re.compile("think", re.IGNORECASE)


class Escaper:
    """Serves one template, in prompts that either all use tools or all do not."""

    def __init__(
        self, markers: Markers, uses_tools: bool, token_break: str, deleted_words: Collection[str]
    ) -> None:
        """`deleted_words` are those that the template removes from messages."""
        self._break = token_break
        # A break that a client sent is broken too, or the encoder would drop it.
        self._tokens = markers.tokens | {token_break}
        scopes = ("chat", "tool_use") if uses_tools else ("chat",)
        tokens = [re.escape(token) for token in sorted(self._tokens, key=len, reverse=True)]
        in_text = tokens + [marker.pattern for marker in markers.plain if marker.scope in scopes]
        # With such a word removed, the rest of a tag could close up into a marker.
        split_tags = [
            rf"{opener}(?=[^\s<>\[\]]{{0,128}}?{re.escape(word)})"
            for word in deleted_words
            for opener in ("<", r"\[")
        ]
        self._in_text = _any_of(in_text + split_tags)
        self._in_definition = _any_of(tokens + [marker.pattern for marker in markers.plain])
        self._in_reasoning = _any_of(each for each in in_text if not _REASONING_TAG.search(each))
        block = rf"\s*{REASONING_OPENER}.*?(?:{REASONING_CLOSER}|\Z)"
        if markers.opens_reasoning:
            block += f"|.*?{REASONING_CLOSER}"
        self._reasoning_block = re.compile(block, re.DOTALL)

    def message(self, message: Message) -> Message:
        return replace(
            message,
            content=self._content(message),
            reasoning=self._text(self._in_text, message.reasoning),
            name=self._text(self._in_text, message.name),
            tool_call_id=self._text(self._in_text, message.tool_call_id),
            tool_calls=tuple(map(self._call, message.tool_calls)),
        )

    def definitions(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self._json(self._in_definition, tools)

    def variables(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._json(self._in_text, template_kwargs)

    def _content(self, message: Message) -> str:
        """An assistant's text may begin with its reasoning, whose tags stay as the model's own."""
        content = message.content
        may_hold_reasoning = message.role == "assistant" and not message.reasoning
        block = self._reasoning_block.match(content) if may_hold_reasoning else None
        if block is None:
            return self._text(self._in_text, content)
        answer = content[block.end() :]
        return self._text(self._in_reasoning, block[0]) + self._text(self._in_text, answer)

    def _call(self, call: ToolCall) -> ToolCall:
        escape = partial(self._text, self._in_text)
        arguments = call.arguments
        # Templates get the arguments parsed, and JSON has other spellings of a marker's characters.
        parsed = json_text.read_object(arguments) if "\\" in arguments else None
        if parsed is None:
            arguments = escape(arguments)
        elif (escaped := json_text.map_strings(parsed, escape)) != parsed:
            arguments = json_text.write(escaped)
        return ToolCall(escape(call.id), escape(call.name), arguments)

    def _json(self, pattern: re.Pattern[str], value: _Value) -> _Value:
        # One search of the whole is much faster than a walk, and seldom finds anything.
        if not value or not pattern.search(msgspec.json.encode(value).decode().replace('\\"', '"')):
            return value
        return json_text.map_strings(value, partial(self._text, pattern))

    def _text(self, pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(self._harmless, text) if text else text

    def _harmless(self, found: re.Match[str]) -> str:
        marker = found[0]
        if marker in self._tokens:
            return marker[0] + self._break + marker[1:]
        return _PUNCTUATION.sub(_character_reference, marker, count=1)


def _character_reference(found: re.Match[str]) -> str:
    return "&lt;" if found[0] == "<" else f"&#{ord(found[0])};"


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """With no groups and a literal first in each branch, `re` skips ordinary text quickly."""
    return re.compile("|".join(dict.fromkeys(patterns)))
