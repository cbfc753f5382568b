"""Each tenant has a reserve, which others borrow while it is unused."""

from kvgrove_radix.policies.weighted_lru import WeightedLruPolicy


class ElasticPolicy(WeightedLruPolicy):
    """Only pages beyond a reserve are spare, so only borrowers lose any, by weighted LRU."""

    name = "elastic"
    keeps_reserves = True
