"""Who loses an entry when a tier is full. An entry here is one page of one byte."""

from collections import Counter
from random import Random

import pytest

from kvgrove.engine.tiers.entries import Retention, TierEntry
from kvgrove.engine.tiers.fair_queue import FairQueue
from kvgrove.engine.tiers.tier import Tier
from kvgrove.protocol import TierTerms
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules, Share

NOW = 1000.0


def make_tier(pages, **shares):
    return Tier(pages, 1, PrefixCache(100, 1, Rules(shares=shares)).accounts)


def put(tier, tenant_id, pages, kept_until=NOW):
    for page in pages:
        tier.put(TierEntry(tenant_id, page, [b"%d" % page], Retention(kept_until)), lambda: True)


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


def test_leases_rank_a_tenants_own_entries_and_add_nothing_to_its_share():
    tier = make_tier(13, reserved=Share(reserved_tokens=31))
    put(tier, "leased", range(20, 24))
    put(tier, "leased", range(9), NOW + 60)
    put(tier, "reserved", range(50), NOW - 500)
    put(tier, "busy", range(50))
    assert [len(kept(tier, each)) for each in ("busy", "reserved")] == [3, 4 + 3]
    assert kept(tier, "leased") == [0, 1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_no_flood_or_lease_takes_an_entry_from_a_tenant_within_its_weighted_share(seed):
    random = Random(seed)
    weights = {name: random.choice([1, 3, 100]) for name in "abcd"}
    tier = make_tier(200, **{name: Share(weight=weight) for name, weight in weights.items()})
    for first_page in range(0, 4000, 100):
        before = {name: tier.pages_of(name) for name in weights}
        pages = range(first_page, first_page + random.randrange(100))
        put(tier, random.choice("abcd"), pages, NOW + random.choice([-60, 0, 86400]))
        for name, weight in weights.items():
            assert tier.pages_of(name) >= min(before[name], 200 * weight // sum(weights.values()))
    assert tier.report().evicted_tokens > 0


def test_reads_and_writes_go_by_weight_and_a_late_tenant_has_saved_up_nothing():
    queue = FairQueue(PrefixCache(100, 1, Rules(shares={"heavy": Share(weight=3)})).accounts)

    def served(tenant_ids, count):
        picks = Counter()
        for _ in range(count):
            tenant_id = queue.pick(tenant_ids)
            queue.charge(tenant_id, 3)
            picks[tenant_id] += 1
        return picks

    assert served(["light", "heavy"], 40) == {"light": 10, "heavy": 30}
    assert served(["light", "heavy", "late"], 50) == {"light": 10, "heavy": 30, "late": 10}


def test_a_cap_holds_at_once_and_0_keeps_a_tenant_out():
    tier = make_tier(100)
    put(tier, "a", range(10))
    tier.configure({"a": TierTerms(max_tokens=3), "b": TierTerms(max_tokens=0)}, NOW)
    put(tier, "b", range(10))
    assert (kept(tier, "a"), kept(tier, "b")) == ([0, 1, 2], [])
    assert (tier.report().written_tokens, tier.report().evicted_tokens) == (10, 7)
