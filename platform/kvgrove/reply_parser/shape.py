"""The settings with which one reply is parsed."""

from typing import Literal

from msgspec import Struct

from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.table import HERMES, THINK

# The JSON types of one tool's parameters, by name. The name "" stands for any other parameter.
ParameterTypes = dict[str, frozenset[str]]


class ReplyShape(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one chat reply is read. It travels to the engine with the sampling settings."""

    tags: ReasoningFormat = THINK
    reasoning: Literal["absent", "possible", "open"] = "possible"  # at the reply's start
    thinking_token_budget: int | None = None
    continues: bool = False  # the reply goes on from text of the prompt's
    stop: tuple[str, ...] = ()  # matched in the content alone
    turn_ends: tuple[str, ...] = ()  # the template's, if plain text; they act as the end token
    calls: CallFormat = HERMES
    names: frozenset[str] = frozenset()  # of the tools that may be called
    strict_names: frozenset[str] = frozenset()  # their calls count only if a grammar guided them
    parameter_types: dict[str, ParameterTypes] = {}  # by tool, if the format's values are raw text
    parallel: bool = True
    calls_follow_text: bool = True  # false if the content must be JSON
    ends_at_tool_response: bool = True  # a model that makes up its call's result is stopped
    enforced: bool = False  # a grammar guides all that follows a call's opener

    @property
    def may_call_in_reasoning(self) -> bool:
        """Whether a call inside reasoning that is never closed is a call.

        A budget can close reasoning at any token, so a grammar cannot guide such a call under one.
        """
        if not self.names or self.tags.has_channels:
            return False
        is_guidable = self.thinking_token_budget is None and not self.calls.is_bare
        return is_guidable or not self.enforced
