"""Token strings. They are arrays, so that slicing and comparing run at the speed of memory."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

Tokens: TypeAlias = "array[int]"

TOKEN_BYTES = array("I").itemsize


def as_tokens(token_ids: Iterable[int] = ()) -> Tokens:
    return array("I", token_ids)


def common_tokens(left: bytes, right: bytes) -> int:
    """The length of the common prefix of two token strings, given as their bytes."""
    size = min(len(left), len(right))
    left, right = left[:size], right[:size]
    if left != right:
        difference = int.from_bytes(left, "big") ^ int.from_bytes(right, "big")
        size -= (difference.bit_length() + 7) // 8
    return size // TOKEN_BYTES
