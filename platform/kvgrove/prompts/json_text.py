"""Reads and writes JSON so that no value changes on its way into a prompt."""

import json
import numbers
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

_Value = TypeVar("_Value")

# A lone surrogate, which no request holds, keeps a number's place while it passes as a string.
_NUMBER_MARK = "\ud807"
_MARKED_NUMBER = re.compile(rf'"(?:{_NUMBER_MARK}|\\ud807)([-+.0-9eE]+)"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_LONGEST_PLAIN_INTEGER = 100
_DEPTH = 64


class _SpeltNumber(numbers.Number):
    """A number that Python would print otherwise than it was written, such as 1.10 or 1e400."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __repr__(self) -> str:
        return self._spelling

    def __hash__(self) -> int:
        return hash(self._spelling)


def read_object(text: str) -> dict[str, Any] | None:
    """Parse a JSON object. None unless `write` can give it back with no value lost."""
    try:
        value = json.loads(
            text,
            parse_float=_float,
            parse_int=_integer,
            parse_constant=_refuse,
            object_pairs_hook=_object,
        )
    except (ValueError, RecursionError):
        return None
    if not (isinstance(value, dict) and _is_shallow(value)):
        return None
    # An escape may stand for a lone surrogate, which would pass for a mark.
    return map_strings(value, well_formed) if _SURROGATE_ESCAPE.search(text) else value


def well_formed(text: str) -> str:
    """The text with U+FFFD in place of each lone surrogate, such as half of an emoji."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: _Value, change: Callable[[str], str]) -> _Value:
    """A copy of a JSON value or a struct, with `change` applied to every string and key."""

    def changed(item: Any) -> Any:
        if isinstance(item, str):
            return change(item)
        if isinstance(item, dict):
            return {changed(key): changed(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(changed, item))
        if isinstance(item, Struct):
            return type(item)(*map(changed, astuple(item)))
        return item

    result: _Value = changed(value)
    return result


def write(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The templates' `tojson`. Jinja's own sorts keys and escapes HTML, unlike training data."""
    text = json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=_marked_number,
    )
    return _MARKED_NUMBER.sub(r"\1", text)


def _is_shallow(value: object) -> bool:
    """Whether a value is shallow enough for templates and `write`, which recurse."""
    level: list[Any] = [value]
    for _ in range(_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return True
    return False


def _marked_number(value: object) -> str:
    if not isinstance(value, _SpeltNumber):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return f"{_NUMBER_MARK}{value}"


def _float(spelling: str) -> object:
    value = float(spelling)
    return value if repr(value) == spelling else _SpeltNumber(spelling)


def _integer(spelling: str) -> object:
    plain = spelling != "-0" and len(spelling) <= _LONGEST_PLAIN_INTEGER
    return int(spelling) if plain else _SpeltNumber(spelling)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a key is repeated")
    return entries
