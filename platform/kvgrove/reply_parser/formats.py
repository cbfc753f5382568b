"""Descriptions of how a model writes tool calls and reasoning.

A description drives the parser, the grammar and the recognition of a chat template. Its texts are
spaced as the model's template prints them: the grammar keeps that spacing, and the parser ignores
it. They may hold these placeholders:

    {name}       the tool's name         {key}        a parameter's name
    {id}         a call's id             {value}      its value
    {index}      a call's number         {type}       the JSON type of the value
                                         {is_string}  `true` or `false`
"""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

PLACEHOLDER = re.compile(r"(\{(?:name|id|index|key|value|type|is_string)\})")
_WORD = re.compile(PLACEHOLDER.pattern + r'|<[^<>\s{"]*>?|\[[A-Z_]+\]|```|\w+=?|\S')


class CallFormat(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The syntax of tool calls. A block of calls is

    header opener lead  head ARGUMENTS tail  (separator head ARGUMENTS tail)*  closer
    """

    name: str
    opener: str
    lead: str = ""
    head: str = ""
    tail: str = ""
    separator: str | None = None  # None if each call has a block of its own
    closer: str = ""
    gap: str | None = ""  # between two blocks; None if a reply has only one

    # `json` is an object. `tags` and `python` are a run of `parameter`, with raw text or a Python
    # literal as each value.
    arguments: Literal["json", "tags", "python"] = "json"
    parameter: str = ""
    quote: str = ""  # in `json`, it encloses strings, which have no escapes; keys are then bare
    has_cdata: bool = False  # in `tags`, a value may be a CDATA section

    other_heads: tuple[str, ...] = ()  # spellings of `head` that the grammar allows too
    headers: tuple[str, ...] = ()  # if a block is a message: the spellings of its header
    is_bare: bool = False  # a call may be the whole reply, without the opener
    end_token: str = ""  # the model writes it after its calls, in place of the end of its turn
    signs: tuple[str, ...] = ()  # one is in the source of a template that prints no calls

    @property
    def is_object(self) -> bool:
        """Whether a call is a JSON object that has the name and the arguments as members."""
        return self.head.startswith('{"') and ': "{name}"' in self.head

    @property
    def has_name_in_header(self) -> bool:
        return "{name}" not in self.head

    @property
    def end_markers(self) -> tuple[str, ...]:
        """The tags that may follow a call's arguments."""
        texts = (self.tail.strip("}]) \n"), self.closer.strip("}]) \n"), self.end_token)
        return tuple(text.split("\n")[0] for text in texts if text)


class ReasoningFormat(Struct, frozen=True, omit_defaults=True):
    """The markers around a reply's reasoning, and around its answer if it has any."""

    opener: str = "<think>"
    closer: str = "</think>"
    answer_opener: str = ""
    answer_closers: tuple[str, ...] = ()

    # In a format with channels, a reply is a series of messages. Each has a header and a body, and
    # ends with `closer`. The two openers are then headers.
    message_start: str = ""
    header_ends: tuple[str, ...] = ()
    reasoning_header: str = ""  # a regular expression
    preamble_opener: str = ""  # the header of text before a call, if it is not the answer's

    @property
    def has_channels(self) -> bool:
        return bool(self.message_start)


@lru_cache(maxsize=256)
def words_of(text: str) -> tuple[str, ...]:
    """The tags, words, placeholders and punctuation of a format's text."""
    return tuple(found[0] for found in _WORD.finditer(text))


@lru_cache(maxsize=256)
def marker_of(text: str) -> str:
    """The literal start of a format's text, by which the parser knows it."""
    return PLACEHOLDER.split(text)[0].strip().rstrip('"')


def filled(text: str, **values: str) -> str:
    """A format's text with values in place of its placeholders. The other ones stay."""
    return PLACEHOLDER.sub(lambda found: values.get(found[0][1:-1], found[0]), text)
