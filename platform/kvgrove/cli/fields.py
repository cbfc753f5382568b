"""A tenant's or a plan's values, typed as FIELD=VALUE or read from a file, and their check."""

import difflib
import json
from collections.abc import Callable, Collection, Iterable
from typing import Any, get_args

import click
import msgspec
from msgspec import UNSET, Struct, UnsetType, structs

from kvgrove_tenants.directory.own_values import Values, changed, changes_shape
from kvgrove_tenants.refusals import InvalidField

PlanValues = changes_shape("PlanValues")
TenantValues = changes_shape("TenantValues", ("plan", str | None | UnsetType, UNSET))


def parse_assignments(
    words: Iterable[str],
    shape: type[Struct],
    own: Values,
    inherited: Callable[[Values], Values] = lambda values: {},
) -> Values:
    """`a.b=1` changes one entry of the table `a`, and keeps the others that are in effect.

    `inherited` gives the plan's values for a tenant's. An own table replaces the plan's whole.
    """
    values: Values = {}
    entries: dict[str, Values] = {}
    for word in words:
        path, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not text:
            raise click.UsageError(
                f"{word!r} must look like FIELD=VALUE, as in requests_per_minute=60. "
                "FIELD=null gives up a value."
            )
        field, _, entry = path.partition(".")
        field = field.replace("-", "_")
        if entry:
            entries.setdefault(field, {})[entry] = _parse_value(field, text)
        else:
            values[field] = _parse_value(field, text)
            entries.pop(field, None)
    # Before null entries are dropped, so that a misspelt one is named.
    if found := problems(values, shape) + problems(entries, shape):
        raise click.UsageError(" ".join(found))
    current = {**own, **values}
    plan = inherited(current) if entries else {}
    for field, changes in entries.items():
        values[field] = _with_entries(current.get(field), plan.get(field, {}), changes)
    return values


def _with_entries(own: Values | None, inherited: Values, changes: Values) -> Values | None:
    """None if nulls have brought back all of the plan's table, so that it is followed again."""
    table = dict(inherited if own is None else own)
    for name, value in changes.items():
        table[name] = inherited.get(name) if value is None else value
        if table[name] is None:
            del table[name]
    only_nulls = all(value is None for value in changes.values())
    return None if only_nulls and table == inherited else table


def _parse_value(field: str, text: str) -> object:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
    # A plan may be called 2027.
    return text if field == "plan" and not isinstance(value, str | None) else value


def problems(values: Values, shape: type[Struct], path: str = "") -> list[str]:
    """A sentence for each field that the server would refuse."""
    types = {field.name: field.type for field in structs.fields(shape)}
    found = []
    for name, value in values.items():
        if name not in types:
            found.append(f"There is no field {path + name!a:.80}. {nearest(name, types)}")
        elif isinstance(value, dict) and (inner := _struct_in(types[name])):
            found += problems(value, inner, f"{path}{name}.")
        elif problem := _problem(name, value, shape):
            found.append(f"{path}{name} cannot be {value!a:.80}: {problem}")
    return found


def nearest(name: str, known: Collection[str]) -> str:
    if matches := difflib.get_close_matches(name.lower().replace("-", "_")[:80], known, 1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(sorted(known))}." if known else "There are none."


def _struct_in(kind: Any) -> type[Struct] | None:
    members = (each for each in get_args(kind) if isinstance(each, type))
    return next((each for each in members if issubclass(each, Struct)), None)


def _problem(name: str, value: object, shape: type[Struct]) -> str:
    try:
        json.dumps(value, allow_nan=False)
        msgspec.convert({name: value}, shape)
        changed("{}", {name: value})
    except msgspec.ValidationError:
        kind = next(field.type for field in structs.fields(shape) if field.name == name)
        schema = msgspec.json.schema(kind, schema_hook=lambda _: {"type": "object"})
        return f"it must be {_described(schema)}."
    except InvalidField as error:
        return str(error)
    except (ValueError, RecursionError):
        return "JSON cannot hold it."
    return ""


def _described(schema: dict[str, Any]) -> str:
    match schema:
        case {"anyOf": members}:
            return " or ".join(filter(None, map(_described, members)))
        case {"enum": choices}:
            return " or ".join(json.dumps(choice) for choice in choices if choice is not None)
        case {"type": "integer" | "number" as kind}:
            noun = "a whole number" if kind == "integer" else "a number"
            bounds = [f"from {schema['minimum']}"] if "minimum" in schema else []
            if "exclusiveMinimum" in schema:
                bounds += [f"above {schema['exclusiveMinimum']} and up"]
            bounds += [f"to {schema['maximum']}"] if "maximum" in schema else []
            return " ".join([noun, *bounds, "(without quotes)"])
        case {"type": "boolean"}:
            return "true or false (without quotes)"
        case {"type": "string"}:
            return "text in quotes"
        case {"type": "null"}:
            return ""
    return "a table"
