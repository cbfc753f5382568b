"""The values that govern the cache: the pool's settings, and the cache fields of `TenantConfig`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from kvgrove_radix.policies import POLICIES
from kvgrove_tenants.directory.config import Count
from kvgrove_tenants.directory.own_values import Values, changes_shape, loaded, read_values

CACHE_FIELDS = (
    "weight",
    "cache_reserved_tokens",
    "cache_max_tokens",
    "cache_max_pinned_tokens",
    "cache_max_idle_seconds",
    "session_ttl_seconds",
    "max_sessions",
    "max_lease_seconds",
    "cache_max_tier_tokens",
    "persist_cache",
)
SETTINGS = ("policy", "max_pinned_fraction", "session_branches")

if TYPE_CHECKING:
    PolicyName = str
    TenantCacheChanges = Struct
else:
    PolicyName = Literal[tuple(POLICIES)]
    TenantCacheChanges = changes_shape("TenantCacheChanges", only=CACHE_FIELDS)

IfVersion = Annotated[Count, Meta(description="Change nothing unless this is the last version.")]


class CacheChanges(Struct, kw_only=True, forbid_unknown_fields=True):
    """A change to the cache's settings. Null clears a value. `tenants` is by name."""

    policy: PolicyName | UnsetType | None = UNSET
    max_pinned_fraction: Annotated[float, Meta(ge=0, le=1)] | UnsetType | None = UNSET
    session_branches: Annotated[int, Meta(ge=1, le=1024)] | UnsetType | None = UNSET
    tenants: dict[str, TenantCacheChanges] | UnsetType = UNSET
    if_version: IfVersion | UnsetType | None = UNSET


def cache_values(own_json: str) -> Values:
    """The cache fields that a tenant or a plan sets itself, as `TenantConfig` holds them."""
    return read_values(own_json, CACHE_FIELDS)


def settings_of(settings_json: str) -> Values:
    """The pool's stored settings. A value that only a later release knows is skipped."""
    values = {}
    for name, value in loaded(settings_json).items():
        if name in SETTINGS:
            with suppress(msgspec.ValidationError):
                values[name] = getattr(msgspec.convert({name: value}, CacheChanges), name)
    return values
