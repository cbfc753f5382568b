"""A request for a response, with the items that it stands on, as the neutral request."""

from kvgrove.api.cache_hints import prompt_lease_seconds
from kvgrove.api.openai_tools import (
    allowed_choice,
    asks_for_json,
    require_function,
    template_kwargs,
)
from kvgrove.api.responses.body import Draft, NamedTool, ResponseBody
from kvgrove.api.responses.items import Item
from kvgrove.api.responses.shapes import TextFormat
from kvgrove.api.responses.turns import messages_of
from kvgrove.intake.refusal import invalid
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
    conversation = Conversation(
        messages,
        tuple(Tool(t.name, t.description, t.parameters, t.strict) for t in draft.tools),
        _tool_choice(body),
        _json_format(body.text.format),
        template_kwargs(body.reasoning.effort, body.chat_template_kwargs),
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
        priority=body.priority,
        system_fingerprint=body.system_fingerprint,
        spellings=_SPELLINGS | body.spellings,
    )


def _tool_choice(body: ResponseBody) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, (), parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", (_name(choice, "tool_choice"),), parallel)
    path = "tool_choice.tools"
    names = [_name(tool, f"{path}[{index}]") for index, tool in enumerate(choice.tools)]
    return allowed_choice(choice.mode, names, parallel, path)


def _name(tool: NamedTool, path: str) -> str:
    require_function(tool.type, path)
    if tool.name is None:
        raise invalid(f"{path}.name", "is required")
    return tool.name


def _json_format(given: TextFormat | None) -> JsonFormat | None:
    if given is None or not asks_for_json(given.type, "text.format"):
        return None
    if given.type == "json_object":
        return JsonFormat()
    if given.schema is None:
        raise invalid("text.format.schema", "is required")
    return JsonFormat(given.schema)
