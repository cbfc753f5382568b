"""Validation errors that name the field at fault, for request bodies, files and commands."""

import difflib
import re
from collections.abc import Collection, Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Struct, UnsetType, structs

Shape = TypeVar("Shape", bound=Struct)

_MAX_NAME_CHARS = 80
_MAX_PROBLEM_CHARS = 200
# As in: Expected `int`, got `str` - at `$.limit`
_MESSAGE = re.compile(r"(?s)(?P<problem>.*?)(?: - at (?P<key>`key` in )?`\$(?P<place>[^`]*)`)?")
_NAMED_FIELD = re.compile(r"(?s)Object (missing required|contains unknown) field `(.*)`")


class FieldError(Exception):
    """One invalid value. `path` is as in `prompts[0].system`, and empty for the whole input."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"`{path}` {problem}." if path else f"The input {problem}.")
        self.path = path
        self.problem = problem


class UnknownField(FieldError):
    def __init__(self, parent: str, name: str, known: Collection[str] = ()) -> None:
        advice = f". {suggest(name, known)}" if known else ""
        super().__init__(_child(parent, name), f"is not a field{advice}")
        self.parent = parent
        self.name = name


def convert(value: object, shape: type[Shape], *, strict: bool = True) -> Shape:
    """`value` as a struct. Raises the first of its `field_errors`."""
    for error in field_errors(value, shape, strict=strict):
        raise error
    return msgspec.convert(value, shape, strict=strict)


def field_errors(
    value: object, kind: Any, path: str = "", *, strict: bool = True
) -> Iterator[FieldError]:
    """Every mistake in a decoded value. A field that its struct lacks is a mistake.

    msgspec alone stops at the first, and does not say which entry of a dict it is in.
    """
    is_valid = True
    for error in _inner_errors(value, kind, path, strict):
        is_valid = False
        yield error
    if is_valid:
        try:
            msgspec.convert(value, kind, strict=strict)
        except msgspec.ValidationError as error:
            yield translate(error, path, kind)


def translate(error: msgspec.ValidationError, path: str = "", kind: Any = None) -> FieldError:
    """msgspec's error about the value at `path`. With its type, the allowed words are listed."""
    message = _MESSAGE.fullmatch(str(error))
    assert message
    problem = message["problem"]
    path = (path + (message["place"] or "")).lstrip(".")
    if named := _NAMED_FIELD.fullmatch(problem):
        if named[1] == "contains unknown":
            return UnknownField(path, named[2])
        return FieldError(_child(path, named[2]), "is required")
    if kind is not None and problem.startswith("Invalid enum value"):
        problem = f"Expected one of {', '.join(_alternatives(kind))}"
    fault = "has a bad key" if message["key"] else "is not valid"
    return FieldError(path, f"{fault}: {problem[:_MAX_PROBLEM_CHARS]}")


def nearest(name: str, known: Collection[str], cutoff: float = 0.5) -> str | None:
    """The known name that a misspelt one is closest to."""
    plain = name[:_MAX_NAME_CHARS].strip().lower().replace("-", "_")
    return next(iter(difflib.get_close_matches(plain, known, 1, cutoff)), None)


def suggest(name: str, known: Collection[str]) -> str:
    """Advice on an unknown name, without a full stop."""
    if match := nearest(name, known):
        return f"The nearest is `{match}`"
    return f"Use {', '.join(known)}" if known else "There are none"


@cache
def field_types(shape: type[Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in structs.fields(shape)}


def _inner_errors(value: object, kind: Any, path: str, strict: bool) -> Iterator[FieldError]:
    """The mistakes in a struct's fields, or in the structs that a dict or a list holds."""
    if isinstance(value, dict) and (shape := _struct_in(kind)):
        types = field_types(shape)
        for name, item in value.items():
            if name in types:
                yield from field_errors(item, types[name], _child(path, name), strict=strict)
            else:
                yield UnknownField(path, name, types)
    elif isinstance(value, dict) and (shape := _struct_in(kind, dict)):
        for key, item in value.items():
            yield from field_errors(item, shape, _child(path, key), strict=strict)
    elif isinstance(value, list) and (shape := _struct_in(kind, list)):
        for index, item in enumerate(value):
            yield from field_errors(item, shape, f"{path}[{index}]", strict=strict)


def _members(kind: Any) -> list[Any]:
    """The types in a union, without their constraints."""
    if get_origin(kind) is Annotated:
        return _members(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [member for each in get_args(kind) for member in _members(each)]
    return [kind]


def _struct_in(kind: Any, container: type | None = None) -> type[Struct] | None:
    """The struct that a type allows, as itself or else as the items of `container`."""
    for member in _members(kind):
        if get_origin(member) is container:
            inner = get_args(member)[-1] if container else member
            if isinstance(inner, type) and issubclass(inner, Struct):
                return inner
    return None


def _alternatives(kind: Any) -> Iterator[str]:
    for member in _members(kind):
        if get_origin(member) is Literal:
            yield from map(repr, get_args(member))
        elif get_origin(member) is list:
            yield from _alternatives(get_args(member)[0])
        elif member not in (NoneType, UnsetType):
            yield f"`{member.__name__}`"


def _child(path: str, name: str) -> str:
    """The path of a field. The name is the sender's text, so it is cut short and escaped."""
    name = name[:_MAX_NAME_CHARS]
    return f"{path}.{name if name.isprintable() else ascii(name)}".lstrip(".")
