"""The replies of Messages, as they are encoded and as the OpenAPI document shows them.

Fields that are always null are there because Anthropic's schema requires them. A text block has no
`citations`, as at Anthropic: Vercel's AI SDK rejects a null there.
"""

from typing import Literal

from msgspec import UNSET, Raw, Struct, UnsetType

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class DirectCaller(Struct, tag="direct", frozen=True):
    pass


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Raw  # as the model wrote it, so that no number is rounded
    caller: DirectCaller = DirectCaller()


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock


class OutputTokensDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct, kw_only=True):
    """The first three add up to the prompt."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    cache_creation: None = None
    inference_geo: None = None
    server_tool_use: None = None
    service_tier: None = None


class CacheMissReason(Struct):
    type: str
    cache_missed_input_tokens: int | UnsetType = UNSET


class Diagnostics(Struct):
    cache_miss_reason: CacheMissReason


class MessageReply(Struct, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock]
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    diagnostics: Diagnostics | None = None
    stop_details: None = None
    container: None = None


class TokenCount(Struct):
    input_tokens: int


class ErrorDetails(Struct):
    error_code: str


class MessagesError(Struct):
    type: str
    message: str
    param: str | None
    code: str
    details: ErrorDetails
    detail: str | UnsetType = UNSET


class MessagesErrorReply(Struct, tag="error"):
    error: MessagesError
    request_id: str
