"""Reads arguments that a model writes as a run of parameters, and passes them on as JSON."""

import json
import re

from kvgrove.reply_parser.cursor import Cursor, Reading, Sink
from kvgrove.reply_parser.formats import CallFormat, marker_of, words_of
from kvgrove.reply_parser.json_repair import MALFORMED_KEY, JsonRepair
from kvgrove.reply_parser.shape import ParameterTypes
from kvgrove.reply_parser.values import ValueWriter

NAME = re.compile(r"[\w.:/-]*")
_TAG_KEY = re.compile(r'[^"<>\n]*')
_PYTHON_KEY = re.compile(r"[^\s=,()\[\]]*")
_CDATA_OPENER, _CDATA_CLOSER = "<![CDATA[", "]]>"
_ANY_BUT_STRING = frozenset({"object", "array", "number", "boolean", "null"})


def read_words(cursor: Cursor, words: tuple[str, ...]) -> Reading[dict[str, str]]:
    """Read a format's text, of which any word may be missing. Returns the placeholders' values."""
    values = {}
    for word in words:
        yield from cursor.spaces()
        if word == "{key}":
            values[word] = (yield from cursor.run(_TAG_KEY)).strip("' ")
        elif word.startswith("{") and word.endswith("}"):
            values[word] = yield from cursor.run(NAME)
        elif not (yield from cursor.take(word)) and word == '"':
            yield from cursor.take("'")
    return values


class ParameterReader:
    """Reads the arguments of one call. What it has passed on is the start of a JSON object."""

    def __init__(
        self, cursor: Cursor, form: CallFormat, types: ParameterTypes, is_guided: bool, sink: Sink
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._types = types
        self._is_guided = is_guided
        self._sink = sink
        self._keys: set[str] = set()
        self._value: ValueWriter | None = None  # the one that is being read
        self._literal: JsonRepair | None = None  # likewise
        self._opening, _, closing = form.parameter.partition("{value}")
        self._key_marker = marker_of(self._opening)
        self._closer = closing.strip()
        # The newline on each side of a value belongs to the tags.
        self._padding = "\n" if self._opening.endswith("\n") else ""
        self._call_ends = form.end_markers

    def read(self) -> Reading[bool]:
        """False if the text is beyond repair, or ends too early. Reading stops at that place."""
        self._sink("{")
        is_python = self._form.arguments == "python"
        while not (yield from self._sees_end()):
            if not (yield from (self._read_keyword() if is_python else self._read_tagged())):
                return False
        self._sink("}")
        return True

    def close_malformed(self) -> Reading[None]:
        """After a failure: close the object, so that a client's validation rejects it."""
        if self._value is not None:
            self._value.finish(is_malformed=True)
            self._sink("}")
            return
        rest = [self._literal.abandon()] if self._literal is not None else []
        yield from self._cursor.pass_until(self._call_ends or (self._form.opener,), rest.append)
        text = json.dumps("".join(rest).strip(), ensure_ascii=False)
        self._sink(f'{", " if self._keys else ""}"{MALFORMED_KEY}": {text}}}')

    def _sees_end(self) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.spaces()
        if not (yield from cursor.peek()):
            return not cursor.is_cut
        ends = (")",) if self._form.arguments == "python" else (*self._call_ends, self._form.opener)
        return bool((yield from cursor.sees_any(ends)))

    def _begin_member(self, key: str) -> None:
        if self._keys:
            self._sink(", ")
        self._keys.add(key)

    def _read_keyword(self) -> Reading[bool]:
        """Read `key=literal` and the comma after it."""
        cursor = self._cursor
        key = yield from cursor.run(_PYTHON_KEY)
        yield from cursor.spaces()
        if not key or not (yield from cursor.take("=")):
            return False
        yield from cursor.spaces()
        waiting = [key]  # until its value begins

        def add(text: str) -> None:
            if waiting:
                self._begin_member(waiting.pop())
                self._sink(f"{json.dumps(key, ensure_ascii=False)}: ")
            self._sink(text)

        self._literal = JsonRepair(cursor, add, (")",))
        if not (yield from self._literal.read()):
            return False
        yield from cursor.spaces()
        yield from cursor.take(",")
        return True

    def _read_tagged(self) -> Reading[bool]:
        cursor = self._cursor
        if not (yield from cursor.sees(self._key_marker)):
            return False
        found = yield from read_words(cursor, words_of(self._opening))
        if not (key := found["{key}"]) or cursor.is_cut:
            return False
        self._begin_member(key)
        self._value = ValueWriter(key, self._types_of(key, found), self._sink)
        yield from cursor.take(self._padding)
        if not (yield from self._pass_value(self._value.push)):
            return False
        self._value.finish()
        self._value = None
        return True

    def _types_of(self, key: str, found: dict[str, str]) -> frozenset[str]:
        """A type that the model states counts for more than the schema's."""
        if stated := found.get("{type}"):
            return frozenset({stated})
        if is_string := found.get("{is_string}"):
            return frozenset({"string"}) if is_string == "true" else _ANY_BUT_STRING
        return self._types.get(key) or self._types.get("", frozenset())

    def _pass_value(self, sink: Sink) -> Reading[bool]:
        """Values have no escapes, so a tag ends one only where the call can go on after it."""
        cursor, closer, padding = self._cursor, self._closer, self._padding
        if self._form.has_cdata and (yield from cursor.take(_CDATA_OPENER)):
            yield from cursor.pass_until((_CDATA_CLOSER,), sink)
            yield from cursor.take(_CDATA_CLOSER)
        markers = [padding + closer, closer]
        if not self._is_guided:
            markers.append(padding + self._key_marker)
            markers += [gap + end for end in self._call_ends for gap in (padding, "")]
        followers = (self._key_marker, *self._call_ends, self._form.opener)
        holds_closer = False
        while marker := (yield from cursor.pass_until(tuple(markers), sink)):
            if marker.endswith(closer):
                if self._is_guided or (yield from cursor.is_followed_by(marker, followers)):
                    cursor.advance(len(marker))
                    return True
                holds_closer = True
            elif (yield from self._lacks_closer(marker)):
                return not holds_closer
            sink(cursor.advance(1))
        return False

    def _lacks_closer(self, marker: str) -> Reading[bool]:
        """Whether the call ends at `marker`, or one of the tool's other parameters begins."""
        cursor, form = self._cursor, self._form
        if marker.endswith(self._key_marker):
            before, _, after = self._opening.partition("{key}")
            unwritten = (key for key in self._types if key and key not in self._keys)
            openings = tuple(self._padding + before + key + after[:1] for key in unwritten)
            return bool((yield from cursor.sees_any(openings)))
        followers = tuple(filter(None, (*self._call_ends, form.opener, marker_of(form.head))))
        return (yield from cursor.is_followed_by(marker, followers)) and not cursor.is_cut
