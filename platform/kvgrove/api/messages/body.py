"""What a client may send to Messages."""

from typing import Any, Literal

from msgspec import Raw, Struct, field

from kvgrove.api.body import Unsupported
from kvgrove.api.cache_hints import CacheControl

UNSUPPORTED: Unsupported = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}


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


class Turn(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class ToolDefinition(Struct, gc=False):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None


class ContextEdit(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class Metadata(Struct):
    user_id: str | None = None


class DiagnosticsRequest(Struct):
    previous_message_id: str | None = None


class CountTokensBody(Struct, kw_only=True):
    model: str
    messages: list[Turn]
    system: str | list[Block] = ""
    tools: list[ToolDefinition] = []
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    context_management: ContextManagement | None = None
    cache_control: CacheControl | None = None
    chat_template_kwargs: dict[str, Any] = {}


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: tuple[str, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    metadata: Metadata | None = None
    diagnostics: DiagnosticsRequest | None = None
    # As in chat completions
    seed: int | None = None
    min_p: float = 0.0
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    cache_salt: str = ""
    cache_store: bool = True
    deadline_seconds: float | None = None
    priority: int = 0
