"""Reads and writes JSON so that no value changes on its way into a prompt."""

import json
import numbers
import re
from typing import Any, NoReturn

# A lone surrogate, which no request holds, keeps a number's place while it passes as a string.
_NUMBER_MARK = "\ud807"
_MARKED_NUMBER = re.compile(rf'"(?:{_NUMBER_MARK}|\\ud807)([-+.0-9eE]+)"')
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
    """None unless `text` is a JSON object that `write` can give back with nothing lost."""
    try:
        value = json.loads(
            text,
            parse_float=_float,
            parse_int=_integer,
            parse_constant=_refuse,
            object_pairs_hook=_object,
        )
        if "\\u" in text:
            # An escape may stand for a lone surrogate, which would pass for a mark.
            json.dumps(value, ensure_ascii=False, default=str).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and _is_shallow(value) else None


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
    """Templates and `write` descend by recursion."""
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
