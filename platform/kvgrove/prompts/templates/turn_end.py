"""Finds what ends an assistant's turn in a chat template.

Many fine-tunes keep the end token of their base model in their files, and never write it.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.templates.template import ChatTemplate

_ASK = {"role": "user", "content": "AskText"}
_ANSWER = {"role": "assistant", "content": "AnswerText"}
_AGAIN = {"role": "user", "content": "AgainText"}
_THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "ThoughtText")
# A tag, or else a label such as `\n### Instruction:` with the whitespace before it.
_PLAIN_MARKER = re.compile(r"\s*(<[^<>\n]+>|\[[^\[\]\n]+\])|\s*[^\n:]*\w:")


class TurnEnd(NamedTuple):
    """At most one of the two is set."""

    token: str = ""
    text: str = ""  # for a template that separates turns with plain text


def find_turn_end(template: ChatTemplate, tokens: Collection[str]) -> TurnEnd:
    """The first marker after an assistant's text that cannot also stand within its turn.

    `tokens` are the spellings of the tokens that may be markers.
    """
    pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
    reasoned = _text(template, [_ASK, _ANSWER | _THOUGHTS])
    within_turn = reasoned.partition("ThoughtText")[2].rpartition("AnswerText")[0]
    after_last_turn = _text(template, [_ASK, _ANSWER]).partition("AnswerText")[2]
    # Some templates end a turn only by opening the next one.
    followed = _text(template, [_ASK, _ANSWER, _AGAIN])
    between_turns = followed.partition("AnswerText")[2].rpartition("AgainText")[0]
    found_tokens = pattern.findall(after_last_turn) + pattern.findall(between_turns)
    if found_tokens:
        return TurnEnd(token=next((each for each in found_tokens if each not in within_turn), ""))
    marker = _PLAIN_MARKER.match(between_turns)
    text = (marker[1] or marker[0]) if marker else ""
    return TurnEnd(text="" if text in within_turn else text)


def _text(template: ChatTemplate, messages: list[dict[str, Any]]) -> str:
    no_tools: list[dict[str, Any]] | None
    for no_tools in (None, []):
        try:
            return "".join(template.render(messages, no_tools, opens_reply=False))
        except PromptError:
            continue
    return ""
