"""Tells the engine when a chat reply has ended by its text, at little cost for each token."""

from kvgrove.reply_parser.parser import TOOL_RESPONSE, ReplyParser
from kvgrove.reply_parser.pieces import Piece
from kvgrove.reply_parser.shape import ReplyShape

# The parser never falls further behind, so catching up cannot hold up a step.
_BATCH_CHARS = 256


class ReplyWatcher:
    """Parses in batches until the text holds a string that could end the reply, then by token.

    Under a thinking budget it parses by token from the start.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self.parser = ReplyParser(shape)
        self._has_tools = bool(shape.names)
        self._endings = (*shape.stop, *map(str.lstrip, shape.turn_ends), TOOL_RESPONSE)
        self._last_characters = frozenset(ending[-1] for ending in self._endings)
        self._longest_chars = max(map(len, self._endings))
        self._parses_by_token = shape.thinking_token_budget is not None
        self._parsed_tail = ""
        self._unparsed = ""
        self._first_tool = ""

    def defer(self, text: str) -> bool:
        """Take a token's text if it cannot end the reply and no batch is due. False otherwise."""
        unparsed = self._unparsed + text
        if self._parses_by_token or len(unparsed) >= _BATCH_CHARS:
            return False
        if not self._last_characters.isdisjoint(text):
            return False
        self._unparsed = unparsed
        return True

    def push(self, text: str) -> bool:
        """Take a token's text, and return whether the reply has ended."""
        if self._parses_by_token:
            self._parse(text)
            return self.parser.has_ended
        self._unparsed += text
        if not self._last_characters.isdisjoint(text):
            recent = self._parsed_tail + self._unparsed
            self._parses_by_token = any(ending in recent for ending in self._endings)
        if not self._parses_by_token and len(self._unparsed) < _BATCH_CHARS:
            return False
        self._parse(self._unparsed)
        self._parsed_tail = (self._parsed_tail + self._unparsed)[-self._longest_chars :]
        self._unparsed = ""
        return self.parser.has_ended

    def first_tool(self) -> str:
        """The name of the first tool that the reply called, if any. Ask once the reply is over."""
        if self._has_tools and not (self._first_tool or self.parser.has_ended):
            self._note_calls(self.parser.finish(self._unparsed, is_cut=False))
        return self._first_tool

    def _parse(self, text: str) -> None:
        self._note_calls(self.parser.push(text))

    def _note_calls(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.call is not None and not self._first_tool:
                self._first_tool = piece.call.name
