"""Reads text that arrives in pieces as if it were all there.

A reading method is a generator, which yields when it needs more text. No method looks further
ahead than the length of a marker, so reading is linear in time and blind to the cuts.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[-+.0-9A-Za-z]*")
_BETWEEN_STRINGS = re.compile(r"[-+.0-9A-Za-z,: \t\r\n]*")


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def record(self) -> None:
        """Keep what is read from here on."""
        self._recorded = []

    def recorded(self) -> str:
        """What was read since `record`, which this ends."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self._advance(self._at + len(literal))
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters."""
        parts: list[str] = []
        yield from self._pass_run(characters, parts.append)
        return "".join(parts)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def pass_until(self, marker: str | None, sink: Sink) -> Reading[bool]:
        """Hand on all that comes before `marker`, and stop at it. False if it never comes."""
        while True:
            stop = len(self._text)
            if marker is not None:
                if (at := self._text.find(marker, self._at)) >= 0:
                    sink(self._advance(at))
                    return True
                at = self._text.rfind(marker[0], max(self._at, stop - len(marker) + 1))
                if at >= 0 and not self.ended and marker.startswith(self._text[at:]):
                    stop = at
            sink(self._advance(stop))
            if self.ended:
                return False
            yield

    def pass_json(self, sink: Sink) -> Reading[bool]:
        """Hand on one JSON value. True if its quotes and brackets close; it may still be wrong."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._pass_run(_SCALAR, sink)
            return True
        depth = 0
        while (character := (yield from self.peek())) in ('"', "{", "[", "}", "]"):
            sink(self._advance(self._at + 1))
            if character != '"':
                depth += 1 if character in "{[" else -1
            elif not (yield from self._pass_string(sink)):
                return False
            if not depth:
                return True
            yield from self._pass_run(_BETWEEN_STRINGS, sink)
        return False

    def _pass_string(self, sink: Sink) -> Reading[bool]:
        while True:
            yield from self._pass_run(_IN_STRING, sink)
            if not (character := (yield from self.peek())):
                return False
            sink(self._advance(self._at + 1))
            if character == '"':
                return True
            if (yield from self.peek()):
                sink(self._advance(self._at + 1))

    def _pass_run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            found = characters.match(self._text, self._at)
            assert found is not None
            sink(self._advance(found.end()))
            if self._at < len(self._text):
                return

    def _advance(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        if self._recorded is not None:
            self._recorded.append(text)
        return text
