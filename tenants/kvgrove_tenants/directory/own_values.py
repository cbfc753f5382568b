"""The values that a tenant or a plan sets itself, and the `TenantConfig` that they add up to.

They are stored as JSON, as they were given. What this release cannot read there, a field or a
value from a later one, has no effect but is kept.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, structs

from kvgrove_tenants.directory.config import Quota, TenantConfig
from kvgrove_tenants.errors import InvalidField

Values = dict[str, Any]

UNLIMITED = "unlimited"
# The fields that take that word.
LIMITS = frozenset(
    {
        *Quota.__struct_fields__,
        "cache_max_tokens",
        "cache_max_pinned_tokens",
        "cache_max_idle_seconds",
        "cache_max_tier_tokens",
    }
)
MAX_METADATA_BYTES = 16384
MAX_METADATA_DEPTH = 16

_TYPES: dict[str, Any] = {field.name: field.type for field in structs.fields(TenantConfig)}


def changes_shape(name: str, *more_fields: Any, only: Collection[str] = _TYPES) -> type[Struct]:
    """The shape of a change: any field of `TenantConfig`, where null gives up the own value."""
    fields = []
    for field in only:
        kind = _TYPES[field]
        if field in LIMITS:
            kind = kind | Literal["unlimited"]
        fields.append((field, kind | None | UnsetType, UNSET))
    return msgspec.defstruct(
        name, [*more_fields, *fields], kw_only=True, forbid_unknown_fields=True
    )


def changed(own_json: str, changes: Mapping[str, object]) -> str:
    """The stored JSON after `changes`, which have been checked against a `changes_shape`."""
    _check_metadata(changes.get("metadata"))
    own = loaded(own_json)
    for field, value in changes.items():
        if value is None:
            own.pop(field, None)
        else:
            own[field] = value
    return dumped(own)


def config_of(*layers_json: str) -> TenantConfig:
    """The settings that layers of stored values add up to. Later layers win."""
    values: Values = {}
    for layer in layers_json:
        values |= read_values(layer, _TYPES)
    return TenantConfig(**values)


def read_values(own_json: str, fields: Collection[str]) -> Values:
    """Those of `fields` that are set, as `TenantConfig` holds them."""
    values = {}
    for field, value in loaded(own_json).items():
        if field in fields:
            with suppress(msgspec.ValidationError):
                values[field] = _read(field, value)
    return values


def quota_of(stored: Values) -> Quota:
    return msgspec.convert({name: stored.get(name) for name in Quota.__struct_fields__}, Quota)


def loaded(text: str) -> Values:
    return msgspec.json.decode(text, type=Values)


def dumped(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _read(field: str, value: object) -> object:
    if field in LIMITS and value == UNLIMITED:
        return None
    if _TYPES[field] is Quota:
        return quota_of(msgspec.convert(value, Values))
    return msgspec.convert(value, _TYPES[field])


def _check_metadata(metadata: object) -> None:
    level = [metadata]
    for _ in range(MAX_METADATA_DEPTH):
        containers = [each.values() if isinstance(each, dict) else each for each in _nested(level)]
        level = [child for container in containers for child in container]
    if _nested(level):
        raise InvalidField("metadata", f"is nested more than {MAX_METADATA_DEPTH} levels deep")
    size_bytes = len(msgspec.json.encode(metadata))
    if size_bytes > MAX_METADATA_BYTES:
        raise InvalidField(
            "metadata", f"has {size_bytes} bytes as JSON; the limit is {MAX_METADATA_BYTES}"
        )


def _nested(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list)]
