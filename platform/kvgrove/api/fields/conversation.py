"""The request fields that chat completions, Responses and Messages share: reasoning and schemas.

Servers and SDKs spell these in many ways, and each spelling works in each of the three dialects.
"""

from typing import Any, Literal

from msgspec import Struct, structs

from kvgrove.api.fields.common import CommonBody
from kvgrove.api.fields.json_formats import Schema, StructuredOutputs, only_format, schema_format
from kvgrove.api.http.body import not_supported
from kvgrove.gateway.refusal import invalid, shown
from kvgrove.prompts.conversation import JsonFormat, Message

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Summary = Literal["auto", "concise", "detailed", "none"]
Verbosity = Literal["low", "medium", "high"]

_MOST_BUDGET_TOKENS = 2**31  # more than any context
_VERBOSITY_SENTENCES = {"low": "Keep your answers brief.", "high": "Answer in full detail."}


class Reasoning(Struct, frozen=True):
    """OpenAI's object, with the fields that OpenRouter adds to it."""

    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None  # the older name of `summary`
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None
    # Refused, unless they ask for nothing
    context: str | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None

    def check(self) -> None:
        for name, neutral in (("context", "auto"), ("mode", "standard"), ("experimental", {})):
            if getattr(self, name) not in (None, neutral):
                raise not_supported(f"reasoning.{name}")


class Thinking(Struct):
    """Anthropic's object."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class ConversationBody(CommonBody, kw_only=True):
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    # The budget, as vLLM, llama.cpp (two names) and Qwen's API spell it. -1 sets none.
    thinking_token_budget: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget_tokens: int | None = None
    thinking_budget: int | None = None
    verbosity: Verbosity | None = None
    # A schema for the reply, as llama.cpp and vLLM (two names) spell it
    json_schema: Schema | None = None
    guided_json: Schema | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    @property
    def omits_thinking(self) -> bool:
        """Anthropic's way to hide it: a message keeps the block, without its text."""
        return self.thinking is not None and self.thinking.display == "omitted"

    def reasoning_budget(self) -> int | None:
        """The least of the budgets that are given."""
        given = {
            "thinking_token_budget": self.thinking_token_budget,
            "reasoning_budget_tokens": self.reasoning_budget_tokens,
            "thinking_budget_tokens": self.thinking_budget_tokens,
            "thinking_budget": self.thinking_budget,
            "thinking.budget_tokens": self.thinking.budget_tokens if self.thinking else None,
            "reasoning.max_tokens": self.reasoning.max_tokens,
        }
        budgets = []
        for name, tokens in given.items():
            if tokens is None or tokens == -1:
                continue
            if tokens < 0:
                raise invalid(name, f"must be at least 0, or -1 for none; got {shown(tokens)}")
            budgets.append(min(tokens, _MOST_BUDGET_TOKENS))
        return min(budgets, default=None)

    def template_kwargs(self, output_effort: str | None = None) -> dict[str, Any]:
        """The template's variables. Anthropic's `output_effort` does not turn reasoning on."""
        self.reasoning.check()
        variables: dict[str, Any] = {}
        effort = self.reasoning_effort or self.reasoning.effort
        if (enabled := self._reasoning_switch(effort)) is not None:
            # Qwen's templates read the first name, and DeepSeek's and Granite's the second.
            enabled = self.chat_template_kwargs.get("enable_thinking", enabled)
            variables["enable_thinking"] = variables["thinking"] = enabled
        if (level := effort or output_effort) not in (None, "none"):
            variables["reasoning_effort"] = level
        return variables | self.chat_template_kwargs

    def json_format(self, own: dict[str, JsonFormat | None]) -> tuple[str, JsonFormat | None]:
        """The field that gives the reply's format, and that format. `own` has the dialect's."""
        formats = dict(own)
        if self.json_schema is not None:
            formats["json_schema"] = schema_format(self.json_schema, "json_schema")
        if self.guided_json is not None:
            formats["guided_json"] = schema_format(self.guided_json, "guided_json")
        if self.structured_outputs is not None:
            formats["structured_outputs"] = self.structured_outputs.json_format()
        return only_format(formats)

    def _reasoning_switch(self, effort: str | None) -> bool | None:
        if self.thinking is not None:
            return self.thinking.type != "disabled"
        for switch in (self.enable_thinking, self.reasoning.enabled):
            if switch is not None:
                return switch
        return None if effort is None else effort != "none"


def with_verbosity(messages: list[Message], verbosity: Verbosity | None) -> list[Message]:
    """Ask for it in words, since no template has a variable for it.

    The sentence ends the first message, so that each turn of a conversation extends the last.
    """
    sentence = _VERBOSITY_SENTENCES.get(verbosity or "medium")
    if sentence is None:
        return messages
    for index, message in enumerate(messages):
        if message.role in ("system", "user"):
            extended = structs.replace(message, content=f"{message.content}\n\n{sentence}")
            return [*messages[:index], extended, *messages[index + 1 :]]
    return [Message("system", sentence, source="verbosity"), *messages]
