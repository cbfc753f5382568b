"""The authenticated holder of a key. These are snapshots: a change makes new ones."""

import hmac
from dataclasses import dataclass, field
from typing import Literal, get_args

from kvgrove_tenants.directory.config import Quota, TenantConfig

AdminScope = Literal["read", "provision", "operate"]
TenantScope = Literal["inference", "usage", "cache", "adapters"]
TENANT_SCOPES: tuple[TenantScope, ...] = get_args(TenantScope)


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of a tenant's key."""

    tenant_id: str  # the cache namespace; never reused
    tenant_name: str
    config: TenantConfig
    key_id: str
    key_quota: Quota
    # Derived from the tenant's data key. It keys the hash under which an end user is known.
    end_user_hash_key: bytes = field(repr=False)
    prompt_hash_key: bytes = field(default=b"", repr=False)  # for fingerprints and traces
    storage_key: bytes = field(default=b"", repr=False)  # for what is stored encrypted
    scopes: frozenset[TenantScope] = frozenset(TENANT_SCOPES)


@dataclass(frozen=True, slots=True)
class Admin:
    """The holder of an admin key."""

    name: str
    scopes: frozenset[AdminScope]


def end_user_hash(caller: Caller, identifier: str) -> str:
    """The keyed hash that an end user is stored under. Empty if the request named none."""
    if not identifier:
        return ""
    return hmac.digest(caller.end_user_hash_key, identifier.encode(), "sha256")[:16].hex()
