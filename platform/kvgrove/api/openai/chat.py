"""OpenAI's chat completions."""

from typing import Any, Literal

from litestar import post
from litestar.types import ASGIApp

from kvgrove.api.fields.cache_hints import (
    CacheControl,
    PromptCacheOptions,
    Retention,
    longest,
    prompt_lease_seconds,
)
from kvgrove.api.fields.conversation import ConversationBody, with_verbosity
from kvgrove.api.fields.json_formats import ResponseFormat, read_format
from kvgrove.api.fields.refused import refused_fields
from kvgrove.api.http.body import decode, not_supported
from kvgrove.api.http.context import INFERENCE, HttpRequest
from kvgrove.api.http.exchange import Origin, already_sent, answer
from kvgrove.api.openai import chat_input
from kvgrove.api.openai.chat_input import ChatMessage, ChatToolChoice, FunctionName
from kvgrove.api.openai.reply import OpenAIReply, token_logprob
from kvgrove.api.openapi.operation import Feature, inference
from kvgrove.api.openapi.reply_shapes import ChatCompletion, ChatLogprobs
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.validation import check_count
from kvgrove.gateway.refusal import invalid
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation, JsonFormat, Tool, ToolChoice
from kvgrove.reply_parser.pieces import CallDelta
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.config import TenantConfig

_SPELLINGS = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}
_LEGACY_SPELLINGS = {"tools": "functions", "tool_choice": "function_call"}


class ChatBody(ConversationBody, kw_only=True):
    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []  # noqa: RUF012
    function_call: Literal["auto", "none"] | FunctionName = "auto"
    response_format: ResponseFormat | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    prompt_cache_options: PromptCacheOptions | None = None
    prompt_cache_retention: Retention | None = None
    cache_control: CacheControl | None = None

    @property
    def is_legacy(self) -> bool:
        return bool(self.functions) or isinstance(self.function_call, FunctionName)


_UNSUPPORTED = refused_fields(ChatBody)


@post("/chat/completions", opt=INFERENCE)
async def create_chat_completion(request: HttpRequest) -> ASGIApp:
    await answer(request, translate)
    return already_sent


def translate(data: bytes, limits: Limits, origin: Origin) -> tuple[InferenceRequest, "ChatReply"]:
    body = decode(data, ChatBody, _UNSUPPORTED, limits)
    check_count("messages", body.messages, limits.messages, "messages")
    check_count("tools", body.tools, limits.tools, "tools")
    check_count("functions", body.functions, limits.tools, "functions")
    return _neutral_request(body, origin.caller.config), ChatReply(body, origin)


def read_conversation(limits: Limits, data: bytes, caller: Caller) -> Conversation:
    """A body's conversation alone. Warmups use it, so that they cannot differ from requests."""
    request, _ = translate(data, limits, Origin("", "", caller))
    (conversation,) = request.prompts
    assert isinstance(conversation, Conversation)
    return conversation


def _neutral_request(body: ChatBody, config: TenantConfig) -> InferenceRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true")
    leases = (
        prompt_lease_seconds(body.prompt_cache_options, body.prompt_cache_retention),
        body.cache_control.seconds if body.cache_control else None,
    )
    own_format = read_format(body.response_format, "response_format", "json_schema")
    format_field, json_format = body.json_format({"response_format": own_format})
    return body.request(
        [_conversation(body, json_format, config)],
        _SPELLINGS | {"json_format": format_field} | (_LEGACY_SPELLINGS if body.is_legacy else {}),
        top_logprobs=body.top_logprobs if body.logprobs else None,
        lease_seconds=longest(leases),
    )


