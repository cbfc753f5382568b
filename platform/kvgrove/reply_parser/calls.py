"""Reads tool calls, also those that are only nearly right."""

import json
import re
from dataclasses import dataclass, field
from functools import partial

from kvgrove.reply_parser.cursor import Cursor, Reading
from kvgrove.reply_parser.formats import CallFormat, marker_of, words_of
from kvgrove.reply_parser.json_repair import JsonRepair, repaired_value
from kvgrove.reply_parser.parameters import NAME, ParameterReader, read_words
from kvgrove.reply_parser.pieces import PieceWriter
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove.reply_parser.table import MISTRAL_ARGS

# A call that has been opened is never taken back. So it is opened when its arguments are whole, or
# have grown this long: until then, it can still turn out to be text.
HELD_ARGUMENT_CHARS = 256
FENCE = "```"
HERMES_CLOSER = "</tool_call>"

_NAME_CHARS = 256
_NAME_KEYS = ("name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_IGNORED_KEYS = ("id", "type", "tool_call_id")
_NAME_KEY = re.compile(r'"([^"]+)": "\{name\}"')
_LAST_KEY = re.compile(r'"(\w+)": $')
_INDEX = re.compile(r":\d+$")
_CLOSING_BRACES = re.compile(r"[}\s]*")


@dataclass(slots=True)
class _Call:
    """What has been read of one call."""

    is_marked: bool  # it follows the opener of the model's format, so it is meant as a call
    is_native: bool  # it is in the model's format, which is the one that a grammar guides
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    argument_chars: int = 0
    has_arguments: bool = False  # all of them have been read
    is_open: bool = False  # the client has been told of it
    other_members: list[str] = field(default_factory=list)  # as JSON


class CallReader:
    """Reads the calls of one reply. What its methods leave recorded on the cursor was no call."""

    def __init__(self, shape: ReplyShape, cursor: Cursor, writer: PieceWriter) -> None:
        self._shape = shape
        self._form = form = shape.calls
        self._cursor = cursor
        self._writer = writer
        self._end_markers = (*form.end_markers, HERMES_CLOSER, form.opener, FENCE)
        self._name_keys = {*_NAME_KEYS, *_NAME_KEY.findall(form.head)}
        self._argument_keys = {*_ARGUMENT_KEYS, *_LAST_KEY.findall(form.head)}

    def read_marked(self) -> Reading[bool]:
        """Read what follows the opener of the model's format. True if it was all calls."""
        cursor, form = self._cursor, self._form
        yield from cursor.spaces()
        if is_fenced := (yield from cursor.take(FENCE)):
            yield from self.skip_language()
        first = yield from cursor.peek()
        # Models of every format fall back on JSON objects now and then.
        is_own_bracket = not form.is_object and form.lead.startswith("[")
        if first in ("{", "[") and not is_own_bracket:
            is_call = yield from self._read_objects(is_marked=True, is_native=True)
        elif not form.is_object:
            yield from read_words(cursor, words_of(form.lead))
            is_call = yield from self._read_block(is_marked=True)
        elif self._shape.enforced:
            is_call = False
        else:
            call = _Call(is_marked=True, is_native=False)
            is_call = yield from self._read_named_call(call, MISTRAL_ARGS)
        if is_call:
            fence = [FENCE] if is_fenced else []
            yield from self._skip_closers(*fence, *words_of(form.closer) or [HERMES_CLOSER])
        else:
            self._drop_if_cut()
        return is_call

    def read_unmarked(self, closer: str, *, is_native: bool = False) -> Reading[bool]:
        """Read JSON that has no opener before it. It is a call if it is nothing but one."""
        is_call = yield from self._read_objects(False, is_native)
        if is_call:
            yield from self._skip_closers(closer)
        return is_call

    def read_without_opener(self) -> Reading[bool]:
        """Read calls that begin with the format's head. They count if they name a tool."""
        is_call = yield from self._read_block(is_marked=False)
        if is_call:
            yield from self._skip_closers(*words_of(self._form.closer))
        return is_call

    def read_addressed(self, recipient: str) -> Reading[bool]:
        """Read the body of a message whose header names a tool."""
        call = _Call(is_marked=True, is_native=True)
        yield from self._cursor.spaces()
        is_call = self._accept_name(call, recipient.removeprefix("functions."))
        if is_call:
            yield from self._read_json_arguments(call)
            is_call = self._conclude(call)
        if is_call:
            yield from self._cursor.run(_CLOSING_BRACES)
            self._cursor.record()
        return is_call

    def skip_language(self) -> Reading[None]:
        """Skip the `json` after a fence."""
        yield from self._cursor.run(NAME)
        yield from self._cursor.spaces()

    def _skip_closers(self, *closers: str) -> Reading[None]:
        for closer in closers:
            yield from self._cursor.spaces()
            yield from self._cursor.take_closer(closer)
        self._cursor.record()

    def _drop_if_cut(self) -> None:
        """A call that the token limit cut before it was opened is neither a call nor content."""
        if self._cursor.is_cut:
            self._cursor.advance(len(self._cursor.unread))
            self._cursor.record()

    def _read_block(self, is_marked: bool) -> Reading[bool]:
        """Read the calls between a block's lead and its closer. True if the last was a call."""
        cursor, form = self._cursor, self._form
        head_start = words_of(form.head)[0] if marker_of(form.head) else ""
        while (yield from self._read_named_call(_Call(is_marked, is_native=is_marked), form)):
            yield from self._skip_closers(*words_of(form.tail))
            if form.separator is None:
                return True
            yield from cursor.spaces()
            has_separator = yield from cursor.take(form.separator.strip())
            yield from cursor.spaces()
            cursor.record()
            if not (has_separator and (yield from cursor.sees(head_start))):
                return True
        return False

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
                    call.has_arguments = False
                    return self._conclude(call)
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
        if key in self._argument_keys and not call.has_arguments:
            return (yield from self._read_json_arguments(call))
        is_name = key in self._name_keys and not call.name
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

    def _read_named_call(self, call: _Call, form: CallFormat) -> Reading[bool]:
        """Read a format's head, which has the name, and the arguments."""
        cursor, words = self._cursor, words_of(form.head)
        yield from cursor.spaces()
        if words[0] not in ("{name}", '"') and not (yield from cursor.sees(words[0])):
            return False
        name_end = words.index("{name}") + 1
        name = (yield from read_words(cursor, words[:name_end]))["{name}"]
        if "{name}:{index}" in form.head:
            name = _INDEX.sub("", name)
        if not self._accept_name(call, name):
            return False
        yield from read_words(cursor, words[name_end:])
        yield from cursor.spaces()
        if form.arguments != "json" and not (yield from cursor.sees("{")):
            yield from self._read_parameters(call)
            return self._conclude(call)
        has_parentheses = yield from cursor.take("(")
        yield from cursor.spaces()
        if (yield from self._read_json_arguments(call)):
            yield from cursor.run(_CLOSING_BRACES)
            if has_parentheses:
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

    def _read_json_arguments(self, call: _Call) -> Reading[bool]:
        """False if nothing more of the call can follow."""
        cursor = self._cursor
        if not (yield from cursor.sees("{")):
            return (yield from self._read_encoded_arguments(call))
        add = partial(self._add_arguments, call)
        repair = JsonRepair(cursor, add, self._end_markers, self._form.quote)
        if (yield from repair.read()):
            call.has_arguments = True
        elif call.is_open:
            if cursor.is_cut:
                repair.flush()
            else:
                yield from repair.close_malformed()
            call.has_arguments = True
        return call.has_arguments

    def _read_parameters(self, call: _Call) -> Reading[None]:
        types = self._shape.parameter_types.get(call.name, {})
        add = partial(self._add_arguments, call)
        reader = ParameterReader(self._cursor, self._form, types, self._is_guided(call), add)
        is_whole = yield from reader.read()
        if call.is_open and not is_whole and not self._cursor.is_cut:
            yield from reader.close_malformed()
        # A word that merely follows a mention of the opener, and ends the reply, is no call.
        is_word = "".join(call.arguments) == "{}" and call.name not in self._shape.names
        if is_word and not call.is_open and not (yield from self._cursor.peek()):
            return
        call.has_arguments = is_whole or call.is_open

    def _add_arguments(self, call: _Call, text: str) -> None:
        if call.is_open:
            if text:
                self._writer.add_arguments(text)
            return
        call.arguments.append(text)
        call.argument_chars += len(text)
        held_chars = 0 if self._is_guided(call) else HELD_ARGUMENT_CHARS
        if call.name and call.argument_chars > held_chars:
            self._open(call)

    def _read_encoded_arguments(self, call: _Call) -> Reading[bool]:
        """Some models write null for no arguments, or a string of JSON as the API does."""
        value = yield from self._read_value()
        arguments = None
        if value in ("null", '""', "[]"):
            arguments = "{}"
        elif value is not None and value.startswith('"'):
            arguments = repaired_value(json.loads(value))
        if arguments is not None and arguments.startswith("{"):
            call.arguments = [arguments]
            call.has_arguments = True
        return call.has_arguments

    def _read_value(self) -> Reading[str | None]:
        parts: list[str] = []
        is_whole = yield from JsonRepair(self._cursor, parts.append, self._end_markers).read()
        return "".join(parts).strip() if is_whole else None

    def _conclude(self, call: _Call) -> bool:
        """Open the call if it is whole. False if it is no call."""
        if not (call.name and call.has_arguments):
            if call.name:
                self._drop_if_cut()
            return False
        if not call.is_open:
            self._open(call)
        return True

    def _open(self, call: _Call) -> None:
        call.is_open = True
        self._writer.open_call(call.name, "".join(call.arguments))
