"""From a Messages body to the one request type."""

import json

from kvgrove.api.anthropic.body import CountTokensBody, MessagesBody, ToolDefinition, ToolUseChoice
from kvgrove.api.anthropic.turns import neutral_messages
from kvgrove.api.fields.conversation import with_verbosity
from kvgrove.api.http.body import not_supported
from kvgrove.api.openai.tools import require_direct_calls
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.validation import check_count
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation, JsonFormat, Tool, ToolChoice
from kvgrove_tenants.directory.config import TenantConfig

_SPELLINGS = {"prompt": "messages"}


def request_to_run(body: MessagesBody, limits: Limits, config: TenantConfig) -> InferenceRequest:
    if body.max_tokens < 0:
        raise invalid("max_tokens", f"must be at least 0; got {shown(body.max_tokens)}")
    body.require_one_choice()
    format_field, json_format = _json_format(body)
    return body.request(
        [_conversation(body, json_format, limits, config)],
        _SPELLINGS | {"json_format": format_field},
        prompt_only=body.max_tokens == 0,
        lease_seconds=body.cache_control.seconds if body.cache_control else None,
    )


def request_to_count(
    body: CountTokensBody, limits: Limits, config: TenantConfig
) -> InferenceRequest:
    prompt = _conversation(body, _json_format(body)[1], limits, config)
    return InferenceRequest(model=body.model, prompts=[prompt], spellings=_SPELLINGS)


def _conversation(
    body: CountTokensBody, json_format: JsonFormat | None, limits: Limits, config: TenantConfig
) -> Conversation:
    check_count("messages", body.messages, limits.messages, "messages")
    check_count("tools", body.tools, limits.tools, "tools")
    _check_context_edits(body)
    messages = neutral_messages(body.system, body.messages, config)
    check_count("messages", messages, limits.messages, "messages and tool results")
    prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    if prefilled and not messages[-1].content:
        del messages[-1]
        prefilled = False
    if not body.messages or not messages:
        raise invalid("messages", "must not be empty")
    return Conversation(
        with_verbosity(messages, body.verbosity),
        tools=tuple(_tool(tool, f"tools[{at}]") for at, tool in enumerate(body.tools)),
        tool_choice=_tool_choice(body.tool_choice),
        json_format=json_format,
        template_kwargs=body.template_kwargs(_effort(body)),
        continues_last=prefilled,
    )


def _json_format(body: CountTokensBody) -> tuple[str, JsonFormat | None]:
    given = (body.output_config and body.output_config.format) or body.output_format
    own_format = JsonFormat(given.schema) if given else None
    return body.json_format({"output_config.format": own_format})


def _effort(body: CountTokensBody) -> str | None:
    """The last one that the request or one of its turns sets."""
    effort = None
    for config in (body.output_config, *(turn.output_config for turn in body.messages)):
        if config is None:
            continue
        if config.task_budget:
            raise not_supported("output_config.task_budget")
        effort = config.effort or effort
    return effort


def _check_context_edits(body: CountTokensBody) -> None:
    """Claude Code asks in every request which old thinking to keep, which templates decide."""
    for at, edit in enumerate((body.context_management and body.context_management.edits) or ()):
        if not edit.type.startswith("clear_thinking_"):
            raise not_supported(f"context_management.edits[{at}]", f"The edit {shown(edit.type)}")


def _tool(tool: ToolDefinition, path: str) -> Tool:
    if tool.type not in (None, "custom"):
        raise not_supported(path, f"A tool of the type {shown(tool.type)}")
    if tool.name is None:
        raise invalid(f"{path}.name", "is required")
    require_direct_calls(tool.allowed_callers, path)
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExample inputs: {examples}".lstrip()
    seconds = tool.cache_control.seconds if tool.cache_control else None
    return Tool(tool.name, description, tool.input_schema, tool.strict, lease_seconds=seconds)


def _tool_choice(choice: ToolUseChoice | None) -> ToolChoice:
    if choice is None:
        return ToolChoice()
    if choice.type == "tool":
        if choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return ToolChoice("required", (choice.name,), parallel=False)
    parallel = not choice.disable_parallel_tool_use
    return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
