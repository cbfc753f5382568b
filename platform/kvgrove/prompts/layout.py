"""Lays a conversation out as one template takes it. What the template takes as it is, stays."""

import hashlib
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, Tool, ToolCall
from kvgrove.prompts.tool_prompt import as_plain_turns
from kvgrove.prompts.traits import Traits

_Json = dict[str, Any]
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


def definition(tool: Tool) -> _Json:
    """The tool as a chat completion spells it, which is what templates are written for."""
    if tool.original is not None:
        return tool.original
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or None,  # a chat completion's clients leave it out when it is off
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def answered_calls(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """For each response's index, its call's message and place in it. Ids may repeat anywhere."""
    unanswered: dict[str, deque[tuple[int, int]]] = {}
    answered = {}
    for index, message in enumerate(messages):
        if message.role == "tool" and (calls := unanswered.get(message.tool_call_id)):
            answered[index] = calls.popleft()
        unanswered |= {call.id: deque() for call in message.tool_calls}
        for place, call in enumerate(message.tool_calls):
            unanswered[call.id].append((index, place))
    return answered


def completed(messages: list[Message]) -> list[Message]:
    """Give each response its call's name, and each call without arguments an empty object."""
    result = list(messages)
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = (
                call if call.arguments.strip() else replace(call, arguments="{}")
                for call in message.tool_calls
            )
            result[index] = replace(message, tool_calls=tuple(calls))
    for index, (turn, place) in answered_calls(messages).items():
        name = messages[index].name or messages[turn].tool_calls[place].name
        result[index] = replace(messages[index], name=name)
    return result


def lay_out(
    messages: list[Message], tools: list[_Json], traits: Traits
) -> tuple[list[_Json], list[_Json] | None]:
    """The template's `messages` and `tools`."""
    if not traits.tools:
        messages, tools = as_plain_turns(messages, tools), []
    elif not traits.parallel_calls:
        messages = _one_call_a_turn(messages)
    call_id = str if traits.long_call_ids else _short_id
    turns = [_spelt(each, traits, call_id) for each in _folded(messages, traits)]
    return turns, None if not tools and traits.tools_may_be_none else tools


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each later call of a turn moves to just before its response."""
    answered = answered_calls(messages)
    has_response = set(answered.values())
    turns = []
    for index, message in enumerate(messages):
        turn, place = answered.get(index, (0, 0))
        if place:
            turns.append(Message("assistant", "", (messages[turn].tool_calls[place],)))
        turns.append(replace(message, tool_calls=message.tool_calls[:1]))
        for place, call in enumerate(message.tool_calls):
            if place and (index, place) not in has_response:
                turns.append(Message("assistant", "", (call,)))
    return turns


def _folded(messages: list[Message], traits: Traits) -> list[Message]:
    """Join a turn that the template would refuse, drop or move to the one before it."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][0] if groups else None
        if message.role == "system" and not (traits.later_system if last else traits.first_system):
            if last and last.role == "system":
                groups[-1].append(message)
                continue
            message = replace(message, role="user")
        if last and not traits.repeated_roles and _repeats_role(last, message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        replace(group[0], content="\n\n".join(each.content for each in group)) for group in groups
    ]


def _repeats_role(last: Message, message: Message) -> bool:
    if message.role == "user":
        return last.role in ("user", "tool")
    return last.role == message.role == "assistant" and not (last.tool_calls or message.tool_calls)


def _spelt(message: Message, traits: Traits, call_id: Callable[[str], str]) -> _Json:
    """Templates ask whether a key is there, so an empty field is left out."""
    spelt: _Json = {"role": message.role, "content": message.content}
    if message.name:
        spelt["name"] = message.name
    if message.reasoning:
        spelt |= dict.fromkeys(_REASONING_NAMES, message.reasoning)
    if message.role == "tool":
        spelt["tool_call_id"] = call_id(message.tool_call_id)
    if message.tool_calls:
        spelt["tool_calls"] = [
            {
                "id": call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call, traits)},
            }
            for call in message.tool_calls
        ]
    return spelt


def _arguments(call: ToolCall, traits: Traits) -> _Json | str:
    parsed = json_text.read_object(call.arguments) if traits.object_arguments else None
    if parsed is not None:
        return parsed
    return call.arguments if traits.text_arguments else {"arguments": call.arguments}


def _short_id(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
