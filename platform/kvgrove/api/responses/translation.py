"""A request for a response, with the items that it stands on, as the neutral request."""

from typing import Any

from kvgrove.api.body import not_supported
from kvgrove.api.cache_hints import prompt_lease_seconds
from kvgrove.api.responses.body import Draft, NamedTool, ResponseBody, require_function
from kvgrove.api.responses.items import Item
from kvgrove.api.responses.shapes import FunctionTool, TextFormat
from kvgrove.api.responses.turns import messages_of
from kvgrove.intake.refusal import invalid, shown
from kvgrove.intake.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation, JsonFormat, Message, Tool, ToolChoice

_SPELLINGS = {
    "prompt": "input",
    "json_format": "text.format",
    "template_kwargs": "chat_template_kwargs",
}


def neutral_request(draft: Draft, items: list[tuple[str, Item]]) -> InferenceRequest:
    body = draft.body
    messages = messages_of(items, body.prompt_cache_options)
    if body.instructions:
        messages.insert(0, Message("system", body.instructions, source="instructions"))
    effort = body.reasoning.effort
    thinking = {} if effort is None else {"enable_thinking": effort != "none"}
    conversation = Conversation(
        messages,
        tuple(map(_tool, draft.tools)),
        _tool_choice(body),
        _json_format(body.text.format),
        thinking | body.chat_template_kwargs,
    )
    return InferenceRequest(
        model=body.model,
        prompts=[conversation],
        options=body.options(None, body.top_logprobs if body.with_logprobs else None),
        prompt_only=body.prewarms,
        cache_salt=body.cache_salt,
        cache_store=body.cache_store,
        lease_seconds=prompt_lease_seconds(body.prompt_cache_options, body.prompt_cache_retention),
        end_user=body.safety_identifier or body.user,
        deadline_seconds=body.deadline_seconds,
        system_fingerprint=body.system_fingerprint,
        spellings=_SPELLINGS | body.spellings,
    )


def _tool(tool: FunctionTool) -> Tool:
    """It is printed as in a chat completion, whose clients leave out a `strict` that is off."""
    fields: dict[str, Any] = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or None,
    }
    function = {name: value for name, value in fields.items() if value is not None}
    original = {"type": "function", "function": function}
    return Tool(tool.name, tool.description, tool.parameters, tool.strict, original)


def _tool_choice(body: ResponseBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, (), parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", (_name(choice, "tool_choice"),), parallel)
    names = tuple(_name(tool, f"tool_choice.tools[{at}]") for at, tool in enumerate(choice.tools))
    if not names and choice.mode == "required":
        raise invalid("tool_choice.tools", "must not be empty when a call is required")
    return ToolChoice(choice.mode if names else "none", names, parallel)


def _name(tool: NamedTool, path: str) -> str:
    require_function(tool.type, path)
    if tool.name is None:
        raise invalid(f"{path}.name", "is required")
    return tool.name


def _json_format(given: TextFormat | None) -> JsonFormat | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return JsonFormat()
    if given.type != "json_schema":
        raise not_supported("text.format.type", f"A format of the type {shown(given.type)}")
    if given.schema is None:
        raise invalid("text.format.schema", "is required")
    return JsonFormat(given.schema)
