"""Decodes a JSON body into a struct, whatever its content type, or says what is wrong with it."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import webencodings
from msgspec import Raw, Struct

from kvgrove.api.http.json_size import check_json_size
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal, invalid
from kvgrove.system.validation import FieldError, field_types, translate

Body = TypeVar("Body", bound=Struct)
# For each field that cannot be honoured, the values that ask for nothing and so may pass.
Unsupported = Mapping[str, tuple[object, ...]]

_NULL = Raw(b"null")
_HARMLESS_VALUE_BYTES = 256
_HIGH_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_HALF = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH_HALF, _LOW_HALF, _LOW_HALF, _HIGH_HALF, _LOW_HALF)
)


def decode(data: bytes, shape: type[Body], unsupported: Unsupported, limits: Limits) -> Body:
    """The body as a struct. A top-level null is the same as leaving the field out.

    A lone surrogate and a whole float in an integer's place are mended once decoding has failed,
    so other bodies pay nothing for them.
    """
    data = as_utf8(data)
    check_json_size(data, limits)
    types = field_types(shape)
    try:
        given: dict[str, Any] = {}
        for name, raw in _raw_fields(data).items():
            if raw == _NULL:
                continue
            if name in types:
                given[name] = raw
            elif name in unsupported and not _is_one_of(raw, unsupported[name]):
                raise not_supported(name)
        try:
            return msgspec.json.decode(msgspec.json.encode(given), type=shape)
        except msgspec.ValidationError as error:
            if not _is_misplaced_float(error):
                raise
        given = {name: _with_integers(raw, types[name], name) for name, raw in given.items()}
        return msgspec.json.decode(msgspec.json.encode(given), type=shape)
    except msgspec.ValidationError as error:
        raise invalid_field(translate(error)) from error
    except msgspec.DecodeError as error:
        problem = str(error).removeprefix("JSON is malformed: ") if data.strip() else "it is empty"
        raise not_json(problem) from error


def as_utf8(data: bytes) -> bytes:
    """A body in UTF-8, or in UTF-16 with a byte order mark, as plain UTF-8."""
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError as error:
        raise not_json(f"it is not valid {error.encoding.upper()} ({error.reason})") from error
    return text.encode()


def without_lone_surrogates(data: bytes) -> bytes:
    """JSON in UTF-8, with U+FFFD for each escape that is half of a character.

    JavaScript writes one wherever a string was cut inside an emoji.
    """
    if b"\0" in data:  # then it is no JSON, and NUL could not stand in for anything
        return data
    # Escaped backslashes are set aside, so that each backslash that is left begins an escape.
    masked = data.replace(b"\\\\", b"\0")
    # With a function, other threads get the interpreter's lock between two matches.
    return _LONE_SURROGATE.sub(lambda _: rb"\ufffd", masked).replace(b"\0", b"\\\\")


def convert(value: dict[str, Any], shape: type[Body], path: str) -> Body:
    """Read a part of a body that is also needed as it was given."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise invalid_field(translate(error, path)) from error


def not_supported(param: str, what: str = "") -> Refusal:
    return Refusal(
        Cause.UNSUPPORTED,
        f"{what or f'`{param}`'} is not supported by this server, and ignoring it would change "
        "the reply. Leave it out.",
        param,
    )


def _raw_fields(data: bytes) -> dict[str, Raw]:
    """The top level, without building an object for any value."""
    try:
        return msgspec.json.decode(data, type=dict[str, Raw])
    except msgspec.DecodeError:
        return msgspec.json.decode(without_lone_surrogates(data), type=dict[str, Raw])


def _is_misplaced_float(error: msgspec.ValidationError) -> bool:
    return re.match(r"Expected `[^`]*\bint\b[^`]*`, got `float`", str(error)) is not None


def _with_integers(raw: Raw, kind: Any, name: str) -> object:
    """One field, read leniently if it has a float such as 2.0 where it needs an integer."""
    try:
        try:
            msgspec.json.decode(raw, type=kind)
        except msgspec.ValidationError as error:
            if not _is_misplaced_float(error):
                raise
            return msgspec.json.decode(raw, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_field(translate(error, name)) from error
    return raw


def _is_one_of(value: Raw, harmless: tuple[object, ...]) -> bool:
    return len(value) <= _HARMLESS_VALUE_BYTES and msgspec.json.decode(value) in harmless


def not_json(problem: str) -> Refusal:
    return Refusal(Cause.INVALID_JSON, f"The request body is not valid JSON: {problem}.")


def invalid_field(error: FieldError) -> Refusal:
    if not error.path:
        return Refusal(Cause.INVALID_VALUE, f"The request body {error.problem}.")
    return invalid(error.path, error.problem)
