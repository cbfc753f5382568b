"""Rules, and changes to them, in the words of `PATCH /admin/cache`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share

UNLIMITED = "unlimited"
PIN_LIMIT = "cache_max_pinned_tokens"  # the one limit whose null is a default, and not unlimited

PolicyName = str
if not TYPE_CHECKING:
    PolicyName = Literal[tuple(POLICIES)]
_Tokens = Annotated[int, Meta(ge=0, le=2**53 - 1)]
_Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]


class TenantSetting(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Without `cache_`, each name is that of a field of `Share`."""

    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] | UnsetType = UNSET
    cache_reserved_tokens: _Tokens | UnsetType = UNSET
    cache_max_tokens: _Tokens | Literal["unlimited"] | UnsetType = UNSET
    cache_max_pinned_tokens: _Tokens | Literal["unlimited"] | UnsetType | None = UNSET
    cache_max_idle_seconds: _Seconds | Literal["unlimited"] | UnsetType = UNSET
    session_ttl_seconds: _Seconds | UnsetType = UNSET
    max_sessions: _Tokens | UnsetType = UNSET

    def applied_to(self, share: Share) -> Share:
        values: dict[str, Any] = {
            name.removeprefix("cache_"): _unlimited(name) if value == UNLIMITED else value
            for name, value in _given(self).items()
        }
        return replace(share, **values)


class Setting(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What is left out stays as it is."""

    policy: PolicyName | UnsetType = UNSET
    max_pinned_fraction: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET
    session_branches: Annotated[int, Meta(ge=1, le=1024)] | UnsetType = UNSET
    tenants: dict[str, TenantSetting] = {}

    def applied_to(self, rules: Rules) -> Rules:
        shares = {
            tenant: setting.applied_to(rules.share_of(tenant))
            for tenant, setting in self.tenants.items()
        }
        values = {name: value for name, value in _given(self).items() if name != "tenants"}
        return replace(rules, shares=rules.shares | shares, **values)


def difference(before: Rules, after: Rules) -> Setting:
    """The setting that makes `after` of `before`."""
    tenants = {
        tenant: TenantSetting(**values)
        for tenant in sorted(before.shares.keys() | after.shares.keys())
        if (values := _changed(TenantSetting, before.share_of(tenant), after.share_of(tenant)))
    }
    return Setting(**_changed(Setting, before, after), tenants=tenants)


def _unlimited(name: str) -> int | None:
    """What a `Share` holds for a limit that is lifted."""
    return NO_PIN_LIMIT if name == PIN_LIMIT else None


def _given(setting: Struct) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(setting).items() if value is not UNSET}


def _changed(shape: type[Struct], before: object, after: object) -> dict[str, Any]:
    values = {}
    for name in shape.__struct_fields__:
        old, new = (getattr(each, name.removeprefix("cache_"), None) for each in (before, after))
        if old != new:
            values[name] = UNLIMITED if new == _unlimited(name) else new
    return values
