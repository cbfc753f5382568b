"""A tenant's or a plan's values, typed as FIELD=VALUE or read from a file, and their check."""

import json
from collections.abc import Callable, Iterable

import click
import msgspec
from msgspec import UNSET, Struct, UnsetType

from kvgrove.system.validation import field_errors
from kvgrove_tenants.directory.own_values import Values, changed, changes_shape
from kvgrove_tenants.errors import InvalidField

PlanValues = changes_shape("PlanValues")
TenantValues = changes_shape("TenantValues", ("plan", str | None | UnsetType, UNSET))


def parse_assignments(
    words: Iterable[str],
    shape: type[Struct],
    own: Values,
    inherited: Callable[[Values], Values] = lambda values: {},
) -> Values:
    """Parse FIELD=VALUE words.

    `a.b=1` changes one entry of the table `a`, and keeps the others that are in effect.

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
    """The table after `changes`.

    None if nulls have brought back all of the plan's table, so that it is followed again.
    """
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


def problems(values: Values, shape: type[Struct]) -> list[str]:
    """A sentence for each field that the server would refuse."""
    if found := [str(error) for error in field_errors(values, shape)]:
        return found
    for name, value in values.items():
        try:
            json.dumps(value, allow_nan=False)
            changed("{}", {name: value})
        except InvalidField as error:
            found.append(str(error))
        except (ValueError, RecursionError):
            found.append(f"`{name}` is not valid: JSON cannot hold it.")
    return found
