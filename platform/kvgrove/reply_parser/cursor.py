"""Reads text that arrives in pieces as if it were all there.

A reading method is a generator, which yields when it needs more text. Callers look only a bounded
distance ahead, so reading takes linear time, and its result does not depend on the pieces.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_LONGEST_GAP_CHARS = 16
_EVERYTHING = re.compile(r".*", re.DOTALL)


class Cursor:
    """A position in text of which the rest may still be on its way."""

    def __init__(self) -> None:
        self.position = 0  # how many characters have been read
        self.ended = False  # no more text will come
        self.is_cut = False  # a token limit ended it, and reading has needed text past that end
        self._text = ""
        self._at = 0
        self._recorded: list[str] | None = None

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def record(self) -> None:
        """Keep what is read from here on."""
        self._recorded = []

    def recorded(self) -> str:
        """What was read since `record`. Recording stops."""
        text = "".join(self._recorded or ())
        self._recorded = None
        return text

    def peek(self, offset: int = 0) -> Reading[str]:
        """The character `offset` places ahead, or "" past the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def ahead(self, count: int) -> Reading[str]:
        """The next `count` characters, or fewer at the end."""
        yield from self.peek(count - 1)
        return self._text[self._at : self._at + count]

    def sees(self, literal: str, offset: int = 0) -> Reading[bool]:
        while True:
            start = self._at + offset
            ahead = self._text[start : start + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def sees_any(self, literals: tuple[str, ...], offset: int = 0) -> Reading[str]:
        """The first of the literals that comes next, or ""."""
        for literal in literals:
            if (yield from self.sees(literal, offset)):
                return literal
        return ""

    def is_followed_by(self, marker: str, literals: tuple[str, ...]) -> Reading[bool]:
        """Whether one of the literals, or the end, comes after the marker that is next.

        A little whitespace may stand between them.
        """
        for offset in range(len(marker), len(marker) + _LONGEST_GAP_CHARS):
            character = yield from self.peek(offset)
            if not character.isspace():
                return not character or bool((yield from self.sees_any(literals, offset)))
        return False

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.advance(len(literal))
        return found

    def take_closer(self, closer: str) -> Reading[None]:
        """Skip a closing marker, or the part of one that the text ends with."""
        if not (yield from self.take(closer)):
            rest = self._text[self._at : self._at + len(closer)]
            if closer.startswith(rest):
                self.advance(len(rest))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of a class of characters."""
        parts: list[str] = []
        yield from self.pass_run(characters, parts.append)
        return "".join(parts)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def pass_run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Hand on the longest run of a class of characters, as it arrives."""
        while True:
            found = characters.match(self._text, self._at)
            assert found is not None
            if found.end() > self._at:
                sink(self.advance(found.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def pass_rest(self, sink: Sink) -> Reading[None]:
        return self.pass_run(_EVERYTHING, sink)

    def pass_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Hand on all that comes before the first marker. Returns it unread, or "" at the end."""
        if not markers:
            yield from self.pass_rest(sink)
            return ""
        initials = re.escape("".join(marker[0] for marker in markers))
        plain = re.compile(f"[^{initials}]*")
        while True:
            yield from self.pass_run(plain, sink)
            if not (yield from self.peek()):
                return ""
            if marker := (yield from self.sees_any(markers)):
                return marker
            sink(self.advance(1))

    def advance(self, count: int) -> str:
        """Read characters that have been seen."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.position += len(text)
        if self._recorded is not None:
            self._recorded.append(text)
        return text
