"""The body of a request for a response, and its first reading, which needs nothing stored."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from kvgrove.api.fields.cache_hints import PromptCacheOptions, Retention
from kvgrove.api.fields.conversation import ConversationBody
from kvgrove.api.fields.json_formats import read_format
from kvgrove.api.fields.refused import refused_fields
from kvgrove.api.http.body import convert, decode
from kvgrove.api.openai.responses.ids import response_id_in
from kvgrove.api.openai.responses.items import Item, MessageItem, Reference, read_item
from kvgrove.api.openai.responses.shapes import FunctionTool, TextOptions
from kvgrove.api.openai.tools import require_direct_calls, require_function
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.validation import check_count
from kvgrove.gateway.refusal import invalid
from kvgrove.prompts.conversation import JsonFormat
from kvgrove_tenants.directory.config import TenantConfig

# OpenAI's limits.
_METADATA_KEYS, _METADATA_KEY_CHARS, _METADATA_VALUE_CHARS = 16, 64, 512


class NamedTool(Struct):
    type: str
    name: str | None = None


class ResponseToolChoice(NamedTool):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[NamedTool] = []


class _Callers(Struct):
    allowed_callers: list[str] | None = None


class ResponseCacheOptions(PromptCacheOptions, frozen=True):
    prewarm: bool | None = None


class ResponseBody(ConversationBody, kw_only=True):
    input: str | list[dict[str, Any]] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_tool_calls: int | None = None  # it limits only hosted tools
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0
    metadata: dict[str, str] = {}  # noqa: RUF012
    prompt_cache_key: str | None = None
    prompt_cache_options: ResponseCacheOptions | None = None
    prompt_cache_retention: Retention | None = None

    def reply_format(self) -> tuple[str, JsonFormat | None]:
        own_format = read_format(self.text.format, "text.format", "schema")
        return self.json_format({"text.format": own_format})

    @property
    def with_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def prewarms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)


_UNSUPPORTED = refused_fields(ResponseBody) | {"prompt": ()}


class InputTokensBody(ResponseBody, kw_only=True):
    model: str = ""


class Draft(NamedTuple):
    """A request that still lacks the stored items that it names."""

    body: ResponseBody
    items: list[tuple[str, Item | Reference]]  # each with its place in the body
    tools: list[FunctionTool]
    referred_response_ids: set[str]


def read_draft(
    data: bytes, shape: type[ResponseBody], limits: Limits, config: TenantConfig
) -> Draft:
    body = decode(data, shape, _UNSUPPORTED, limits)
    body.require_one_choice()
    _check_echoed(body, limits)
    check_count("tools", body.tools, limits.tools, "tools")
    tools = [_read_tool(each, f"tools[{index}]") for index, each in enumerate(body.tools)]
    if isinstance(body.input, str):
        return Draft(body, [("input", MessageItem("user", body.input))], tools, set())
    check_count("input", body.input, limits.messages, "items")
    places = ((f"input[{index}]", each) for index, each in enumerate(body.input))
    items = [(path, read_item(each, path, config)) for path, each in places]
    referred = {response_id_in(item.id) for _, item in items if isinstance(item, Reference)}
    return Draft(body, items, tools, referred)


def _read_tool(given: dict[str, Any], path: str) -> FunctionTool:
    require_function(given.get("type"), path)
    if "function" in given and "name" not in given:
        problem = "is how a chat completion spells a tool; here its fields stand beside `type`"
        raise invalid(f"{path}.function", problem)
    require_direct_calls(convert(given, _Callers, path).allowed_callers, path)
    return convert(given, FunctionTool, path)


def _check_echoed(body: ResponseBody, limits: Limits) -> None:
    check_count(
        "prompt_cache_key", body.prompt_cache_key or "", limits.cache_salt_chars, "characters"
    )
    check_count("metadata", body.metadata, _METADATA_KEYS, "keys")
    for key, value in body.metadata.items():
        check_count("metadata", key, _METADATA_KEY_CHARS, "characters in one key")
        check_count("metadata", value, _METADATA_VALUE_CHARS, "characters in one value")
