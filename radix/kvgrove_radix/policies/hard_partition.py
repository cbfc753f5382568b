"""Each reserve is a fixed share that is never lent. Tenants without one share the remainder."""

from kvgrove_radix.policies.elastic import ElasticPolicy


class HardPartitionPolicy(ElasticPolicy):
    """A tenant with a partition evicts its own pages. The remainder goes as in `elastic`."""

    name = "hard_partition"
    lends = False
