"""Turns the raw text of a parameter's value into JSON of the type that its schema asks for."""

import json
import re

from kvgrove.reply_parser.cursor import Cursor, Reading, Sink
from kvgrove.reply_parser.json_repair import MALFORMED_KEY, JsonRepair, repaired_value

# A shorter value is converted whole, so that it can still turn out to be a string.
_HELD_CHARS = 256
_STRING = frozenset({"string"})
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPES_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_INTEGER = re.compile(r"-?[0-9]+(\.0+)?")


class ValueWriter:
    """Writes one member of a call's arguments, as its value arrives.

    Text that is none of the types becomes a string, which the client's validation then rejects.
    """

    def __init__(self, key: str, types: frozenset[str], sink: Sink) -> None:
        """No `types` means any."""
        self._key = json.dumps(key, ensure_ascii=False)
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._held_chars = 0
        self._is_string = False
        self._container: _ContainerStream | None = None
        sink(f"{self._key}: ")
        if types == _STRING:
            self._begin_string()

    def push(self, text: str) -> None:
        if self._is_string:
            self._sink(json.dumps(text, ensure_ascii=False)[1:-1])
        elif self._container is not None:
            self._container.push(text)
        else:
            was_short = self._held_chars <= _HELD_CHARS
            self._held.append(text)
            self._held_chars += len(text)
            if was_short and self._held_chars > _HELD_CHARS:
                self._begin_streaming()

    def finish(self, is_malformed: bool = False) -> None:
        """A malformed member is written a second time, so that no tool runs with half a value."""
        rest = ""
        if self._is_string:
            self._sink('"')
        elif self._container is not None:
            is_malformed |= not self._container.finish()
            rest = self._container.rest
        else:
            self._sink(typed_json("".join(self._held), self._types))
        if is_malformed:
            spoilt = json.dumps({MALFORMED_KEY: rest}, ensure_ascii=False)
            self._sink(f", {self._key}: {spoilt}")

    def _begin_streaming(self) -> None:
        """A value that may be either a string or a container stays held to its end."""
        text = "".join(self._held)
        initial = text[:_HELD_CHARS].lstrip()[:1]
        may_be_string = not self._types or "string" in self._types
        may_be_container = not self._types or _TYPES_BY_INITIAL.get(initial) in self._types
        is_container = initial in ("{", "[") and may_be_container
        if is_container and not may_be_string:
            self._container = _ContainerStream(self._sink)
        elif may_be_string and not is_container:
            self._begin_string()
        else:
            return
        self.push(text)

    def _begin_string(self) -> None:
        self._is_string = True
        self._sink('"')


class _ContainerStream:
    """Repairs an object or an array that arrives as raw text."""

    def __init__(self, sink: Sink) -> None:
        self.rest = ""  # the text that was beyond repair
        self._is_whole = False
        self._cursor = Cursor()
        self._reader = self._read(JsonRepair(self._cursor, sink))

    def push(self, text: str) -> None:
        self._cursor.feed(text)
        next(self._reader, None)

    def finish(self) -> bool:
        """Close what is open. True if all the text was one value."""
        self._cursor.ended = True
        self.push("")
        return self._is_whole and not self.rest

    def _read(self, repair: JsonRepair) -> Reading[None]:
        self._is_whole = yield from repair.read()
        rest = [repair.abandon()]
        yield from self._cursor.pass_rest(rest.append)
        self.rest = "".join(rest).strip()


def typed_json(text: str, types: frozenset[str]) -> str:
    """The JSON for a whole value. If it may be a string, only exact JSON is another type."""
    value = text.strip()
    value = _PYTHON_LITERALS.get(value, value)
    repaired = repaired_value(value)
    if repaired is not None:
        if types and "string" not in types:
            return repaired
        if repaired == value and not value.startswith('"') and _has_type(value, types):
            return value
    return json.dumps(text, ensure_ascii=False)


def _has_type(value: str, types: frozenset[str]) -> bool:
    kind = _TYPES_BY_INITIAL.get(value[0], "number")
    return not types or kind in types or ("integer" in types and bool(_INTEGER.fullmatch(value)))
