"""Refuses JSON that would take long to decode, without building any of its values."""

from collections.abc import Iterator
from itertools import accumulate

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal

# Other threads get the interpreter's lock between two slices.
_SLICE_BYTES = 1 << 16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes


def check_json_size(data: bytes, limits: Limits) -> None:
    """Refuse UTF-8 that is too deep or has too many values. The decoder checks its syntax."""
    is_short = len(data) < min(limits.json_objects, limits.json_values)
    if is_short and data.count(b"[") + data.count(b"{") <= limits.json_depth:
        return
    depth = containers = quotes = commas = 0
    for structure, slice_quotes in _outside_strings(data):
        steps = structure.translate(_STEPS, _NOT_BRACKETS)
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > limits.json_depth:
            raise Refusal(
                Cause.INVALID_JSON,
                f"The request body is nested too deeply; the limit is {limits.json_depth} levels.",
            )
        opened = steps.count(1)
        depth += 2 * opened - len(steps)
        containers += opened
        quotes += slice_quotes
        commas += structure.count(b",")
        if containers + quotes // 2 > limits.json_objects:
            raise _too_many(limits.json_objects, "objects, arrays and strings")
        if commas >= limits.json_values:
            raise _too_many(limits.json_values, "values")


def _outside_strings(data: bytes) -> Iterator[tuple[bytes, int]]:
    """For each slice, what stands outside strings, and how many quotes open or close one."""
    in_string, open_escape = 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = open_escape + data[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        yield b"".join(parts[in_string::2]), len(parts) - 1
        in_string = (in_string + len(parts) - 1) % 2


def _too_many(limit: int, what: str) -> Refusal:
    return Refusal(Cause.BODY_TOO_LARGE, f"The request body has more than {limit} {what}.")
