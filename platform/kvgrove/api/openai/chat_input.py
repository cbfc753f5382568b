"""The messages and tools of a chat completion, as a `Conversation`."""

from typing import Any, Literal

from msgspec import Struct

from kvgrove.api.fields.cache_hints import (
    Breakpoint,
    CacheControl,
    PromptCacheOptions,
    longest,
    unmarked_chars,
)
from kvgrove.api.fields.images import image_text
from kvgrove.api.http.body import convert, not_supported
from kvgrove.api.openai.tools import allowed_choice, require_function
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.prompts.conversation import Message, Role, Tool, ToolCall, ToolChoice, join_blocks
from kvgrove_tenants.directory.config import TenantConfig

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# The legacy `function_call` has no id, and templates want one that its response repeats.
_LEGACY_CALL_ID = "function0"
_IMAGE_TYPES = ("image_url", "image", "input_image")


class Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: Breakpoint | None = None


class FunctionCall(Struct, gc=False):
    name: str
    arguments: str | None = None


class ChatToolCall(Struct, gc=False):
    id: str | None = None
    type: str | None = None
    function: FunctionCall | None = None


class ChatMessage(Struct, gc=False):
    role: str
    content: str | list[Part] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    cache_control: CacheControl | None = None
    audio: object = None
    tools: object = None  # SGLang's
    prefix: bool | None = None  # Mistral's and DeepSeek's `continue_final_message`


class FunctionName(Struct):
    name: str


class ToolName(Struct):
    type: str = "function"
    function: FunctionName | None = None


class AllowedTools(Struct):
    tools: list[ToolName]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(ToolName):
    allowed_tools: AllowedTools | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None


class _Tool(Struct):
    function: _Function
    cache_control: CacheControl | None = None


def read_message(
    message: ChatMessage, path: str, config: TenantConfig, cache_options: PromptCacheOptions | None
) -> Message:
    if message.role not in _ROLES:
        raise invalid(
            f"{path}.role", f"must be one of {', '.join(_ROLES)}; got {shown(message.role)}"
        )
    if message.audio:
        raise not_supported(f"{path}.audio")
    if message.tools:
        raise not_supported(f"{path}.tools")
    if message.role == "tool" and message.tool_call_id is None:
        raise invalid(f"{path}.tool_call_id", "is required in a message with the role `tool`")
    content = message.content
    parts = [Part("text", content)] if isinstance(content, str) else content or []
    texts = [_text(part, f"{path}.content[{at}]", config) for at, part in enumerate(parts)]
    thinking = join_blocks(part.thinking or "" for part in parts)
    leases = [message.cache_control.seconds] if message.cache_control else []
    for part in parts:
        if part.cache_control:
            leases.append(part.cache_control.seconds)
        if part.prompt_cache_breakpoint:
            leases.append(part.prompt_cache_breakpoint.seconds(cache_options))
    marks = [part.cache_control or part.prompt_cache_breakpoint for part in parts]
    return Message(
        _ROLES[message.role],
        join_blocks(texts) or message.refusal or "",
        tool_calls=_calls(message, path),
        tool_call_id=_LEGACY_CALL_ID if message.role == "function" else message.tool_call_id or "",
        name=message.name or "",
        reasoning=message.reasoning or message.reasoning_content or thinking,
        lease_seconds=longest(leases),
        dropped_images=sum(part.type in _IMAGE_TYPES for part in parts),
        unmarked_chars=0 if message.cache_control else unmarked_chars(texts, marks),
    )


def _text(part: Part, path: str, config: TenantConfig) -> str:
    if part.type in _IMAGE_TYPES:
        return image_text(path, part.type, config)
    if part.type == "thinking":
        return ""
    if part.type not in ("text", "refusal"):
        raise not_supported(path, f"Content of the type {shown(part.type)}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{path}.{part.type}", "is missing")
    return text


def _calls(message: ChatMessage, path: str) -> tuple[ToolCall, ...]:
    given = message.tool_calls or []
    if message.function_call and not given:
        given = [ChatToolCall(_LEGACY_CALL_ID, function=message.function_call)]
    if given and message.role != "assistant":
        raise invalid(f"{path}.role", "must be `assistant` in a message that calls a tool")
    calls = []
    for index, call in enumerate(given):
        require_function(call.type, f"{path}.tool_calls[{index}]")
        if call.function is None:
            raise invalid(f"{path}.tool_calls[{index}].function", "is required")
        calls.append(ToolCall(call.id or "", call.function.name, call.function.arguments or "{}"))
    return tuple(calls)


def read_tool(given: dict[str, Any], path: str) -> Tool:
    require_function(given.get("type"), path)
    tool = convert(given, _Tool, path)
    function = tool.function
    controls = (tool.cache_control, function.cache_control)
    return Tool(
        function.name,
        function.description,
        function.parameters,
        function.strict,
        original=_unmarked(given) | {"function": _unmarked(given["function"])},
        lease_seconds=longest(control.seconds for control in controls if control),
    )


def read_function(given: dict[str, Any], path: str) -> Tool:
    """An entry of the legacy `functions`."""
    convert(given, _Function, path)
    return read_tool({"type": "function", "function": given}, path)


def _unmarked(fields: dict[str, Any]) -> dict[str, Any]:
    """A cache marker must never change the tokens."""
    return {name: value for name, value in fields.items() if name != "cache_control"}


def read_tool_choice(
    choice: Literal["auto", "none", "required"] | ChatToolChoice, parallel: bool
) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, (), parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", (_name(choice, "tool_choice"),), parallel)
    if (allowed := choice.allowed_tools) is None:
        raise invalid("tool_choice.allowed_tools", "is required")
    path = "tool_choice.allowed_tools.tools"
    names = [_name(tool, f"{path}[{index}]") for index, tool in enumerate(allowed.tools)]
    return allowed_choice(allowed.mode, names, parallel, path)


def _name(tool: ToolName, path: str) -> str:
    require_function(tool.type, path)
    if tool.function is None:
        raise invalid(f"{path}.function", "is required")
    return tool.function.name
