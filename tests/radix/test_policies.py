import random

import pytest

from kvgrove_radix.accounting.accounts import Shortage
from kvgrove_radix.accounting.age_race import AgeRace
from kvgrove_radix.accounting.pool import RECENT_SECONDS
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.report import tenant_report
from kvgrove_radix.rules import Rules, Share
from tests.radix.driving import A, B, C, acquire, cached, insert, new_cache
from tests.radix.invariants import check_cache

QUIET = range(80)  # 20 of the pool's 64 pages


def flood(cache, namespace=B, pools=2):
    for index in range(pools * 16):
        insert(cache, [1000 + index] * 16, namespace)
    check_cache(cache, [])


def used_pages(cache, *names):
    return [cache.accounts[name].used_pages for name in names]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_reserve_protects_a_quiet_tenant_under_the_policies_that_keep_them(policy):
    cache = new_cache(policy=policy, a=Share(reserved_tokens=80))
    insert(cache, QUIET)
    flood(cache)
    report = tenant_report(cache, cache.accounts["a"])
    if policy in ("lru", "weighted_lru"):
        assert (cached(cache, QUIET), report.evicted_by) == (0, {"b": 80})
    else:
        assert (cached(cache, QUIET), report.evicted_by) == (80, {})


def test_under_weighted_lru_what_a_tenant_keeps_rises_with_its_weight():
    kept = []
    for weight in (1, 2, 2.5, 4):
        cache = new_cache(policy="weighted_lru", a=Share(weight=weight))
        insert(cache, QUIET)
        flood(cache)
        kept.append(cached(cache, QUIET))
    assert kept[0] == 0 < kept[2] < kept[3] == 80
    assert kept == sorted(kept)


@pytest.mark.parametrize(("policy", "pages"), [("elastic", 64), ("hard_partition", 44)])
def test_an_unused_reserve_is_lent_and_a_partition_is_not(policy, pages):
    cache = new_cache(policy=policy, a=Share(reserved_tokens=80))
    flood(cache)
    assert used_pages(cache, "b") == [pages]
    insert(cache, QUIET)
    assert used_pages(cache, "a", "b") == [20, 44]


def test_tenants_without_a_partition_use_the_remainder_together():
    cache = new_cache(policy="hard_partition", a=Share(reserved_tokens=128))
    flood(cache, A)
    flood(cache, B)
    insert(cache, range(40), C)
    assert used_pages(cache, "a", "b", "c") == [32, 22, 10]
    acquire(cache, B, range(100))
    assert acquire(cache, C, range(500, 540)) is Shortage.REMAINDER
    assert acquire(cache, A, range(129)) is Shortage.OWN


@pytest.mark.parametrize("policy", POLICIES)
def test_a_cap_counts_running_and_cached_pages(policy):
    cache = new_cache(policy=policy, a=Share(max_tokens=42))
    flood(cache, A)
    running = acquire(cache, A, range(24))
    assert (used_pages(cache, "a"), cache.accounts["a"].cached_pages) == ([10], 4)
    assert cache.grow(running, 41) is Shortage.OWN


@pytest.mark.parametrize("first", POLICIES)
@pytest.mark.parametrize("second", POLICIES)
def test_a_switch_of_policy_loses_nothing_and_keeps_the_order(first, second):
    cache = new_cache(pages=6, policy=first)
    for namespace in (B, A, C):
        insert(cache, range(8), namespace)
    cache.advance(RECENT_SECONDS)
    cache.configure(Rules(second))
    assert cache.pool.allocator.free_pages == 0
    insert(cache, range(100, 108), C)
    assert [cached(cache, range(8), each) for each in (B, A, C)] == [0, 8, 8]


def test_reserves_beyond_the_pool_shrink_in_proportion():
    cache = new_cache(policy="elastic", a=Share(reserved_tokens=768), b=Share(reserved_tokens=256))
    assert [cache.accounts[name].floor_pages for name in "ab"] == [48, 16]


def test_a_replays_pool_of_no_pages_takes_a_reserve_that_its_cap_cancels():
    cache = new_cache(pages=0, policy="elastic", a=Share(reserved_tokens=8, max_tokens=0))
    assert cache.accounts["a"].floor_pages == 0


def test_the_race_is_won_by_the_greatest_age_over_weight():
    rng, race, entries, now = random.Random(0), AgeRace(), {}, 0
    for _ in range(5000):
        now += rng.choice([0, 1, 30])
        entrant = rng.randrange(40)
        if rng.random() < 0.3:
            race.withdraw(entrant)
            entries.pop(entrant, None)
        elif rng.random() < 0.3:
            entries[entrant] = (now - rng.randrange(500), rng.choice([1, 2, rng.uniform(0.1, 9)]))
            race.enter(entrant, *entries[entrant])
        scores = {each: (now - since) / weight for each, (since, weight) in entries.items()}
        assert scores.get(race.oldest(now), 0) == pytest.approx(max(scores.values(), default=0))
