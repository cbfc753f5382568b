"""Eviction policies, one a file."""

from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.policies.lru import LruPolicy

POLICIES: dict[str, type[EvictionPolicy]] = {policy.name: policy for policy in (LruPolicy,)}
