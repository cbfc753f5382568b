"""Eviction policies, one a file."""

from kvgrove_radix.policies.adaptive.policy import AdaptivePolicy
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.policies.elastic import ElasticPolicy
from kvgrove_radix.policies.hard_partition import HardPartitionPolicy
from kvgrove_radix.policies.lru import LruPolicy
from kvgrove_radix.policies.weighted_lru import WeightedLruPolicy

POLICIES: dict[str, type[EvictionPolicy]] = {
    policy.name: policy
    for policy in (LruPolicy, WeightedLruPolicy, HardPartitionPolicy, ElasticPolicy, AdaptivePolicy)
}
