"""Tools, calls and responses as plain turns, for a template that does not print them itself."""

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
    previous_role = ""
    for message in messages:
        if message.role == "tool":
            text = f"<tool_response>\n{message.content}\n</tool_response>"
            if previous_role == "tool":
                text = f"{turns.pop().content}\n{text}"
            turns.append(Message("user", text))
        elif message.tool_calls:
            texts = filter(None, [message.content, *map(_call_text, message.tool_calls)])
            turns.append(replace(message, content="\n".join(texts), tool_calls=()))
        else:
            turns.append(message)
        previous_role = message.role
    if not tools:
        return turns
    prompt = _BEFORE_TOOLS + "\n".join(map(json_text.write, tools)) + _AFTER_TOOLS
    if turns and turns[0].role == "system":
        return [replace(turns[0], content=f"{turns[0].content}\n\n{prompt}"), *turns[1:]]
    return [Message("system", prompt), *turns]


def _call_text(call: ToolCall) -> str:
    parsed = json_text.read_object(call.arguments)
    arguments = call.arguments if parsed is None else json_text.write(parsed)
    name = json_text.write(call.name)
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'
