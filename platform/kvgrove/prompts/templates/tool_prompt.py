"""Tools, calls and results as plain turns, for a template that does not print them itself."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, ToolCall
from kvgrove.prompts.templates.call_text import write_calls
from kvgrove.reply_parser.formats import CallFormat

_Mark = Callable[[str], str]

# A small model follows best what it read last, and copies a form more surely than a description.
_BEFORE_TOOLS = "You can call these functions:\n<tools>\n"
_AFTER_TOOLS = """
</tools>

When a function can help, call it. Write each call in exactly this form, with the function's name \
and its arguments{as_json}:
"""
_EXAMPLE = ToolCall("a1b2c3d4e", "function_name", '{"argument_name": "value"}')
_ON_RESULTS = (
    "\nThe result comes back inside <tool_response></tool_response>. Use it to answer the user."
)


def with_tool_list(
    messages: list[Message],
    tools: list[dict[str, Any]],
    form: CallFormat,
    mark: _Mark,
    has_tagged_results: bool,
) -> list[Message]:
    """The messages with the built-in tool prompt after the system text."""
    prompt = _BEFORE_TOOLS + "\n".join(map(json_text.write, tools))
    prompt += _AFTER_TOOLS.format(as_json=" as JSON" if form.arguments == "json" else "")
    prompt += write_calls(form, [_EXAMPLE], mark)
    if has_tagged_results:
        prompt += _ON_RESULTS
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{prompt}"), *messages[1:]]
    return [Message("system", prompt), *messages]


def with_tagged_results(messages: list[Message]) -> list[Message]:
    """Each run of results becomes one turn of the user's."""
    turns: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            turns.append(Message("user", "\n".join(texts)))
        else:
            turns += run
    return turns


def with_calls_as_text(message: Message, form: CallFormat, mark: _Mark) -> Message:
    if not message.tool_calls:
        return message
    texts = filter(None, [message.content, write_calls(form, message.tool_calls, mark)])
    return replace(message, content="\n".join(texts), tool_calls=())
