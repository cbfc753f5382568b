"""From a Messages body to the one request type."""

import json

from kvgrove.api.body import not_supported
from kvgrove.api.messages.body import CountTokensBody, MessagesBody, ToolDefinition, ToolUseChoice
from kvgrove.api.messages.turns import neutral_messages
from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import invalid, shown
from kvgrove.intake.request import InferenceRequest, SamplingOptions
from kvgrove.intake.validation import check_count
from kvgrove.prompts.conversation import Conversation, JsonFormat, Tool, ToolChoice
from kvgrove_tenants.terms import Terms

_SPELLINGS = {
    "prompt": "messages",
    "end_user": "metadata.user_id",
    "stop": "stop_sequences",
    "json_format": "output_config.format",
}


def request_to_run(body: MessagesBody, limits: Limits, terms: Terms) -> InferenceRequest:
    if body.max_tokens < 0:
        raise invalid("max_tokens", f"must be at least 0; got {shown(body.max_tokens)}")
    return InferenceRequest(
        model=body.model,
        prompts=[_conversation(body, limits, terms)],
        options=SamplingOptions(
            max_tokens=body.max_tokens,
            seed=body.seed,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            min_p=body.min_p,
            logit_bias=body.logit_bias,
            stop=body.stop_sequences,
            ignore_eos=body.ignore_eos,
        ),
        prompt_only=body.max_tokens == 0,
        cache_salt=body.cache_salt,
        cache_store=body.cache_store,
        lease_seconds=body.cache_control.seconds if body.cache_control else None,
        end_user=(body.metadata and body.metadata.user_id) or "",
        deadline_seconds=body.deadline_seconds,
        priority=body.priority,
        spellings=_SPELLINGS,
    )


def request_to_count(body: CountTokensBody, limits: Limits, terms: Terms) -> InferenceRequest:
    prompt = _conversation(body, limits, terms)
    return InferenceRequest(model=body.model, prompts=[prompt], spellings=_SPELLINGS)


def _conversation(body: CountTokensBody, limits: Limits, terms: Terms) -> Conversation:
    check_count("messages", body.messages, limits.messages, "messages")
    check_count("tools", body.tools, limits.tools, "tools")
    _check_context_edits(body)
    messages = neutral_messages(body.system, body.messages, terms)
    check_count("messages", messages, limits.messages, "messages and tool results")
    prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
    if prefilled and not messages[-1].content:
        del messages[-1]
        prefilled = False
    if not body.messages or not messages:
        raise invalid("messages", "must not be empty")
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    output_format = (body.output_config and body.output_config.format) or body.output_format
    return Conversation(
        messages,
        tools=tuple(_tool(tool, f"tools[{at}]") for at, tool in enumerate(body.tools)),
        tool_choice=_tool_choice(body.tool_choice),
        json_format=JsonFormat(output_format.schema) if output_format else None,
        template_kwargs=thinking | body.chat_template_kwargs,
        continues_last=prefilled,
    )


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
