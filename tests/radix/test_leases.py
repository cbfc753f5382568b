"""Sessions, leases, pins, published prefixes and purges."""

import pytest

from kvgrove_radix.report import session_report
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.radix.driving import END, A, B, acquire, cached, cached_pages, insert, new_cache
from tests.radix.invariants import check_cache

SYSTEM = list(range(16))


def flood(cache, namespace=B):
    for index in range(40):
        insert(cache, [1000 + index] * 16, namespace)
    check_cache(cache, [])


def loss(cache, token_ids):
    tokens = as_tokens([*token_ids, END])
    handle = acquire(cache, A, tokens)
    found = cache.loss(handle, tokens)
    cache.release(handle)
    return found


@pytest.mark.parametrize("fork_session", ["parent", "own"])
def test_a_parent_that_idles_through_eight_forks_still_hits_and_is_freed_after_its_ttl(
    fork_session,
):
    cache = new_cache(pages=128)
    parent = [*SYSTEM, *[50] * 22]
    insert(cache, parent, session="parent")
    for fork in range(8):
        session = "parent" if fork_session == "parent" else f"fork {fork}"
        for turn in range(1, 4):
            insert(cache, [*SYSTEM, *[60 + fork] * 8 * turn, 99], session=session)
            flood(cache)
    assert cached(cache, parent) == len(parent)

    cache.advance(1199)
    assert cached(cache, parent) == len(parent)
    cache.advance(1200)
    check_cache(cache, [])
    shared_pages = 0 if fork_session == "parent" else 4
    assert cache.accounts["a"].used_pages == shared_pages
    assert not cache.leases.sessions["a"]
    assert loss(cache, parent) == ("expired", len(parent) - 4 * shared_pages)


def test_each_branch_has_its_own_deadline_which_use_renews():
    cache = new_cache(a=Share(session_ttl_seconds=10))
    old, used = [*SYSTEM, *[50] * 8], [*SYSTEM, *[60] * 8]
    insert(cache, old, session="s")
    insert(cache, used, session="s")
    cache.advance(9)
    insert(cache, [*used, 1, 2], session="s")
    cache.advance(15)
    assert (cached(cache, old), cached(cache, used)) == (16, 24)

    session = cache.leases.find("a", "s")
    cache.leases.extend(session, 100)
    cache.advance(114)
    report = session_report(cache, session)
    assert (report.branches, report.own_tokens, report.expires_in_seconds) == (1, 28, 1)
    cache.advance(115)
    assert cached_pages(cache) == 0


def test_an_extension_holds_for_the_turns_that_follow_it():
    cache = new_cache(a=Share(session_ttl_seconds=10))
    insert(cache, SYSTEM, session="s")
    cache.leases.extend(cache.leases.find("a", "s"), 100)
    insert(cache, turn := [*SYSTEM, *[50] * 8], session="s")
    cache.advance(99)
    assert cached(cache, turn) == 24
    cache.advance(100)
    assert cached_pages(cache) == 0


def test_closing_a_session_frees_what_only_it_used():
    cache = new_cache()
    insert(cache, [*SYSTEM, *[50] * 9], session="s")
    insert(cache, [*SYSTEM, *[60] * 8])
    assert cache.leases.close(cache.leases.find("a", "s"), "purged") == 3
    assert cached_pages(cache) == 6
    assert loss(cache, [*SYSTEM, *[50] * 12]) == ("purged", 9)


def test_past_the_cap_the_least_recent_session_loses_only_its_protection():
    cache = new_cache(a=Share(max_sessions=2))
    for name in (1, 2, 1, 3):
        insert(cache, [name] * 8, session=str(name))
    assert (list(cache.leases.sessions["a"]), cached(cache, [2] * 8)) == (["1", "3"], 8)
    flood(cache)
    assert [cached(cache, [name] * 8) for name in (1, 2, 3)] == [8, 0, 8]


