"""Reads tool calls, also those that are only nearly right."""

import json
import re
from dataclasses import dataclass, field

from kvgrove.reply_parser.cursor import Cursor, Reading
from kvgrove.reply_parser.json_repair import JsonRepair, repaired_object
from kvgrove.reply_parser.pieces import PieceWriter
from kvgrove.reply_parser.shape import CallFormat, ReplyShape

# A call that has been opened is never taken back. So it is opened when its arguments are whole, or
# have grown this long: until then, it can still turn out to be text.
HELD_ARGUMENT_CHARS = 256
FENCE = "```"
HERMES_CLOSER = "</tool_call>"

_NAME = re.compile(r"[\w.:/-]*")
_NAME_CHARS = 256
_NAME_KEYS = ("name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_IGNORED_KEYS = ("id", "type")
_CLOSING_BRACES = re.compile(r"[}\s]*")


@dataclass(slots=True)
class _Call:
    is_marked: bool  # it follows the opener of the model's format, so it is meant as a call
    is_native: bool  # it is in the model's format, which is the one that a grammar guides
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    argument_chars: int = 0
    has_arguments: bool = False  # all of them have been read
    is_open: bool = False  # the client has been told of it
    other_members: list[str] = field(default_factory=list)  # as JSON


class CallReader:
    """What its methods leave recorded on the cursor was no call."""

    def __init__(self, shape: ReplyShape, cursor: Cursor, writer: PieceWriter) -> None:
        self._shape = shape
        self._cursor = cursor
        self._writer = writer
        self._end_markers = (HERMES_CLOSER, shape.calls.opener, FENCE)

    def read_marked(self) -> Reading[bool]:
        """Read what follows the opener of the model's format. True if it was all calls."""
        cursor = self._cursor
        yield from cursor.spaces()
        if is_fenced := (yield from cursor.take(FENCE)):
            yield from self.skip_language()
        if (yield from cursor.peek()) in ("{", "["):
            is_call = yield from self._read_objects(is_marked=True, is_native=True)
        else:
            is_call = yield from self._read_named_call()
        if is_call:
            closers = (FENCE, HERMES_CLOSER) if is_fenced else (HERMES_CLOSER,)
            yield from self._skip_closers(*closers)
        return is_call

    def read_unmarked(self, closer: str, *, is_native: bool = False) -> Reading[bool]:
        """Read JSON that has no opener before it. It is a call if it is nothing but one."""
        is_call = yield from self._read_objects(False, is_native)
        if is_call:
            yield from self._skip_closers(closer)
        return is_call

    def skip_language(self) -> Reading[None]:
        """Skip the `json` after a fence."""
        yield from self._cursor.run(_NAME)
        yield from self._cursor.spaces()

    def _skip_closers(self, *closers: str) -> Reading[None]:
        for closer in closers:
            yield from self._cursor.spaces()
            yield from self._cursor.take_closer(closer)
        self._cursor.record()

    def _read_objects(self, is_marked: bool, is_native: bool) -> Reading[bool]:
        """Read one or more calls, in an array or not. True if the last was a call."""
        cursor = self._cursor
        is_array = yield from cursor.take("[")
        yield from cursor.spaces()
        while (yield from self._read_object(_Call(is_marked, is_native))):
            if not (yield from cursor.take(",")):
                yield from cursor.take(";")
            yield from cursor.spaces()
            cursor.record()
            if not (yield from cursor.sees("{")):
                if is_array:
                    yield from cursor.take("]")
                return True
        return False

    def _read_object(self, call: _Call) -> Reading[bool]:
        """Read `{"name": ..., "arguments": ...}`, with its keys in any order."""
        cursor = self._cursor
        if not (yield from cursor.take("{")):
            return False
        yield from cursor.take("{")  # some templates' instructions show doubled braces
        while True:
            yield from cursor.spaces()
            if is_closed := (yield from cursor.take("}")):
                break
            if call.has_arguments and (yield from self._sees_end()):
                break
            key = yield from JsonRepair(cursor, lambda _: None).read_key()
            if key is None or not (yield from self._read_member(call, key)):
                if not call.is_open and not (call.is_marked and call.has_arguments):
                    return False
                break
            yield from cursor.spaces()
            yield from cursor.take(",")
        if is_closed:
            yield from cursor.run(_CLOSING_BRACES)
        # Without an opener, `{"name": "f"}` may well be an answer.
        if is_closed and call.is_marked and not call.has_arguments:
            call.arguments = ["{", ", ".join(call.other_members), "}"]
            call.has_arguments = True
        return self._conclude(call)

    def _sees_end(self) -> Reading[bool]:
        if not (yield from self._cursor.peek()):
            return True
        return bool((yield from self._cursor.sees_any(("]", *self._end_markers))))

    def _read_member(self, call: _Call, key: str) -> Reading[bool]:
        """Read the value of one of a call's keys. False if the call cannot go on."""
        yield from self._cursor.spaces()
        if key in _ARGUMENT_KEYS and not call.has_arguments:
            return (yield from self._read_arguments(call))
        is_name = key in _NAME_KEYS and not call.name
        if is_name and (yield from self._cursor.take("{")):
            return True  # the members go on inside, as in OpenAI's `{"function": {...}}`
        if not (is_name or call.is_marked or key in _IGNORED_KEYS):
            return False
        if (value := (yield from self._read_value())) is None:
            return False
        if is_name:
            return value.startswith('"') and self._accept_name(call, json.loads(value))
        if key not in _IGNORED_KEYS:
            call.other_members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
        return True

    def _read_named_call(self) -> Reading[bool]:
        """Read `f[ARGS]{...}`, `f({...})` or `f {...}`."""
        cursor = self._cursor
        is_own_format = self._shape.calls is CallFormat.MISTRAL_ARGS
        if self._shape.enforced and not is_own_format:
            return False
        call = _Call(is_marked=True, is_native=is_own_format)
        if not self._accept_name(call, (yield from cursor.run(_NAME))):
            return False
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(_NAME)
        yield from cursor.spaces()
        yield from cursor.take("[ARGS]")
        has_parentheses = yield from cursor.take("(")
        yield from cursor.spaces()
        if (yield from self._read_arguments(call)) and has_parentheses:
            yield from cursor.take(")")
        return self._conclude(call)

    def _accept_name(self, call: _Call, name: str) -> bool:
        """A name that no tool has is passed on, so that the client can tell the model so."""
        shape = self._shape
        if self._writer.calls and not shape.parallel:
            return False
        plain_name = name.strip().removeprefix("functions.")
        if name not in shape.names and plain_name in shape.names:
            name = plain_name
        if name in shape.names:
            is_accepted = self._is_guided(call) or name not in shape.strict_names
        else:
            is_sound = 0 < len(name) <= _NAME_CHARS and name.isprintable()
            is_accepted = call.is_native and is_sound and not shape.enforced
        if is_accepted:
            call.name = name
        return is_accepted

    def _is_guided(self, call: _Call) -> bool:
        return self._shape.enforced and call.is_native

    def _read_arguments(self, call: _Call) -> Reading[bool]:
        """False if nothing more of the call can follow."""
        cursor = self._cursor
        if not (yield from cursor.sees("{")):
            return (yield from self._read_encoded_arguments(call))
        held_chars = 0 if self._is_guided(call) else HELD_ARGUMENT_CHARS

        def add(text: str) -> None:
            if call.is_open:
                if text:
                    self._writer.add_arguments(text)
                return
            call.arguments.append(text)
            call.argument_chars += len(text)
            if call.name and call.argument_chars > held_chars:
                self._open(call)

        repair = JsonRepair(cursor, add, self._end_markers)
        if (yield from repair.read()):
            call.has_arguments = True
        elif not (yield from cursor.peek()) and cursor.is_cut:
            repair.flush()
            call.has_arguments = True
        elif call.is_open:
            yield from repair.close_malformed()
            call.has_arguments = True
        return call.has_arguments

    def _read_encoded_arguments(self, call: _Call) -> Reading[bool]:
        """Some models write null for no arguments, or a string of JSON as the API does."""
        value = yield from self._read_value()
        arguments = None
        if value in ("null", '""', "[]"):
            arguments = "{}"
        elif value is not None and value.startswith('"'):
            arguments = repaired_object(json.loads(value))
        if arguments is not None:
            call.arguments = [arguments]
            call.has_arguments = True
        return call.has_arguments

    def _read_value(self) -> Reading[str | None]:
        parts: list[str] = []
        is_whole = yield from JsonRepair(self._cursor, parts.append, self._end_markers).read()
        return "".join(parts).strip() if is_whole else None

    def _conclude(self, call: _Call) -> bool:
        if not (call.name and call.has_arguments):
            return False
        if not call.is_open:
            self._open(call)
        return True

    def _open(self, call: _Call) -> None:
        call.is_open = True
        self._writer.open_call(call.name, "".join(call.arguments))
