"""The adaptive policy."""

from kvgrove_radix.policies.elastic import ElasticPolicy


class AdaptivePolicy(ElasticPolicy):
    """It evicts as `elastic` does until it has learnt better."""

    name = "adaptive"
