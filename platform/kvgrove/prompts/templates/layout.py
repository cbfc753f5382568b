"""Lays a conversation out as one template takes it. What the template takes as it is, stays."""

import hashlib
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, Tool, ToolCall
from kvgrove.prompts.templates.tool_prompt import (
    with_calls_as_text,
    with_tagged_results,
    with_tool_list,
)
from kvgrove.prompts.templates.traits import REASONING_FIELDS, Traits, content_blocks
from kvgrove.reply_parser.table import HERMES

_Json = dict[str, Any]
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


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


def lay_out(
    messages: list[Message], tools: list[_Json], traits: Traits, mark: Callable[[str], str]
) -> tuple[list[_Json], list[_Json] | None]:
    """The template's `messages` and `tools`. Results must be in the order of their calls.

    `mark` marks the special tokens in text that the server writes in the template's place.
    """
    form = traits.call_format or HERMES
    if form == HERMES and not traits.prints_tools and not traits.prints_calls:
        mark = str  # the tags of the built-in prompt's own format are text
    if not traits.prints_results:
        messages = with_tagged_results(messages)
    if not traits.prints_calls:
        messages = [with_calls_as_text(message, form, mark) for message in messages]
    if tools and not traits.prints_tools:
        messages = with_tool_list(messages, tools, form, mark, not traits.prints_results)
        tools = []
    if not traits.parallel_calls:
        messages = _one_call_a_turn(messages)
    if traits.text_needs_own_turn:
        messages = _text_apart_from_calls(messages)
    messages = _folded(messages, traits)
    if traits.first_system == "if_user_is_last":
        messages = _system_in_last_user_turn(messages)
    if not traits.opening_assistant:
        messages = _opened_by_user(messages)
    call_id = str if traits.long_call_ids else _short_id
    turns = [_spelt(each, traits, call_id) for each in messages]
    return turns, None if not tools and traits.tools_may_be_none else tools


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each later call of a turn moves to just after the result of the call before it."""
    turns: list[Message] = []
    later_calls: deque[Message] = deque()
    for message in messages:
        if message.role != "tool":
            turns += later_calls
            later_calls = deque(Message("assistant", "", (c,)) for c in message.tool_calls[1:])
            turns.append(replace(message, tool_calls=message.tool_calls[:1]))
            continue
        if later_calls and turns[-1].role == "tool":
            turns.append(later_calls.popleft())
        turns.append(message)
    return [*turns, *later_calls]


def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    turns = []
    for message in messages:
        if message.tool_calls and message.content.strip():
            turns.append(Message("assistant", message.content))
            turns.append(replace(message, content=""))
        else:
            turns.append(message)
    return turns


def _folded(messages: list[Message], traits: Traits) -> list[Message]:
    """Join a turn that the template would refuse, drop or move to the one before it."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][0] if groups else None
        if message.role == "system" and not _prints_system_after(last, traits):
            if last and last.role == "system":
                groups[-1].append(message)
                continue
            message = replace(message, role="user")
        if last and not _takes_in_a_row(last, message, traits):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        replace(group[0], content="\n\n".join(each.content for each in group)) for group in groups
    ]


def _prints_system_after(last: Message | None, traits: Traits) -> bool:
    if last is None:
        return traits.first_system != "never"
    return traits.second_system if last.role == "system" else traits.later_system


def _takes_in_a_row(last: Message, message: Message, traits: Traits) -> bool:
    if last.role == "tool" and message.role == "user":
        return traits.user_after_result
    if last.role != message.role or last.tool_calls or message.tool_calls:
        return True
    return traits.repeated_roles or message.role not in ("user", "assistant")


def _system_in_last_user_turn(messages: list[Message]) -> list[Message]:
    """The template put it there while that turn was the last, so the prefix stays the same."""
    if not messages or messages[0].role != "system" or messages[-1].role == "user":
        return messages
    system, *turns = messages
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        return [replace(system, role="user"), *turns]
    asked = turns[users[-1]]
    turns[users[-1]] = replace(asked, content=f"{system.content}\n\n{asked.content}")
    return turns


def _opened_by_user(messages: list[Message]) -> list[Message]:
    """Put an empty turn of the user's before an assistant's greeting."""
    first = next((index for index, each in enumerate(messages) if each.role != "system"), None)
    if first is None or messages[first].role != "assistant":
        return messages
    return [*messages[:first], Message("user", ""), *messages[first:]]


def _spelt(message: Message, traits: Traits, call_id: Callable[[str], str]) -> _Json:
    """Templates ask whether a key is there, so an empty field is left out."""
    spelt: _Json = {"role": message.role, "content": message.content}
    if message.name:
        spelt["name"] = message.name
    if message.reasoning and traits.reasoning_in_blocks:
        spelt["content"] = content_blocks(message.reasoning, message.content)
    elif message.reasoning:
        spelt |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    if message.tool_calls and traits.calls_need_null_content and not message.content.strip():
        spelt["content"] = None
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
