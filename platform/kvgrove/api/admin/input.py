"""Reads an admin's body or query. Unlike for inference, null counts and no field is ignored.

A setting that was ignored would leave the operator believing that it holds.
"""

import difflib
import json
import math
import re
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct, structs

from kvgrove.api.http.body import not_json, without_lone_surrogates
from kvgrove.api.http.context import Connection, HttpRequest, gateway_of
from kvgrove.api.http.receiving import declared_bytes, receive_body
from kvgrove.gateway.refusal import Cause, Refusal, invalid

Shape = TypeVar("Shape", bound=Struct)

MAX_BODY_BYTES = 256 * 1024
_NAME_CHARS = 80


async def read_struct(request: HttpRequest, shape: type[Shape]) -> Shape:
    return _checked(await _read_object(request), shape)


async def read_fields(request: HttpRequest, shape: type[Struct]) -> dict[str, Any]:
    """The fields as they were given, once they are known to fit `shape`."""
    fields = await _read_object(request)
    _checked(fields, shape)
    return fields


def read_query(request: HttpRequest, shape: type[Shape]) -> Shape:
    query = request.query_params
    for name in query:
        if len(query.getall(name)) > 1:
            raise invalid(name[:_NAME_CHARS], "is given more than once")
    return _checked(dict(query.items()), shape, strict=False)


def refuse_query(request: Connection) -> None:
    """For a route that takes none. Reading a body does this too, as does the admins' router."""
    if name := next(iter(request.query_params), None):
        raise invalid(name[:_NAME_CHARS], "is in the URL, and this route takes no query parameters")


def refuse_body(request: HttpRequest) -> None:
    """For a route that would do more than was meant if it ignored one."""
    if (
        declared_bytes(request, gateway_of(request).limits)
        or "transfer-encoding" in request.headers
    ):
        raise Refusal(
            Cause.INVALID_VALUE, "This route takes no body. Give its parameters in the URL."
        )


async def _read_object(request: HttpRequest) -> dict[str, Any]:
    refuse_query(request)
    limits = gateway_of(request).limits
    _check_size(declared_bytes(request, limits))
    data = await receive_body(request, limits, _check_size)
    try:
        text = data.decode(json.detect_encoding(data))
        mended = without_lone_surrogates(text.encode()) if text.strip() else b"{}"
        fields = msgspec.json.Decoder(float_hook=_number).decode(mended)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise not_json(str(error).removeprefix("JSON is malformed: ")) from error
    except RecursionError as error:
        raise not_json("it is nested too deeply") from error
    if not isinstance(fields, dict):
        raise Refusal(Cause.INVALID_VALUE, "The request body must be a JSON object.")
    return fields


def _number(text: str) -> int | float:
    """JSON has one kind of number, so 2.0 serves where an integer is needed."""
    value = float(text)
    if math.isinf(value):
        raise not_json("a number is out of range")
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        problem = f"An admin request's body may have {MAX_BODY_BYTES} bytes."
        raise Refusal(Cause.BODY_TOO_LARGE, problem)


def _checked(
    fields: dict[str, Any], shape: type[Shape], prefix: str = "", *, strict: bool = True
) -> Shape:
    _check_names(fields, shape, prefix)
    _check_entries(fields, shape, prefix)
    try:
        return msgspec.convert(fields, shape, strict=strict)
    except msgspec.ValidationError as error:
        # As in: Expected `int`, got `str` - at `$.limit`
        problem, _, place = str(error).rpartition(" - at `$.")
        if not problem and (missing := re.search(r"required field `(\w+)`", place)):
            raise invalid(prefix + missing[1], "is required") from error
        path = place.rstrip("`")
        words = _words(_types(shape).get(path.partition("[")[0]))
        if words and problem.startswith("Invalid enum value"):
            problem = f"the words that it takes are {words}"
        raise invalid(prefix + path, f"is not valid: {problem[:200]}") from error


def _check_entries(fields: dict[str, Any], shape: type[Struct], prefix: str) -> None:
    """msgspec would not say which entry of a `dict[str, Struct]` is at fault."""
    for name, entries in fields.items():
        kinds = (_types(shape)[name], *get_args(_types(shape)[name]))
        inner = next((get_args(kind)[1] for kind in kinds if get_origin(kind) is dict), None)
        if isinstance(entries, dict) and isinstance(inner, type) and issubclass(inner, Struct):
            for key, entry in entries.items():
                path = f"{prefix}{name}.{key[:_NAME_CHARS]}"
                if not isinstance(entry, dict):
                    raise invalid(path, "must be an object")
                _checked(entry, inner, f"{path}.")


def _words(kind: object) -> str:
    """The values of the `Literal` within a type."""
    if get_origin(kind) is Literal:
        return ", ".join(map(repr, get_args(kind)))
    return "".join(map(_words, get_args(kind)))


@cache
def _types(shape: type[Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in structs.fields(shape)}


def _check_names(fields: dict[str, Any], shape: type[Struct], path: str) -> None:
    types = _types(shape)
    for name, value in fields.items():
        if name not in types:
            shown = name[:_NAME_CHARS]
            nearest = difflib.get_close_matches(shown.strip().lower(), types, n=1, cutoff=0.5)
            advice = f"The nearest is `{nearest[0]}`" if nearest else f"Use {', '.join(types)}"
            raise invalid(path + shown, f"is not a field of this request. {advice}")
        for kind in (types[name], *get_args(types[name])):
            if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Struct):
                _check_names(value, kind, f"{path}{name}.")
