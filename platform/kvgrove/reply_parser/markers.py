"""Finds the tokens of a vocabulary that the parser must see, though they may be special."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import astuple

from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat
from kvgrove.reply_parser.response_template import declared_formats
from kvgrove.reply_parser.table import CALL_FORMATS, REASONING_FORMATS

_TAG = re.compile(r"<[^<>{}]+>|\[/?[A-Z_]+\]")
_NAMESPACE = re.compile(r"\uff5c\w+\uff5c")  # DeepSeek has one token for it within its tags
_THINK_TAG = re.compile(r"</?[\w:|]*(think|thought|reason)[\w:]*>")
_CONTROL_TOKEN = re.compile(r"<\|[^<>]+\|>")


def reply_markers(added_tokens: Collection[str], tokenizer_config: dict[str, Any]) -> set[str]:
    """The spellings of the markers of reasoning and calls that a chat reply shows.

    Formats share spellings: `<|end|>` ends Harmony's reasoning, and Phi's turn. So a format counts
    only if the vocabulary has the control tokens that open and close it.
    """
    markers = set(filter(_THINK_TAG.fullmatch, added_tokens))
    formats: list[CallFormat | ReasoningFormat] = [*CALL_FORMATS, *REASONING_FORMATS]
    formats += [each for each in declared_formats(tokenizer_config) if each is not None]
    for each in formats:
        headers = each.headers[:1] if isinstance(each, CallFormat) else ()
        needed = _CONTROL_TOKEN.findall(" ".join([each.opener, each.closer, *headers]))
        if all(token in added_tokens for token in needed):
            text = "\n".join(_texts(astuple(each)))
            markers.update(_TAG.findall(text))
            markers.update(_NAMESPACE.findall(text))
    return markers


def _texts(values: Iterable[object]) -> Iterable[str]:
    for value in values:
        if isinstance(value, tuple):
            yield from _texts(value)
        elif isinstance(value, str):
            yield value
