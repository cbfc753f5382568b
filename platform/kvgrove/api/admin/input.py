"""Reads an admin's body or query. Unlike for inference, null counts and no field is ignored.

A setting that was ignored would leave the operator believing that it holds.
"""

import math
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from kvgrove.api.http.body import as_utf8, invalid_field, not_json, without_lone_surrogates
from kvgrove.api.http.context import Connection, HttpRequest, part
from kvgrove.api.http.receiving import declared_bytes, receive_body
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal, invalid
from kvgrove.system.validation import FieldError, convert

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
    """Refuse any query parameter. Reading a body does this too, as does the admins' router."""
    if name := next(iter(request.query_params), None):
        raise invalid(name[:_NAME_CHARS], "is in the URL, and this route takes no query parameters")


def refuse_body(request: HttpRequest) -> None:
    """Refuse a body, on a route that would do more than was meant if it ignored one."""
    if declared_bytes(request, part(request, Limits)) or "transfer-encoding" in request.headers:
        raise Refusal(
            Cause.INVALID_VALUE, "This route takes no body. Give its parameters in the URL."
        )


async def _read_object(request: HttpRequest) -> dict[str, Any]:
    refuse_query(request)
    limits = part(request, Limits)
    _check_size(declared_bytes(request, limits))
    data = as_utf8(await receive_body(request, limits, _check_size))
    try:
        mended = without_lone_surrogates(data) if data.strip() else b"{}"
        fields = msgspec.json.Decoder(float_hook=_number).decode(mended)
    except msgspec.DecodeError as error:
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


def _checked(fields: dict[str, Any], shape: type[Shape], *, strict: bool = True) -> Shape:
    try:
        return convert(fields, shape, strict=strict)
    except FieldError as error:
        raise invalid_field(error) from error
