"""Decodes a JSON body into a struct, whatever its content type, or says what is wrong with it."""

import codecs
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, structs

from kvgrove.api.json_size import check_json_size
from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import Cause, Refusal, invalid

Body = TypeVar("Body", bound=Struct)
# For each field that cannot be honoured, the values that ask for nothing and so may pass.
Unsupported = Mapping[str, tuple[object, ...]]

_NULL = Raw(b"null")
_HARMLESS_VALUE_BYTES = 256
_MESSAGE_CHARS = 300


def decode(data: bytes, shape: type[Body], unsupported: Unsupported, limits: Limits) -> Body:
    """A top-level null is the same as leaving the field out."""
    try:
        data = _without_bom(data)
        check_json_size(data, limits)
        fields = msgspec.json.decode(data, type=_raw_fields(shape, tuple(unsupported)))
        given = {name: raw for name, raw in structs.asdict(fields).items() if raw != _NULL}
        for name, harmless in unsupported.items():
            if name in given and not _is_one_of(given[name], harmless):
                raise not_supported(name)
        return msgspec.json.decode(msgspec.json.encode(given), type=shape)
    except msgspec.ValidationError as error:
        raise _invalid_field(str(error)) from error
    except msgspec.DecodeError as error:
        raise not_json(_syntax_problem(data, str(error))) from error
    except UnicodeDecodeError as error:
        raise not_json(f"it is not valid {error.encoding.upper()} ({error.reason})") from error


def convert(value: dict[str, Any], shape: type[Body], path: str) -> Body:
    """Read a part of a body that is also needed as it was given."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _invalid_field(str(error), path) from error


def not_supported(param: str, what: str = "") -> Refusal:
    return Refusal(
        Cause.UNSUPPORTED,
        f"{what or f'`{param}`'} is not supported by this server, and ignoring it would change "
        "the reply. Leave it out.",
        param,
    )


@cache
def _raw_fields(shape: type[Struct], more_names: tuple[str, ...]) -> type[Struct]:
    """A struct that finds the fields of interest without building objects for any value."""
    return msgspec.defstruct(
        "RawFields",
        [(name, Raw, _NULL) for name in (*shape.__struct_fields__, *more_names)],
        forbid_unknown_fields=shape.__struct_config__.forbid_unknown_fields,
    )


def _without_bom(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _is_one_of(value: Raw, harmless: tuple[object, ...]) -> bool:
    return len(value) <= _HARMLESS_VALUE_BYTES and msgspec.json.decode(value) in harmless


def not_json(problem: str) -> Refusal:
    return Refusal(Cause.INVALID_JSON, f"The request body is not valid JSON: {problem}.")


def _syntax_problem(data: bytes, message: str) -> str:
    if not data.strip():
        return "it is empty"
    # msgspec looks six bytes ahead for a pair's second half, and near the end reports truncation.
    cut_pair = "truncated" in message and re.search(rb"\\u[dD][89abAB]", data[-11:])
    if cut_pair or "surrogate" in message or "end of hex escape" in message:
        return "a string holds a lone surrogate, which is half of a character"
    return message.removeprefix("JSON is malformed: ")


def _invalid_field(message: str, within: str = "") -> Refusal:
    """msgspec's messages end with the place, as in: Expected `int`, got `str` - at `$.n`."""
    problem, _, place = message[:_MESSAGE_CHARS].partition(" - at ")
    path = (within + place.rpartition("`$")[2]).strip("`.")
    if named := re.match(r"Object (missing required|contains unknown) field `([^`]*)", problem):
        known = named[1] == "missing required"
        path = f"{path}.{named[2]}".lstrip(".")
        return invalid(path, "is required" if known else "is not a field of this request")
    if not path:
        return Refusal(Cause.INVALID_VALUE, f"The request body is not valid: {problem}.")
    fault = "has a bad key" if place.startswith("`key`") else "is not valid"
    return invalid(path, f"{fault}: {problem}")
