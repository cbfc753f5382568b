"""What a client may send to Messages."""

from typing import Any, Literal

from msgspec import Raw, Struct, field

from kvgrove.api.fields.cache_hints import CacheControl
from kvgrove.api.fields.conversation import ConversationBody
from kvgrove.api.fields.refused import refused_fields


class Block(Struct, gc=False):
    """The fields of every kind together, so that a kind which is not served is refused by name."""

    type: str
    cache_control: CacheControl | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    # tool_use
    id: str | None = None
    name: str | None = None
    input: Raw = field(default_factory=Raw)
    # tool_result; only a server tool's has an object as its content
    tool_use_id: str | None = None
    content: "str | list[Block] | dict[str, Raw] | None" = None
    is_error: bool | None = None
    status: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None
    task_budget: dict[str, Any] | None = None  # refused


class Turn(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None  # a system turn's changes the effort from there on


class ToolDefinition(Struct, gc=False):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    cache_control: CacheControl | None = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ContextEdit(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class Metadata(Struct):
    user_id: str | None = None


class DiagnosticsRequest(Struct):
    previous_message_id: str | None = None


class CountTokensBody(ConversationBody, kw_only=True):
    messages: list[Turn]
    system: str | list[Block] = ""
    tools: list[ToolDefinition] = []  # noqa: RUF012
    tool_choice: ToolUseChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    context_management: ContextManagement | None = None
    cache_control: CacheControl | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    metadata: Metadata | None = None
    diagnostics: DiagnosticsRequest | None = None

    def output_limit(self) -> tuple[str, int]:
        return "max_tokens", self.max_tokens

    def end_user(self) -> tuple[str, str]:
        if self.metadata and self.metadata.user_id:
            return "metadata.user_id", self.metadata.user_id
        return super().end_user()


UNSUPPORTED = refused_fields(MessagesBody)
