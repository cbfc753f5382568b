"""Splits a reply into reasoning, content and calls as it arrives.

The result does not depend on the pieces that the text comes in, so a streamed reply and a whole
one agree.
"""

import re
from functools import cached_property

from msgspec.structs import replace

from kvgrove.reply_parser.calls import FENCE, HERMES_CLOSER, CallReader
from kvgrove.reply_parser.cursor import Cursor, Reading
from kvgrove.reply_parser.formats import marker_of
from kvgrove.reply_parser.pieces import Piece, PieceWriter
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.table import THINK

TOOL_RESPONSE = "<tool_response>"
# What models put around a call in place of their own format's markers.
_WRAPPERS = {FENCE: FENCE, "<function_call>": "</function_call>", "<tools>": "</tools>"}
_HEADER_CHARS = 400
_JSON_INITIALS = tuple('{["')
_RECIPIENT = re.compile(r"to=(?!assistant\b)([\w.:/-]+)")
_UNFINISHED_HEADER = re.compile(r".*<\|\w+\|>\w*\s*")


class ReplyParser:
    """The streaming parser of one reply."""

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
    def _call_closer(self) -> str:
        return self._shape.calls.closer.strip() or HERMES_CLOSER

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
        shape, tags, cursor = self._shape, self._shape.tags, self._cursor
        if tags.has_channels:
            yield from self._read_messages()
            self._writer.close()
            return
        spaces = ""
        if shape.reasoning == "possible":
            spaces = yield from cursor.spaces()
            self.in_reasoning = yield from cursor.take(tags.opener)
            # Some models begin with the closer alone when they skip reasoning.
            if not self.in_reasoning and (yield from cursor.take(tags.closer)):
                yield from cursor.spaces()
                spaces = ""
        has_reasoned = self.in_reasoning
        if not has_reasoned:
            self._writer.add_content(spaces)
        elif (yield from self._read_reasoning()):
            yield from cursor.spaces()
        else:
            self._writer.close()
            return
        # An answer that no reasoning precedes may well begin with an XML tag of its own.
        if tags.answer_closers and (has_reasoned or tags.answer_opener.startswith("<|")):
            yield from self._read_enclosed_answer()
        elif shape.names or shape.stop or shape.turn_ends:
            yield from self._read_answer(())
        else:
            self._writer.add_content(cursor.advance(len(cursor.unread)))
            self._is_plain = True
            return
        self._writer.close()

    def _read_enclosed_answer(self) -> Reading[None]:
        """A closer counts only at the answer's end, where calls may follow it."""
        cursor, closers = self._cursor, self._shape.tags.answer_closers
        yield from cursor.take(self._shape.tags.answer_opener)
        while closer := (yield from self._read_answer(closers)):
            if (yield from cursor.is_followed_by(closer, (*closers, self._shape.calls.opener))):
                self._writer.end_content()
                cursor.advance(len(closer))
                yield from cursor.spaces()
            else:
                self._writer.add_content(cursor.advance(len(closer)))

    def _read_messages(self) -> Reading[None]:
        """Read a reply in a format with channels. Each message's header says what it holds."""
        shape, cursor = self._shape, self._cursor
        if self.in_reasoning:
            yield from self._read_reasoning_message()
        elif shape.continues:
            yield from self._read_answer_message()
        while (yield from cursor.peek()):
            header, text = yield from self._read_header()
            recipient = _RECIPIENT.search(header) if shape.calls.has_name_in_header else None
            if recipient and self._is_tool(recipient[1]) and not text:
                cursor.record()
                if (yield from self._calls.read_addressed(recipient[1])):
                    self._writer.drops_content = shape.enforced
                yield from self._finish_calls()
            elif recipient or re.search(shape.tags.reasoning_header, header):
                # A message to one of the model's built-in tools is no answer either.
                self._writer.add_reasoning("\n" + text)
                yield from self._read_reasoning_message()
                continue
            self._writer.add_content(text)
            yield from self._read_answer_message()

    def _is_tool(self, recipient: str) -> bool:
        names = self._shape.names
        return recipient in names or (bool(names) and recipient.startswith("functions."))

    def _read_header(self) -> Reading[tuple[str, str]]:
        """A message's header, and the start of its body if the header has no proper end."""
        shape, tags, cursor = self._shape, self._shape.tags, self._cursor
        spaces = yield from cursor.spaces()
        starts = ("<|", "to=", *(shape.names if "{name}" in shape.calls.headers else ()))
        if not (yield from cursor.sees_any(starts)):
            return "", spaces
        yield from cursor.take(tags.message_start)
        header = ""
        while len(header) < _HEADER_CHARS and (yield from cursor.peek()) not in ("", "\n"):
            if end := (yield from cursor.sees_any(tags.header_ends)):
                return header + cursor.advance(len(end)), ""
            if not shape.calls.has_name_in_header and (yield from cursor.sees(shape.calls.opener)):
                return header, ""
            if (yield from cursor.sees(tags.closer)):
                break
            header += cursor.advance(1)
        if cursor.is_cut:
            return "", ""
        found = _UNFINISHED_HEADER.match(header)
        return (found[0], header[found.end() :]) if found else ("", header)

    def _read_reasoning_message(self) -> Reading[None]:
        cursor, tags = self._cursor, self._shape.tags
        self.in_reasoning = True
        end = yield from cursor.pass_until(
            (tags.closer, tags.message_start), self._writer.add_reasoning
        )
        self.in_reasoning = not end
        yield from cursor.take(tags.closer)

    def _read_answer_message(self) -> Reading[None]:
        shape, tags = self._shape, self._shape.tags
        ends = tuple(filter(None, (tags.closer, shape.calls.end_token, tags.message_start)))
        if not shape.calls_follow_text and (yield from self._cursor.sees_any(_JSON_INITIALS)):
            ends = ()  # a string in the JSON may spell one
        end = yield from self._read_answer(ends)
        if end:
            self._writer.end_content()
        if end != tags.message_start:
            self._cursor.advance(len(end))

    def _read_reasoning(self) -> Reading[bool]:
        """True if an answer may follow. From a call on, it is held back until that is known."""
        shape, form, cursor = self._shape, self._shape.calls, self._cursor
        closer, add_reasoning = shape.tags.closer, self._writer.add_reasoning
        markers = (closer, form.opener) if shape.may_call_in_reasoning else (closer,)
        while (yield from cursor.pass_until(markers, add_reasoning)) == form.opener:
            held = [cursor.advance(len(form.opener)), (yield from cursor.spaces())]
            head = marker_of(form.head)
            if not head or (yield from cursor.sees_any(("{", "[", FENCE, head))):
                return (yield from self._read_reasoning_from_call(held))
            add_reasoning("".join(held))
        self.in_reasoning = not (yield from cursor.take(closer))
        return not self.in_reasoning

    def _read_reasoning_from_call(self, held: list[str]) -> Reading[bool]:
        """The call is a draft if an answer follows the reasoning. Otherwise it is the answer."""
        shape, cursor = self._shape, self._cursor
        closer = shape.tags.closer
        ends = shape.turn_ends
        if shape.ends_at_tool_response:
            ends += tuple(self._call_closer + gap + TOOL_RESPONSE for gap in ("", "\n", "\n\n"))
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
            self._shape,
            tags=THINK,
            reasoning="absent",
            stop=(),
            turn_ends=(),
            calls_follow_text=True,
        )
        pieces = ReplyParser(shape).finish(text, is_cut=False)
        is_whole = not self._cursor.is_cut or text.rstrip().endswith(self._call_closer)
        if must_end_with_call and not (pieces[-1].call and is_whole):
            self._writer.add_reasoning(text)
            return
        self._writer.add_reasoning("".join(piece.text for piece in pieces))
        for call in filter(None, (piece.call for piece in pieces)):
            if call.id:
                self._writer.open_call(call.name, call.arguments)
            else:
                self._writer.add_arguments(call.arguments)

    def _read_answer(self, ends: tuple[str, ...]) -> Reading[str]:
        """Read content and calls up to the first of `ends`. Returns it unread, or "" at the end."""
        shape, form, cursor = self._shape, self._shape.calls, self._cursor
        add_content = self._writer.add_content
        if not shape.names:
            return (yield from cursor.pass_until(ends, add_content))
        add_content((yield from cursor.spaces()))
        may_be_unmarked = not shape.continues and (form.is_bare or shape.calls_follow_text)
        if shape.tags.has_channels:
            may_be_unmarked = False  # the message's header says what it is
        if may_be_unmarked and not (yield from cursor.sees_any((form.opener, *ends))):
            is_native = form.is_bare and (
                not shape.calls_follow_text or (yield from cursor.sees('{"'))
            )
            cursor.record()
            yield from self._calls.read_unmarked(HERMES_CLOSER, is_native=is_native)
            yield from self._finish_calls()
        if shape.calls_follow_text:
            return (yield from self._read_calls_among_content(ends))
        while not form.has_name_in_header and (yield from cursor.sees(form.opener)):
            yield from self._read_marked_calls()
        return (yield from cursor.pass_until(ends, add_content))

    def _read_calls_among_content(self, ends: tuple[str, ...]) -> Reading[str]:
        cursor, form = self._cursor, self._shape.calls
        opener = "" if form.has_name_in_header else form.opener
        # A head that is a tag shows a call even if the model forgets the opener.
        head = marker_of(form.head) if form.head.startswith("<") else ""
        wrappers = () if self._shape.tags.has_channels else _WRAPPERS
        markers = tuple(filter(None, (*ends, opener, head, *wrappers)))
        in_code_block = False
        while marker := (yield from cursor.pass_until(markers, self._writer.add_content)):
            if marker in ends:
                return marker
            if marker == opener:
                yield from self._read_marked_calls()
                continue
            cursor.record()
            if marker == head and not in_code_block:
                yield from self._calls.read_without_opener()
                yield from self._finish_calls()
                continue
            cursor.advance(len(marker))
            is_call = False
            if not in_code_block:
                yield from self._calls.skip_language()
                is_call = yield from self._read_wrapped_calls(_WRAPPERS[marker])
            if marker == FENCE and not is_call:
                in_code_block = not in_code_block
            yield from self._finish_calls()
        return ""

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
