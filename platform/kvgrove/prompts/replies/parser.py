"""Splits a reply into reasoning, text and calls as it arrives. Where it is cut changes nothing."""

import re
import secrets
import string
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from kvgrove.prompts.replies.cursor import Cursor, Reading
from kvgrove.prompts.replies.formats import CallFormat, ReplyShape

# What was sent cannot be taken back, so a call waits until it has parsed or has grown this long.
HELD_ARGUMENT_CHARS = 256

_NAME = re.compile(r"[\w.:/-]*")
_ID_LETTERS = string.ascii_letters + string.digits
_ID_CHARS = 9  # Mistral's templates accept no other


class CallDelta(Struct, gc=False):
    """A piece of a tool call. Only a call's first piece has its id and name."""

    index: int  # among the choice's calls
    id: str
    name: str
    arguments: str


class Piece(Struct, gc=False):
    """One of the three."""

    reasoning: str = ""
    text: str = ""
    call: CallDelta | None = None


@dataclass(slots=True)
class _Call:
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    argument_chars: int = 0
    parsed: bool = False  # its arguments are a JSON object
    index: int | None = None  # once it has been announced


class _Trimmer:
    """Holds whitespace back until more text follows it."""

    def __init__(self) -> None:
        self.drops_leading = False
        self._begun = False
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if self.drops_leading and not self._begun:
            text = text.lstrip()
        if not (solid := text.rstrip()):
            self._held.append(text)
            return ""
        passed = self.release() + solid
        self._begun, self._held = True, [text[len(solid) :]]
        return passed

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.in_reasoning = shape.reasoning == "open"
        self.parsed_calls = 0
        self.broken_calls: set[int] = set()  # announced, and then given as text after all
        self._shape = shape
        self._cursor = Cursor()
        self._text = _Trimmer()
        self._announced_calls = 0
        self._is_cut = False
        self._pieces: list[Piece] = []
        self._reader = self._read()

    def push(self, text: str) -> list[Piece]:
        self._cursor.feed(text)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, text: str, *, is_cut: bool) -> list[Piece]:
        """The last text. A call that a token limit has cut stays a call."""
        self._cursor.ended, self._is_cut = True, is_cut
        return self.push(text)

    def _read(self) -> Reading[None]:
        shape, cursor = self._shape, self._cursor
        spaces = ""
        if shape.reasoning == "possible":
            spaces = yield from cursor.spaces()
            self.in_reasoning = yield from cursor.take(shape.tags.opener)
        if self.in_reasoning:
            yield from self._read_reasoning()
            yield from cursor.spaces()
        else:
            self._say(spaces)
        if shape.names:
            yield from self._read_calls_and_text()
        yield from cursor.pass_until(None, self._say)
        if not self._announced_calls and (held := self._text.release()):
            self._pieces.append(Piece(text=held))

    def _read_reasoning(self) -> Reading[None]:
        trimmer, closer = _Trimmer(), self._shape.tags.closer
        trimmer.drops_leading = not self._shape.continues

        def think(text: str) -> None:
            if text := trimmer.push(text):
                self._pieces.append(Piece(reasoning=text))

        yield from self._cursor.pass_until(closer, think)
        self.in_reasoning = not (yield from self._cursor.take(closer))

    def _read_calls_and_text(self) -> Reading[None]:
        shape, cursor = self._shape, self._cursor
        self._say((yield from cursor.spaces()))
        if shape.calls is CallFormat.LLAMA and not shape.continues:
            yield from self._read_bare_calls()
        while (yield from self._reaches_opener()):
            cursor.record()
            yield from cursor.take(shape.calls.opener)
            yield from cursor.spaces()
            if shape.calls is CallFormat.MISTRAL_ARRAY:
                yield from cursor.take("[")
                yield from self._read_objects(",", "]")
            elif shape.calls is CallFormat.MISTRAL_ARGS:
                yield from self._read_named_call()
            elif shape.calls is CallFormat.LLAMA:
                yield from self._read_objects(";", "")
            else:
                yield from self._read_objects("", "</tool_call>")
            self._say(cursor.recorded())

    def _reaches_opener(self) -> Reading[bool]:
        opener = self._shape.calls.opener
        if self._shape.calls_follow_text:
            return (yield from self._cursor.pass_until(opener, self._say))
        self._say((yield from self._cursor.spaces()))
        return (yield from self._cursor.sees(opener))

    def _read_bare_calls(self) -> Reading[None]:
        self._cursor.record()
        yield from self._read_objects(";", "")
        self._say(self._cursor.recorded())

    def _read_objects(self, separator: str, closer: str) -> Reading[None]:
        """What is still recorded afterwards was no call."""
        cursor = self._cursor
        while (yield from self._read_object()):
            yield from cursor.spaces()
            goes_on = bool(separator) and (yield from cursor.take(separator))
            if not goes_on and not (yield from cursor.sees(self._shape.calls.opener)):
                # A reply may end inside the closer.
                for character in closer:
                    if not (yield from cursor.take(character)):
                        break
            cursor.record()
            if not goes_on:
                return

    def _read_object(self) -> Reading[bool]:
        """A call's keys may come in any order. True if it was a call."""
        cursor, call = self._cursor, _Call()
        yield from cursor.spaces()
        is_open = yield from cursor.take("{")
        while is_open and isinstance(key := (yield from self._read_value()), str):
            if not (yield from cursor.take(":")):
                break
            if key in ("arguments", "parameters") and not call.arguments:
                yield from self._read_arguments(call)
                if not call.parsed:
                    break
            elif key == "name" and not call.name:
                name = yield from self._read_value()
                if not isinstance(name, str) or not self._may_call(name):
                    break
                call.name = name
            elif key in ("id", "type"):
                yield from self._read_value()
            else:
                break
            yield from cursor.spaces()
            if not (yield from cursor.take(",")):
                is_closed = yield from cursor.take("}")
                # Without a marker, `{"name": "f"}` may well be an answer.
                if is_closed and not call.arguments and self._shape.calls is not CallFormat.LLAMA:
                    call.arguments, call.parsed = ["{}"], True
                break
        return self._conclude(call)

    def _read_named_call(self) -> Reading[None]:
        cursor = self._cursor
        call = _Call((yield from cursor.run(_NAME)))
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(_NAME)
        yield from cursor.spaces()
        if self._may_call(call.name):
            yield from cursor.take("[ARGS]")
            yield from self._read_arguments(call)
            self._conclude(call)

    def _read_value(self) -> Reading[object]:
        parts: list[str] = []
        yield from self._cursor.spaces()
        yield from self._cursor.pass_json(parts.append)
        yield from self._cursor.spaces()
        try:
            return msgspec.json.decode("".join(parts))
        except (msgspec.DecodeError, RecursionError):
            return None

    def _read_arguments(self, call: _Call) -> Reading[None]:
        def add(text: str) -> None:
            if not text:
                return
            call.arguments.append(text)
            call.argument_chars += len(text)
            if call.index is not None:
                self._pieces.append(Piece(call=CallDelta(call.index, "", "", text)))
            elif call.name and (self._shape.enforced or call.argument_chars > HELD_ARGUMENT_CHARS):
                self._announce(call)

        yield from self._cursor.spaces()
        first = yield from self._cursor.peek()
        if first == "{":
            is_closed = yield from self._cursor.pass_json(add)
            call.parsed = is_closed and _is_object("".join(call.arguments))
            if not is_closed and self._is_cut and not (yield from self._cursor.peek()):
                call.parsed = True
        elif first == '"':
            # Some models write the arguments as a string of JSON, as the API does.
            inner = yield from self._read_value()
            if isinstance(inner, str) and _is_object(inner):
                call.arguments, call.parsed = [inner], True

    def _may_call(self, name: str) -> bool:
        return name in self._shape.names and (self._shape.parallel or not self._announced_calls)

    def _conclude(self, call: _Call) -> bool:
        if not (call.name and call.parsed):
            if call.index is not None:
                self.broken_calls.add(call.index)
            return False
        if call.index is None:
            self._announce(call)
        self.parsed_calls += 1
        self._cursor.record()
        return True

    def _announce(self, call: _Call) -> None:
        call.index = self._announced_calls
        self._announced_calls += 1
        self._text.release()
        self._text.drops_leading = True
        call_id = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_CHARS))
        first = CallDelta(call.index, call_id, call.name, "".join(call.arguments))
        self._pieces.append(Piece(call=first))

    def _say(self, text: str) -> None:
        if self._shape.enforced and self.parsed_calls:
            return  # a grammar allows only a stump of text here
        if text := self._text.push(text) if self._shape.names else text:
            self._pieces.append(Piece(text=text))


def _is_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
