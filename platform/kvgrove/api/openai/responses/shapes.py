"""What the routes of Responses answer. Clients need each field to be there, even as null."""

from typing import Any, Literal

from msgspec import Struct

from kvgrove.api.fields.conversation import Effort, Summary, Verbosity
from kvgrove.api.fields.json_formats import ResponseFormat
from kvgrove.api.openapi.reply_shapes import PromptTokensDetails, TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct, frozen=True, omit_defaults=True):
    format: ResponseFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Struct, frozen=True):
    effort: Effort | None = None
    summary: Summary | None = None


class OutputText(Struct, tag="output_text"):
    text: str = ""
    annotations: list[object] = []
    logprobs: list[TokenLogprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


class SummaryText(Struct, tag="summary_text"):
    text: str = ""


class OutputMessage(Struct, tag="message"):
    id: str
    status: ItemStatus = "in_progress"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    status: ItemStatus = "in_progress"
    summary: list[SummaryText] = []
    content: list[ReasoningText] = []


class OutputCall(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: ItemStatus = "in_progress"


OutputItem = OutputMessage | OutputReasoning | OutputCall


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: PromptTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(Struct):
    code: str
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    model: str
    output: list[OutputItem]
    usage: ResponseUsage | None = None
    store: bool
    # The rest repeats the request.
    previous_response_id: str | None
    instructions: str | None
    tools: list[FunctionTool]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    max_output_tokens: int | None
    max_tool_calls: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    presence_penalty: float
    frequency_penalty: float
    metadata: dict[str, str]
    prompt_cache_key: str | None
    safety_identifier: str | None
    background: bool = False
    service_tier: Literal["default"] = "default"
    truncation: Literal["disabled"] = "disabled"


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class InputItems(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


class InputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"
