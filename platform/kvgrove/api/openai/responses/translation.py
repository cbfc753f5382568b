"""A request for a response, with the items that it stands on, as the neutral request."""

from kvgrove.api.fields.cache_hints import prompt_lease_seconds
from kvgrove.api.fields.conversation import with_verbosity
from kvgrove.api.openai.responses.body import Draft, NamedTool, ResponseBody
from kvgrove.api.openai.responses.items import Item
from kvgrove.api.openai.responses.turns import messages_of
from kvgrove.api.openai.tools import allowed_choice, require_function
from kvgrove.gateway.refusal import invalid
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation, Message, Tool, ToolChoice

_SPELLINGS = {"prompt": "input", "template_kwargs": "chat_template_kwargs"}


def neutral_request(draft: Draft, items: list[tuple[str, Item]]) -> InferenceRequest:
    body = draft.body
    messages = messages_of(items, body.prompt_cache_options)
    if body.instructions:
        messages.insert(0, Message("system", body.instructions, source="instructions"))
    format_field, json_format = body.reply_format()
    conversation = Conversation(
        with_verbosity(messages, body.verbosity or body.text.verbosity),
        tuple(Tool(t.name, t.description, t.parameters, t.strict) for t in draft.tools),
        _tool_choice(body),
        json_format,
        body.template_kwargs(),
    )
    return body.request(
        [conversation],
        _SPELLINGS | {"json_format": format_field},
        top_logprobs=body.top_logprobs if body.with_logprobs else None,
        prompt_only=body.prewarms,
        lease_seconds=prompt_lease_seconds(body.prompt_cache_options, body.prompt_cache_retention),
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
