"""Sessions beside a tier, through a real engine whose pool has room for one of them."""

import pytest

from kvgrove.protocol import Purge, SessionQuery
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.driving import Driver
from tests.engine.tiers.driving import Tiered, prompt
from tests.radix.invariants import check_cache

CONTEXT = prompt(1)


@pytest.fixture
def paused(tiny_model, tmp_path):
    """Starts an engine with a session that returns every minute, and is now only in the tier."""

    def start(rules=None):
        tiered = Tiered(
            tiny_model,
            tmp_path,
            rules=rules,
            host_cache_gb=0.1,
            disk_cache_gb=0,
            max_session_wait_seconds=300,
        )
        for tokens in (170, 180, 190):
            tiered.skip(60)
            tiered.one(CONTEXT[:tokens], session_id="s")
        tiered.flood()
        return tiered

    return start


def pooled_tokens_after(tiered, seconds):
    tiered.skip(seconds)
    tiered.engine.expire()
    while tiered.engine.has_work:
        assert tiered.engine.step() == []
    check_cache(tiered.engine.cache, [])
    return tiered.engine.cache.lookup(Namespace("a"), as_tokens(CONTEXT))


def test_a_session_is_restored_shortly_before_it_is_expected_and_at_no_charge(paused, tiny_model):
    tiered = paused()
    before = tiered.engine.stats(0)
    assert pooled_tokens_after(tiered, 20) == 0
    assert pooled_tokens_after(tiered, 35) == 190
    after = tiered.engine.stats(0)
    assert (after.forward_tokens, after.held_tokens) == (before.forward_tokens, 0)
    assert after.tenants["a"].hit_tokens == before.tenants["a"].hit_tokens
    cold = Driver(tiny_model, enable_prefix_caching=False).one(CONTEXT, max_tokens=4)
    assert tiered.one(CONTEXT, session_id="s").token_ids == cold.token_ids


@pytest.mark.parametrize("query", [Purge(0, "a"), SessionQuery(0, "a", "s", "close")])
@pytest.mark.parametrize("seconds_before", [0, 55])
def test_a_purge_or_a_close_leaves_nothing_of_it(paused, query, seconds_before):
    tiered = paused()
    pooled_tokens_after(tiered, seconds_before)
    tiered.ask(query)
    assert pooled_tokens_after(tiered, 55) == 0
    assert not tiered.engine.scheduler.sessions.tracker.tenants


def test_a_request_takes_the_pages_of_a_restore_that_is_under_way(paused):
    tiered = paused()
    tiered.skip(55)
    tiered.engine.expire()
    assert tiered.engine.stats(0).held_tokens > 0
    assert tiered.one(prompt(2, 240), tenant="b").finish.reason == "length"
    assert tiered.engine.stats(0).held_tokens == 0


def test_a_tenants_idle_limit_is_not_prolonged(paused):
    assert pooled_tokens_after(paused(Rules(shares={"a": Share(max_idle_seconds=90)})), 55) == 0
