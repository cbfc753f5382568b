"""The pieces that a reply is split into, and the writer that makes them."""

import secrets
import string

from msgspec import Struct

from kvgrove.reply_parser.cursor import Cursor
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.stops import StopMatcher

_ID_LETTERS = string.ascii_letters + string.digits
_ID_CHARS = 9  # Mistral's templates accept no other


class CallDelta(Struct, gc=False):
    """A piece of a tool call. Only a call's first piece has its id and name."""

    index: int  # among the choice's calls
    id: str
    name: str
    arguments: str


class Piece(Struct, gc=False):
    """Some reasoning, some content or a part of a call."""

    end: int  # where it ends in the model's text, in characters
    reasoning: str = ""
    text: str = ""
    call: CallDelta | None = None


class _Trimmer:
    """Holds whitespace back until more text follows it."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if not (solid := text.rstrip()):
            self._held.append(text)
            return ""
        passed = self.release() + solid if self._held else solid
        if len(solid) < len(text):
            self._held.append(text[len(solid) :])
        return passed

    def release(self) -> str:
        held = "".join(self._held)
        self._held = []
        return held


class PieceWriter:
    """Collects a reply's pieces. It trims around reasoning and calls, and applies stop strings.

    Text that is given to it must end at the cursor's position.
    """

    def __init__(self, shape: ReplyShape, cursor: Cursor) -> None:
        self.calls = 0
        self.is_closed = False  # all further text is dropped
        self.drops_content = False  # after its calls, a grammar allows only a stump of text
        self._cursor = cursor
        self._pieces: list[Piece] = []
        self._stops = StopMatcher(shape.stop + shape.turn_ends)
        self._client_stops = shape.stop
        self._reasoning = _Trimmer()
        self._has_reasoning = shape.continues
        self._content = _Trimmer() if shape.names else None
        self._has_content = False
        self._content_end: int | None = None  # of what has been written since the last call

    @property
    def stop_string(self) -> str | None:
        return self._stops.match if self._stops.match in self._client_stops else None

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def add_reasoning(self, text: str) -> None:
        if not self._has_reasoning:
            text = text.lstrip()
        if text := self._reasoning.push(text):
            self._has_reasoning = True
            self._pieces.append(Piece(self._cursor.position, reasoning=text))

    def add_content(self, text: str) -> None:
        if self.calls and not self._has_content:
            text = text.lstrip()
        if not text or self.is_closed or self.drops_content:
            return
        if self._content_end is None:
            self._content_end = self._cursor.position - len(text)
        if self._content is not None:
            text = self._content.push(text)
        self._write_content(self._stops.push(text))

    def end_content(self) -> None:
        """Write the content that was held back, since markers that are no content come next."""
        if self._content is not None:
            self._write_content(self._stops.push(self._content.release()))
        self._write_content(self._stops.flush())
        self._content_end = None

    def open_call(self, name: str, arguments: str) -> None:
        if self.is_closed:
            return
        if self._content is not None:
            self._content.release()
        self._write_content(self._stops.flush())
        self._content_end = None
        call_id = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_CHARS))
        call = CallDelta(self.calls, call_id, name, arguments)
        self._pieces.append(Piece(self._cursor.position, call=call))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if not self.is_closed:
            call = CallDelta(self.calls - 1, "", "", text)
            self._pieces.append(Piece(self._cursor.position, call=call))

    def close(self) -> None:
        """Write the content that was held back."""
        if self._content is not None and not self.calls:
            self._write_content(self._stops.push(self._content.release()))
        self._write_content(self._stops.flush())
        self.is_closed = True

    def _write_content(self, text: str) -> None:
        if text:
            assert self._content_end is not None
            self._has_content = True
            self._content_end += len(text)
            self._pieces.append(Piece(self._content_end, text=text))
        if self._stops.match is not None:
            self.is_closed = True
