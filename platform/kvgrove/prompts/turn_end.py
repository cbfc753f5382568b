"""Finds what ends an assistant's turn in a chat template.

Many fine-tunes keep the end token of their base model in their files, and never write it.
"""

import re
from collections.abc import Collection
from typing import Any

from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.template import ChatTemplate

_ASK = {"role": "user", "content": "AskText"}
_ANSWER = {"role": "assistant", "content": "AnswerText"}
_AGAIN = {"role": "user", "content": "AgainText"}
_THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "ThoughtText")


def end_of_turn(template: ChatTemplate, tokens: Collection[str]) -> str | None:
    """The first of `tokens` after an assistant's text that cannot also stand within its turn."""
    pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
    reasoned = _text(template, [_ASK, _ANSWER | _THOUGHTS])
    within_turn = pattern.findall(reasoned.partition("ThoughtText")[2].rpartition("AnswerText")[0])
    # Some templates end a turn only by opening the next one.
    for messages in ([_ASK, _ANSWER], [_ASK, _ANSWER, _AGAIN]):
        ending = _text(template, messages).partition("AnswerText")[2].partition("AgainText")[0]
        for token in pattern.findall(ending):
            if token not in within_turn:
                return str(token)
    return None


def _text(template: ChatTemplate, messages: list[dict[str, Any]]) -> str:
    no_tools: list[dict[str, Any]] | None
    for no_tools in (None, []):
        try:
            return "".join(template.render(messages, no_tools, opens_reply=False))
        except PromptError:
            continue
    return ""
