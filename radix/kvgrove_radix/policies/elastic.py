"""Each tenant has a reserve, which others borrow while it is unused."""

from kvgrove_radix.policies.weighted_lru import WeightedLruPolicy


class ElasticPolicy(WeightedLruPolicy):
    """Only pages beyond a reserve are spare, so only borrowers lose any.

    Pages that were used recently go by weighted share, and older ones by weighted LRU.
    """

    name = "elastic"
    keeps_reserves = True
    protects_recent = True