def _conversation(
    body: ChatBody, json_format: JsonFormat | None, config: TenantConfig
) -> Conversation:
    messages = [
        chat_input.read_message(each, f"messages[{index}]", config, body.prompt_cache_options)
        for index, each in enumerate(body.messages)
    ]
    continues = body.continue_final_message or any(each.prefix for each in body.messages[-1:])
    if continues:
        if messages and messages[-1].role != "assistant":
            marked = f"messages[{len(messages) - 1}].prefix"
            param = "continue_final_message" if body.continue_final_message else marked
            raise invalid(param, "needs the last message to be an assistant's")
    elif not body.add_generation_prompt:
        what = "`add_generation_prompt: false` without `continue_final_message`"
        raise not_supported("add_generation_prompt", what)
    tools, choice = _legacy_tools(body) if body.is_legacy else _tools(body)
    return Conversation(
        with_verbosity(messages, body.verbosity),
        tuple(tools),
        choice,
        json_format,
        body.template_kwargs(),
        continues,
    )


def _tools(body: ChatBody) -> tuple[list[Tool], ToolChoice]:
    tools = [chat_input.read_tool(each, f"tools[{at}]") for at, each in enumerate(body.tools)]
    return tools, chat_input.read_tool_choice(body.tool_choice, body.parallel_tool_calls)


def _legacy_tools(body: ChatBody) -> tuple[list[Tool], ToolChoice]:
    if body.tools or body.tool_choice not in ("auto", "none"):
        raise invalid("functions", "and `function_call` cannot go with `tools` or `tool_choice`")
    tools = [
        chat_input.read_function(each, f"functions[{at}]") for at, each in enumerate(body.functions)
    ]
    if isinstance(body.function_call, str):
        return tools, ToolChoice(body.function_call, parallel=False)
    return tools, ToolChoice("required", (body.function_call.name,), parallel=False)


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, origin: Origin) -> None:
        super().__init__(body, origin)
        self._with_logprobs = body.logprobs
        self._is_legacy = body.is_legacy
        self._shows_reasoning = body.shows_reasoning and not body.omits_thinking
        self._opened = 0

    def whole_choice(self, choice: Delta) -> object:
        content = choice.text if choice.text or not choice.calls else None
        message: dict[str, object] = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            "annotations": [],
        }
        return self._choice(choice, "message", message | self._beside_content(choice))

    def first_chunk_choices(self, delta: Delta) -> list[object]:
        # The role has a chunk to itself: the SDK counts logprobs in a choice's first chunk twice.
        # It also lists choices as they open, so they open in order whichever has a token first.
        role = {"role": "assistant", "content": ""}
        openings = [
            {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            for index in range(self._opened, delta.index + 1)
        ]
        self._opened += len(openings)
        return [*openings, self.chunk_choice(delta)]

    def chunk_choice(self, delta: Delta) -> object:
        added = self._beside_content(delta)
        if delta.text or not added:
            added["content"] = delta.text
        return self._choice(delta, "delta", added)

    def _choice(self, delta: Delta, key: str, value: object) -> object:
        legacy_call = self._is_legacy and delta.finish_reason == "tool_calls"
        return {
            "index": delta.index,
            key: value,
            "logprobs": _logprobs(delta) if self._with_logprobs else None,
            "finish_reason": "function_call" if legacy_call else delta.finish_reason,
        }

    def _beside_content(self, delta: Delta) -> dict[str, object]:
        fields: dict[str, object] = {}
        if delta.reasoning and self._shows_reasoning:
            # Clients are divided over the name.
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.calls and self._is_legacy:
            fields["function_call"] = _function(delta.calls[0])
        elif delta.calls:
            fields["tool_calls"] = [self._call(call) for call in delta.calls]
        return fields

    def _call(self, call: CallDelta) -> object:
        fields: dict[str, object] = {"index": call.index} if self.streamed else {}
        if call.id:
            fields |= {"id": call.id, "type": "function"}
        return fields | {"function": _function(call)}


def _function(call: CallDelta) -> object:
    return ({"name": call.name} if call.name else {}) | {"arguments": call.arguments}


def _logprobs(delta: Delta) -> ChatLogprobs:
    return ChatLogprobs([token_logprob(entry) for entry in delta.logprobs], refusal=None)


FEATURE = Feature(
    for_tenants={
        create_chat_completion: inference(
            "Complete a chat",
            ChatBody,
            ChatCompletion,
            max_tokens=32,
            messages=[{"role": "user", "content": "Hello"}],
        ),
    },
)
