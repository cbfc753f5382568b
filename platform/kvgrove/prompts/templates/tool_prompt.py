"""Tools, calls and responses as plain turns, for a template that does not print them itself."""

from itertools import groupby
from typing import Any

from msgspec.structs import replace

from kvgrove.prompts import json_text
from kvgrove.prompts.conversation import Message, ToolCall

# A small model follows best what it read last, and copies a form more surely than a description.
_BEFORE_TOOLS = "You can call these functions:\n<tools>\n"
_AFTER_TOOLS = """
</tools>

When a function can help, call it. Write each call in exactly this form, with the function's name \
and its arguments as JSON:
<tool_call>
{"name": "function_name", "arguments": {"argument_name": "value"}}
</tool_call>
The result comes back inside <tool_response></tool_response>. Use it to answer the user."""


def as_plain_turns(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    turns: list[Message] = []
    for are_responses, run in groupby(messages, lambda message: message.role == "tool"):
        if are_responses:
            texts = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            turns.append(Message("user", "\n".join(texts)))
        else:
            turns += map(_with_calls_as_text, run)
    if not tools:
        return turns
    prompt = _BEFORE_TOOLS + "\n".join(map(json_text.write, tools)) + _AFTER_TOOLS
    if turns and turns[0].role == "system":
        return [replace(turns[0], content=f"{turns[0].content}\n\n{prompt}"), *turns[1:]]
    return [Message("system", prompt), *turns]


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    texts = filter(None, [message.content, *map(_call_text, message.tool_calls)])
    return replace(message, content="\n".join(texts), tool_calls=())


def _call_text(call: ToolCall) -> str:
    parsed = json_text.read_object(call.arguments)
    arguments = call.arguments if parsed is None else json_text.write(parsed)
    name = json_text.write(call.name)
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'
