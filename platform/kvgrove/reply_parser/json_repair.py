"""Turns the nearly right JSON that models write into JSON, as it arrives.

Valid JSON passes through unchanged. What has been passed on is always the start of a valid value,
so arguments can be streamed before their end is known.
"""

import json
import re

from kvgrove.reply_parser.cursor import Cursor, Reading, Sink

# The key that holds what could not be repaired.
MALFORMED_KEY = "_malformed"

_QUOTES = ('"', "'")
_CLOSERS = {"{": "}", "[": "]"}
_JSON_SPACES = (" ", "\t", "\r", "\n")
_SPACES = re.compile(r"[ \t\r\n]*")
_REST_OF_LINE = re.compile(r"[^\n]*")
_WORD = re.compile(r"[-+.$\w]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LITERALS = {"true": "true", "false": "false", "null": "null"}
_LITERALS |= {"True": "true", "False": "false", "None": "null"}
_PLAIN_CHARACTERS = re.compile(r"""[^"'\\<\x00-\x1f]*""")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-f]{4}", re.IGNORECASE)
_SURROGATE = re.compile(r"\\ud[89a-f]..", re.IGNORECASE)
_SURROGATE_PAIR = re.compile(r"\\ud[89ab]..\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
_LOOKAHEAD_CHARS = 64


class JsonRepair:
    """Reads one value, and passes it on as valid JSON."""

    def __init__(
        self, cursor: Cursor, sink: Sink, end_markers: tuple[str, ...] = (), raw_quote: str = ""
    ) -> None:
        """`end_markers` are what follows the value if the model forgets its last brackets.

        `raw_quote` is the format's own quotation mark, between which nothing is escaped.
        """
        self._raw_quote = raw_quote
        self._cursor = cursor
        self._sink = sink
        self._end_markers = end_markers
        self._closers: list[str] = []  # of the open containers, outermost first
        self._held: list[str] = []  # a comma, a key and spaces wait here for their value
        self._has_members = False  # the outermost container does
        self._last_key = ""  # of the outermost object, as JSON
        self._in_string = False

    def read(self) -> Reading[bool]:
        """False if the text is beyond repair, or ends too early. Reading stops at that place."""
        while True:
            depth = len(self._closers)
            if not (yield from self._begin_value()):
                return False
            if not (yield from self._reach_next_value(is_first=len(self._closers) > depth)):
                return False
            if not self._closers:
                return True

    def flush(self) -> None:
        """After a token limit: pass on the rest as it stands."""
        self._emit("")

    def abandon(self) -> str:
        """Close whatever is open. Returns the text that was read and not passed on."""
        if closers := '"' * self._in_string + "".join(reversed(self._closers)):
            self._sink(closers)
        return "".join(self._held)

    def close_malformed(self) -> Reading[None]:
        """After a failure: close the object, and spoil the member that was being read.

        What was sent cannot be taken back, and a client would run half a value. So the member is
        written once more, as an object that holds the text up to the end marker.
        """
        yield from self._cursor.pass_until(self._end_markers, self._held.append)
        rest = json.dumps("".join(self._held).strip(), ensure_ascii=False)
        quote = '"' if self._in_string else ""
        inner_closers = "".join(reversed(self._closers[1:]))
        comma = ", " if self._has_members else ""
        member = f'"{MALFORMED_KEY}": {rest}'
        if self._last_key:
            member = f"{self._last_key}: {{{member}}}"
        self._sink(f"{quote}{inner_closers}{comma}{member}}}")

    def _begin_value(self) -> Reading[bool]:
        """Read a scalar, or a container's opening bracket."""
        cursor = self._cursor
        yield from self._hold_spaces()
        first = yield from cursor.peek()
        if first in _CLOSERS:
            self._emit_value(cursor.advance(1))
            self._closers.append(_CLOSERS[first])
            return True
        if (yield from self._sees_string()):
            self._emit_value("")
            self._in_string = True
            self._in_string = not (yield from self._pass_string(self._sink, is_key=False))
            return not self._in_string
        word = yield from cursor.run(_WORD)
        if word not in _LITERALS and not _NUMBER.fullmatch(word):
            self._held.append(word)
            return False
        self._emit_value(_LITERALS.get(word, word))
        return True

    def _reach_next_value(self, is_first: bool) -> Reading[bool]:
        """Close the containers that end here, then read a comma and a key where they are due."""
        cursor = self._cursor
        while self._closers:
            yield from self._hold_spaces()
            comma_at = len(self._held)
            has_comma = not is_first and (yield from cursor.take(","))
            yield from self._hold_spaces()
            if (yield from cursor.take(self._closers[-1])) or (
                not (is_first or has_comma) and (yield from self._lacks_closer())
            ):
                self._emit(self._closers.pop())
                is_first = False
                continue
            if not is_first:
                if not has_comma and (yield from cursor.peek()) not in (*_QUOTES, "{"):
                    return False
                self._held.insert(comma_at, ",")
            return self._closers[-1] == "]" or (yield from self._hold_key())
        return True

    def _lacks_closer(self) -> Reading[bool]:
        if not (yield from self._cursor.peek()):
            return not self._cursor.is_cut
        return bool((yield from self._cursor.sees_any(("}", "]", *self._end_markers))))

    def read_key(self) -> Reading[str | None]:
        """Read a key and its colon, in place of a value."""
        if not (yield from self._hold_key()):
            return None
        key: str = json.loads("".join(self._held).removesuffix(":"))
        return key

    def _hold_key(self) -> Reading[bool]:
        key_at = len(self._held)
        if (yield from self._sees_string()):
            if not (yield from self._pass_string(self._held.append, is_key=True)):
                return False
        elif word := (yield from self._cursor.run(_BARE_KEY if self._raw_quote else _WORD)):
            self._held.append(json.dumps(word.rstrip(), ensure_ascii=False))
        else:
            return False
        key = "".join(self._held[key_at:])
        yield from self._hold_spaces()
        if has_colon := (yield from self._cursor.take(":")):
            self._held.append(":")
            if len(self._closers) == 1:
                self._last_key = key
        return has_colon

    def _hold_spaces(self) -> Reading[None]:
        """Comments are dropped."""
        cursor = self._cursor
        while True:
            yield from cursor.pass_run(_SPACES, self._held.append)
            if (yield from cursor.take("//")):
                yield from cursor.run(_REST_OF_LINE)
            elif (yield from cursor.take("/*")):
                yield from cursor.pass_until(("*/",), lambda _: None)
                yield from cursor.take("*/")
            else:
                return

    def _sees_string(self) -> Reading[bool]:
        if (yield from self._cursor.peek()) in _QUOTES:
            return True
        return bool(self._raw_quote) and (yield from self._cursor.sees(self._raw_quote))

    def _pass_raw_string(self, sink: Sink) -> Reading[bool]:
        sink('"')
        yield from self._cursor.pass_until(
            (self._raw_quote,), lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])
        )
        if is_closed := (yield from self._cursor.take(self._raw_quote)):
            sink('"')
        return is_closed

    def _pass_string(self, sink: Sink, is_key: bool) -> Reading[bool]:
        """Quotes that the model did not escape come in pairs, so the second of two never closes."""
        cursor = self._cursor
        if self._raw_quote and (yield from cursor.take(self._raw_quote)):
            return (yield from self._pass_raw_string(sink))
        quote = cursor.advance(1)
        inner_quotes = 0
        sink('"')
        while True:
            yield from cursor.pass_run(_PLAIN_CHARACTERS, sink)
            character = yield from cursor.peek()
            if not character or (inner_quotes and (yield from cursor.sees_any(self._end_markers))):
                return False
            if character == "\\":
                sink((yield from self._read_escape()))
                continue
            cursor.advance(1)
            if character == quote:
                may_close = quote == "'" or inner_quotes % 2 == 0
                if is_key or (may_close and (yield from self._value_may_end())):
                    sink('"')
                    return True
                inner_quotes += 1
            sink(json.dumps(character)[1:-1])

    def _value_may_end(self) -> Reading[bool]:
        """Whether what comes next can follow a value."""
        for offset in range(_LOOKAHEAD_CHARS):
            character = yield from self._cursor.peek(offset)
            if character in ("", ",", "}", "]") or (offset and character in (*_QUOTES, "/")):
                return True
            if character not in _JSON_SPACES:
                return bool((yield from self._cursor.sees_any(self._end_markers, offset)))
        return True

    def _read_escape(self) -> Reading[str]:
        """A backslash that begins no escape stands for itself, as in a path or a pattern."""
        cursor = self._cursor
        escaped = yield from cursor.peek(1)
        if escaped in ('"', "\\", "/", "b", "f", "n", "r", "t"):
            return cursor.advance(2)
        if escaped == "'":
            return cursor.advance(2)[1]
        if escaped != "u" or not _UNICODE_ESCAPE.fullmatch(code := (yield from cursor.ahead(6))):
            return cursor.advance(1) * 2
        if not _SURROGATE.fullmatch(code):
            return cursor.advance(6)
        if _SURROGATE_PAIR.fullmatch((yield from cursor.ahead(12))):
            return cursor.advance(12)
        cursor.advance(6)
        return "\\ufffd"

    def _emit_value(self, text: str) -> None:
        self._has_members |= bool(self._closers)
        self._emit(text)

    def _emit(self, text: str) -> None:
        self._sink("".join(self._held) + text)
        self._held = []


def repaired_value(text: str) -> str | None:
    """`text` as a JSON value, or None if it is not nearly one."""
    cursor = Cursor()
    cursor.feed(text.strip())
    cursor.ended = True
    parts: list[str] = []

    def read() -> Reading[None]:
        if not (yield from JsonRepair(cursor, parts.append).read()) or cursor.unread:
            parts.clear()

    next(read(), None)
    return "".join(parts) or None