def test_a_lease_yields_last_and_at_its_deadline_only_loses_its_protection():
    cache = new_cache()
    insert(cache, range(30), lease_seconds=5)
    flood(cache)
    assert cached(cache, range(30)) == 30
    insert(cache, [7] * 4 * 58, B)
    assert loss(cache, range(30)) == ("evicted", 6)
    cache.advance(5)
    assert cached(cache, range(30)) == 24
    flood(cache)
    assert cached(cache, range(30)) == 0


def test_the_idle_age_frees_only_what_nothing_leases():
    cache = new_cache(a=Share(max_idle_seconds=10))
    insert(cache, [1] * 8)
    insert(cache, [2] * 8, session="s")
    cache.advance(6)
    insert(cache, [3] * 8)
    cache.advance(10)
    assert [cached(cache, [each] * 8) for each in (1, 2, 3)] == [0, 8, 8]


@pytest.mark.parametrize(("seconds", "kept_tokens"), [(14, 8), (15, 0)])
def test_the_idle_age_counts_from_a_leases_end_though_nothing_ran_then(seconds, kept_tokens):
    cache = new_cache(a=Share(max_idle_seconds=10))
    insert(cache, [1] * 8, lease_seconds=5)
    cache.advance(seconds)
    assert cached(cache, [1] * 8) == kept_tokens


def test_a_purge_of_all_does_not_walk_the_tree_for_each_tenant(monkeypatch):
    cache, walks = new_cache(), []
    insert(cache, SYSTEM, OPERATOR)
    for index in range(20):
        insert(cache, [*SYSTEM, 50], Namespace(str(index)), session="s")
    nodes = cache.tree.nodes
    monkeypatch.setattr(cache.tree, "nodes", lambda *whose: walks.append(whose) or nodes(*whose))
    assert (cache.purge(None), len(walks)) == (24, 2)
    assert not any(cache.leases.sessions.values())


def test_a_pin_outlasts_pressure_and_purges_and_is_replaced_by_name():
    cache = new_cache(a=Share(max_pinned_tokens=256))
    insert(cache, range(30))
    insert(cache, range(30), pin="p")
    flood(cache, A)
    cache.purge(None)
    assert cached(cache, range(30)) == 30
    assert insert(cache, [5] * 4 * 25, pin="p") == (4 * 25, 4 * 24)
    insert(cache, [5] * 4 * 24, pin="p")
    assert cache.accounts["a"].pinned_pages == 24
    cache.forget("a")
    assert cache.pool.allocator.free_pages == 64


def test_ten_tenants_share_a_published_prefix_to_its_last_token_and_nothing_after_it():
    cache, published = new_cache(), range(22)
    insert(cache, published, OPERATOR, pin="p")
    for index in range(10):
        tenant = Namespace(str(index))
        assert cached(cache, [*published, 50, 51, 52], tenant) == 22
        insert(cache, [*published, 50, 51, 52], tenant)
        assert cached(cache, [*published, 50, 51, 52], tenant) == 25
    assert cached(cache, [*published, 50], OPERATOR) == 22
    assert cached_pages(cache) == 6 + 10 * 2
    check_cache(cache, [])


def test_a_tenants_longer_entry_from_before_a_publication_is_still_found():
    cache = new_cache()
    insert(cache, range(30))
    insert(cache, range(12), OPERATOR)
    assert (cached(cache, range(30)), cached(cache, range(30), B)) == (30, 12)


def test_an_unpinned_published_prefix_goes_only_after_the_entries_that_continue_it():
    cache = new_cache(policy="elastic", a=Share(reserved_tokens=8))
    insert(cache, SYSTEM, OPERATOR)
    insert(cache, range(24))
    flood(cache)
    assert cached(cache, range(24)) == 24
    cache.configure(Rules("weighted_lru"))
    flood(cache)
    assert cached(cache, range(24)) == 0


def test_a_request_in_flight_does_not_bring_purged_pages_back():
    cache, tokens = new_cache(), as_tokens(range(30))
    handle = acquire(cache, A, tokens)
    cache.publish(handle, tokens, 18)
    assert cache.purge("a") == 5
    check_cache(cache, [handle])
    cache.publish(handle, tokens, 30)
    assert cached(cache, tokens) == 0
    cache.release(handle)
    assert cache.pool.allocator.free_pages == 64
