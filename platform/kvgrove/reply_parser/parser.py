"""Splits a reply into reasoning, content and calls as it arrives.

The result does not depend on the pieces that the text comes in, so a streamed reply and a whole
one agree.
"""

from functools import cached_property

from msgspec.structs import replace

from kvgrove.reply_parser.calls import FENCE, HERMES_CLOSER, CallReader
from kvgrove.reply_parser.cursor import Cursor, Reading
from kvgrove.reply_parser.pieces import Piece, PieceWriter
from kvgrove.reply_parser.shape import CallFormat, ReplyShape

TOOL_RESPONSE = "<tool_response>"
_CALL_THEN_RESPONSE = tuple(HERMES_CLOSER + gap + TOOL_RESPONSE for gap in ("", "\n", "\n\n"))
# What models put around a call in place of their own format's markers.
_WRAPPERS = {FENCE: FENCE, "<function_call>": "</function_call>", "<tools>": "</tools>"}


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.in_reasoning = shape.reasoning == "open"
        self._shape = shape
        self._cursor = Cursor()
        self._writer = PieceWriter(shape, self._cursor)
        self._is_plain = False  # all further text is content, as it is
        self._reader = self._read()

    @cached_property
    def _calls(self) -> CallReader:
        return CallReader(self._shape, self._cursor, self._writer)

    @property
    def calls(self) -> int:
        return self._writer.calls

    @property
    def has_ended(self) -> bool:
        """Whether the reply is over, whatever the model would write next."""
        return self._writer.is_closed

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._writer.stop_string

    @property
    def missing_closer(self) -> str:
        """The text that would close the reasoning now. The model may have begun to write it."""
        closer, begun = self._shape.tags.closer, self._cursor.unread
        return closer.removeprefix(begun)

    def push(self, text: str) -> list[Piece]:
        if self._is_plain:
            self._cursor.position += len(text)
            return [Piece(self._cursor.position, "", text)] if text else []
        self._cursor.feed(text)
        next(self._reader, None)
        return self._writer.take()

    def finish(self, text: str, *, is_cut: bool) -> list[Piece]:
        """Push the last text. `is_cut` says that a token limit ended the reply."""
        pieces = self.push(text)
        self._cursor.ended = True
        self._cursor.is_cut = is_cut
        return pieces + self.push("")

    def _read(self) -> Reading[None]:
        shape, cursor = self._shape, self._cursor
        spaces = ""
        if shape.reasoning == "possible":
            spaces = yield from cursor.spaces()
            self.in_reasoning = yield from cursor.take(shape.tags.opener)
        if not self.in_reasoning:
            self._writer.add_content(spaces)
        elif (yield from self._read_reasoning()):
            yield from cursor.spaces()
        else:
            self._writer.close()
            return
        if shape.names:
            yield from self._read_content_and_calls()
        elif shape.stop or shape.turn_ends:
            yield from cursor.pass_rest(self._writer.add_content)
        else:
            self._writer.add_content(cursor.advance(len(cursor.unread)))
            self._is_plain = True
            return
        self._writer.close()

    def _read_reasoning(self) -> Reading[bool]:
        """True if an answer may follow. From a call on, it is held back until that is known."""
        shape, cursor = self._shape, self._cursor
        closer, add_reasoning = shape.tags.closer, self._writer.add_reasoning
        markers = (closer, shape.calls.opener) if shape.may_call_in_reasoning else (closer,)
        while (yield from cursor.pass_until(markers, add_reasoning)) == shape.calls.opener:
            held = [cursor.advance(len(shape.calls.opener)), (yield from cursor.spaces())]
            begins_call = yield from cursor.sees_any(("{", "[", FENCE))
            if begins_call or shape.calls is CallFormat.MISTRAL_ARGS:
                return (yield from self._read_reasoning_from_call(held))
            add_reasoning("".join(held))
        self.in_reasoning = not (yield from cursor.take(closer))
        return not self.in_reasoning

    def _read_reasoning_from_call(self, held: list[str]) -> Reading[bool]:
        """The call is a draft if an answer follows the reasoning. Otherwise it is the answer."""
        shape, cursor = self._shape, self._cursor
        closer = shape.tags.closer
        ends = shape.turn_ends + (_CALL_THEN_RESPONSE if shape.ends_at_tool_response else ())
        marker = yield from cursor.pass_until((closer, *ends), held.append)
        if marker == closer:
            cursor.advance(len(closer))
            self.in_reasoning = False
            yield from cursor.spaces()
            if (yield from cursor.peek()) or cursor.is_cut:
                self._writer.add_reasoning("".join(held))
                return True
        # The model may have gone on to take a call back, or may have been about to.
        must_end_with_call = marker == closer or (cursor.is_cut and not marker)
        self._take_calls_from_reasoning("".join(held), must_end_with_call)
        return False

    def _take_calls_from_reasoning(self, text: str, must_end_with_call: bool) -> None:
        """`text` is the end of reasoning that no answer follows."""
        shape = replace(
            self._shape, reasoning="absent", stop=(), turn_ends=(), calls_follow_text=True
        )
        pieces = ReplyParser(shape).finish(text, is_cut=False)
        is_whole = not self._cursor.is_cut or text.rstrip().endswith(HERMES_CLOSER)
        if must_end_with_call and not (pieces[-1].call and is_whole):
            self._writer.add_reasoning(text)
            return
        self._writer.add_reasoning("".join(piece.text for piece in pieces))
        for call in filter(None, (piece.call for piece in pieces)):
            if call.id:
                self._writer.open_call(call.name, call.arguments)
            else:
                self._writer.add_arguments(call.arguments)

    def _read_content_and_calls(self) -> Reading[None]:
        shape, cursor, add_content = self._shape, self._cursor, self._writer.add_content
        add_content((yield from cursor.spaces()))
        is_llama = shape.calls is CallFormat.LLAMA
        may_be_unmarked = not shape.continues and (is_llama or shape.calls_follow_text)
        if may_be_unmarked and not (yield from cursor.sees(shape.calls.opener)):
            is_native = is_llama and (not shape.calls_follow_text or (yield from cursor.sees('{"')))
            cursor.record()
            yield from self._calls.read_unmarked(HERMES_CLOSER, is_native=is_native)
            yield from self._finish_calls()
        if shape.calls_follow_text:
            yield from self._read_calls_among_content()
            return
        while (yield from cursor.sees(shape.calls.opener)):
            yield from self._read_marked_calls()
        yield from cursor.pass_rest(add_content)

    def _read_calls_among_content(self) -> Reading[None]:
        cursor, opener = self._cursor, self._shape.calls.opener
        in_code_block = False
        while marker := (
            yield from cursor.pass_until((opener, *_WRAPPERS), self._writer.add_content)
        ):
            if marker == opener:
                yield from self._read_marked_calls()
                continue
            cursor.record()
            cursor.advance(len(marker))
            is_call = False
            if not in_code_block:
                yield from self._calls.skip_language()
                is_call = yield from self._read_wrapped_calls(_WRAPPERS[marker])
            if marker == FENCE and not is_call:
                in_code_block = not in_code_block
            yield from self._finish_calls()

    def _read_wrapped_calls(self, closer: str) -> Reading[bool]:
        cursor, opener = self._cursor, self._shape.calls.opener
        if not (yield from cursor.sees(opener)):
            return (yield from self._calls.read_unmarked(closer))
        while (yield from cursor.take(opener)):
            if not (yield from self._calls.read_marked()):
                return False
            yield from cursor.spaces()
        yield from cursor.take_closer(closer)
        self._writer.drops_content = self._shape.enforced
        cursor.record()
        return True

    def _read_marked_calls(self) -> Reading[None]:
        self._cursor.record()
        self._cursor.advance(len(self._shape.calls.opener))
        if (yield from self._calls.read_marked()):
            self._writer.drops_content = self._shape.enforced
        yield from self._finish_calls()

    def _finish_calls(self) -> Reading[None]:
        """What was recorded is content. A result or turn that the model makes up ends the reply."""
        shape, cursor = self._shape, self._cursor
        text = cursor.recorded()
        self._writer.add_content(text)
        if text or not self.calls:
            return
        self._writer.add_content((yield from cursor.spaces()))
        ends = tuple(map(str.lstrip, shape.turn_ends))
        if shape.ends_at_tool_response:
            ends += (TOOL_RESPONSE,)
        if (yield from cursor.sees_any(ends)):
            self._writer.close()
