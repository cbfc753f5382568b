"""Who loses an entry when a tier is full. An entry here is one page of one byte."""

from collections import Counter

from kvgrove.engine.tiers.entries import Entry, Standing
from kvgrove.engine.tiers.tier import Tier
from kvgrove.protocol import TierTerms
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules, Share

NOW = 1000.0


def make_tier(pages, **shares):
    return Tier(pages, 1, PrefixCache(100, 1, Rules(shares=shares)).accounts)


def put(tier, tenant_id, pages, kept_until=NOW):
    for page in pages:
        tier.put(Entry(tenant_id, page, [b"%d" % page], Standing(kept_until)), lambda: None, NOW)


def kept(tier, tenant_id):
    return sorted(entry.first_page for entry in tier.entries(tenant_id))


def test_busy_tenants_end_up_with_shares_by_weight_and_a_small_one_keeps_its_own():
    tier = make_tier(44, heavy=Share(weight=3))
    put(tier, "small", range(4), NOW - 500)
    for tenant_id in ("light", "heavy"):
        put(tier, tenant_id, range(100))
    counts = Counter(entry.tenant_id for entry in tier.entries(None))
    assert counts == {"small": 4, "light": 10, "heavy": 30}


def test_the_oldest_goes_first_and_a_prefix_goes_from_its_end():
    tier = make_tier(4)
    put(tier, "a", range(6), NOW - 1)
    assert kept(tier, "a") == [0, 1, 2, 3]
    put(tier, "a", [8, 9])
    assert kept(tier, "a") == [0, 1, 8, 9]


def test_leases_outlast_other_traffic_but_not_a_reserve():
    tier = make_tier(10, reserved=Share(reserved_tokens=30))
    put(tier, "leased", range(9), NOW + 60)
    put(tier, "busy", range(50))
    assert len(kept(tier, "leased")) == 9
    put(tier, "reserved", range(50), NOW - 500)
    assert [len(kept(tier, each)) for each in ("leased", "busy", "reserved")] == [7, 0, 3]


def test_a_cap_holds_at_once_and_0_keeps_a_tenant_out():
    tier = make_tier(100)
    put(tier, "a", range(10))
    tier.configure({"a": TierTerms(max_tokens=3), "b": TierTerms(max_tokens=0)}, NOW)
    put(tier, "b", range(10))
    assert (kept(tier, "a"), kept(tier, "b")) == ([0, 1, 2], [])
    assert (tier.report().written_tokens, tier.report().evicted_tokens) == (10, 7)
