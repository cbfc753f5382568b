"""`canonical_tools`: one spelling for what differs only in order, spacing or call ids."""

from collections import deque
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message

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
    """The messages with canonical call ids and spacing.

    Calls are numbered in order, so a later turn never changes an earlier id.

    Results must be in the order of their calls.
    """
    numbers = count(1)
    result: list[Message] = []
    new_ids: deque[str] = deque()  # of the last turn's calls, from the next to be answered
    for message in messages:
        if message.role == "tool":
            message = replace(message, content=respaced(message.content))
            if new_ids:
                call_id = new_ids.popleft() if len(new_ids) > 1 else new_ids[0]
                message = replace(message, tool_call_id=call_id)
        elif numbers_calls:
            calls = [replace(call, id=f"call{next(numbers):05d}") for call in message.tool_calls]
            message = replace(message, tool_calls=tuple(calls))
            new_ids = deque(call.id for call in calls)
        result.append(message)
    return result
