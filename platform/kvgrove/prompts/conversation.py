"""A chat as every dialect hands it over, and as it comes back rendered."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text as the model wrote it, so key order and large numbers survive


class Message(Struct, frozen=True):
    role: Role
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of a tool's response
    name: str = ""
    reasoning: str = ""
    lease_seconds: float | None = None  # protects the prompt up to this message's end
    source: str = ""  # the client's name for it, if that is not `messages[its index]`
    dropped_images: int = 0  # how many images a placeholder in `content` stands for
    unmarked_chars: int = 0  # how much of `content` follows the last block that has a cache marker


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema, in the client's key order
    strict: bool | None = None
    # A chat completion's whole tool object. Templates get it as it is, as transformers gives it.
    original: dict[str, Any] | None = None
    lease_seconds: float | None = None  # protects the prompt up to the end of the tools


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # the only tools that may be called; empty is all
    parallel: bool = True


class JsonFormat(Struct, frozen=True):
    schema: dict[str, Any] | None = None  # None is any object
    strict: bool = False  # a schema that cannot be enforced exactly is refused


class Conversation(Struct, frozen=True):
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()  # it never changes the prompt's tokens
    json_format: JsonFormat | None = None
    template_kwargs: dict[str, Any] = {}
    continues_last: bool = False  # the reply goes on from the last message, an assistant's


class Span(Struct, frozen=True):
    """The prompt tokens [start, stop) that hold one tool's or one message's own text."""

    kind: Literal["tool", "message"]
    index: int  # in the conversation's list
    start: int
    stop: int


class Rendered(Struct, frozen=True):
    token_ids: list[int]
    spans: list[Span] = []  # in the prompt's order; one that cannot be located is left out
    canonical: bool = False  # `canonical_tools` rewrote something
    dropped_reasoning: list[int] = []  # the messages whose reasoning the template left out


def join_blocks(texts: Iterable[str]) -> str:
    """The text blocks of one message as one text, in which `12` and `34` stay two values.

    A newline goes between two blocks, unless whitespace already separates them.
    """
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not pieces[-1][-1].isspace() and not text[0].isspace():
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
