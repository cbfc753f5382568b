"""What the parser of one reply looks for."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import Struct


class CallFormat(Enum):
    HERMES = auto()  # <tool_call>{"name": "f", "arguments": {}}</tool_call>
    LLAMA = auto()  # {"name": "f", "parameters": {}} as the whole reply
    MISTRAL_ARRAY = auto()  # [TOOL_CALLS][{"name": "f", "arguments": {}}]
    MISTRAL_ARGS = auto()  # [TOOL_CALLS]f[ARGS]{}

    @property
    def opener(self) -> str:
        if self is CallFormat.HERMES:
            return "<tool_call>"
        return "<|python_tag|>" if self is CallFormat.LLAMA else "[TOOL_CALLS]"


class ThinkTags(NamedTuple):
    opener: str = "<think>"
    closer: str = "</think>"


class ReplyShape(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one chat reply is read. It travels to the engine with the sampling settings."""

    tags: ThinkTags = ThinkTags()
    reasoning: Literal["absent", "possible", "open"] = "possible"  # at the reply's start
    thinking_token_budget: int | None = None
    continues: bool = False  # the reply goes on from text of the prompt's
    stop: tuple[str, ...] = ()  # matched in the content alone
    turn_ends: tuple[str, ...] = ()  # the template's, if plain text; they act as the end token
    calls: CallFormat = CallFormat.HERMES
    names: frozenset[str] = frozenset()  # of the tools that may be called
    strict_names: frozenset[str] = frozenset()  # their calls count only if a grammar guided them
    parallel: bool = True
    calls_follow_text: bool = True  # false if the content must be JSON
    ends_at_tool_response: bool = True  # a model that makes up its call's result is stopped
    enforced: bool = False  # a grammar guides all that follows a call's opener

    @property
    def may_call_in_reasoning(self) -> bool:
        """Whether a call inside reasoning that is never closed is a call.

        A budget can close reasoning at any token, so a grammar cannot guide such a call under one.
        """
        is_guidable = self.thinking_token_budget is None and self.calls is not CallFormat.LLAMA
        return bool(self.names) and (is_guidable or not self.enforced)
