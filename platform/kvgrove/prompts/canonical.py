"""`canonical_tools`: one spelling for what differs only in order, spacing or call ids."""

from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message
from kvgrove.prompts.layout import answered_calls

# Models have mostly seen these keys first, and in this order. The others follow by the alphabet.
_RANKS = {key: rank for rank, key in enumerate(("type", "name", "description"))}


def canonical_tools(tools: list[dict[str, Any]], names: list[str]) -> dict[int, dict[str, Any]]:
    """The tools in their canonical order and spelling, by their index in the request."""
    spelt = [_sorted_keys(tool) for tool in tools]
    order = sorted(range(len(tools)), key=lambda i: (names[i], json_text.write(spelt[i])))
    return {index: spelt[index] for index in order}


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (_RANKS.get(key, len(_RANKS)), key))
        return {key: _sorted_keys(value[key]) for key in keys}
    if isinstance(value, list):
        return [_sorted_keys(item) for item in value]
    return value


def respaced(text: str) -> str:
    """JSON on one line, with its strings and numbers copied as they are. Other text stays."""
    try:
        return msgspec.json.format(text, indent=0)
    except (msgspec.DecodeError, RecursionError):
        return text


def canonical_messages(messages: list[Message], numbers_calls: bool) -> list[Message]:
    """Calls are numbered in order, so a later turn never changes an earlier id."""
    answered = answered_calls(messages)
    numbers = count(1)
    result: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            message = replace(message, content=respaced(message.content))
        if index in answered:
            turn, place = answered[index]
            message = replace(message, tool_call_id=result[turn].tool_calls[place].id)
        if message.tool_calls and numbers_calls:
            calls = (replace(call, id=f"call{next(numbers):05d}") for call in message.tool_calls)
            message = replace(message, tool_calls=tuple(calls))
        result.append(message)
    return result
