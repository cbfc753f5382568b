"""Twins that resume from each kind of snapshot, against transformers in float32."""

from unittest.mock import Mock

import pytest

from kvgrove.engine.sessions.returns import Pauses
from kvgrove.engine.tiers import search
from kvgrove.protocol import Caching, SessionQuery, Urgency
from kvgrove_radix.tree.node import OPERATOR
from tests.engine.driving import Driver
from tests.engine.tiers.driving import PERSISTS, Tiered, check_announced_writes
from tests.families.test_engine import KERNELS, OPTIONS, Twin
from tests.models.running import random_tokens

PROMPT = random_tokens(61)
POOL_TOKENS = 4096


# Gated delta net, Mamba-2, short convolution and windows.
@pytest.fixture(scope="module", params=["qwen3.5", "nemotron-h", "lfm2", "gemma4-small"])
def twin(request, tmp_path_factory):
    return Twin(request.param, tmp_path_factory.mktemp("twin"))


@pytest.fixture(params=KERNELS)
def settings(request):
    return {"device": "cpu", "kernels": request.param, "max_num_batched_tokens": 23}


def resumed_at(twin, driver, prompt, **options):
    [reply] = driver.batch([prompt], **OPTIONS, **options)
    twin.check(prompt, reply)
    return reply.finish.cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
def test_every_kind_of_snapshot_resumes(twin, settings, overlaps, monkeypatch):
    monkeypatch.setattr("kvgrove_radix.placement.TAIL_GAP_TOKENS", 16)
    driver = Driver(twin.folder, async_scheduling=overlaps, **settings)
    first = driver.one(PROMPT, caching=Caching(snapshots=(3, 60)), **OPTIONS)
    turn = [*PROMPT, *first.token_ids, 7]
    assert resumed_at(twin, driver, [*PROMPT[:3], 7, 8]) == 3, "named"
    assert resumed_at(twin, driver, [*PROMPT[:60], 7, 8]) == 60, "the prompt's end"
    assert resumed_at(twin, driver, turn) == len(turn) - 2, "the reply's end"
    assert resumed_at(twin, driver, [*PROMPT[:50], 7, 8]) == 48, "optional"
    assert resumed_at(twin, driver, [*PROMPT[:39], 7, 8]) < 39
    assert resumed_at(twin, driver, [*PROMPT[:39], 9, 8]) > 23, "a branch"


def test_a_reply_that_stops_under_overlap_leaves_a_right_snapshot(twin, settings):
    """The step in flight has already fed the stop token to the state."""
    driver = Driver(twin.folder, async_scheduling=True, **settings)
    [token_id] = driver.one(PROMPT[:20], tenant="b", max_tokens=1).token_ids
    driver.one(PROMPT[:20], stop_token_ids=(token_id,))
    assert resumed_at(twin, driver, [*PROMPT[:20], token_id, 7]) == 21
    assert resumed_at(twin, driver, [*PROMPT[:20], token_id + 1, 7]) == 19


def test_a_tenant_resumes_from_a_published_snapshot(twin, settings):
    driver = Driver(twin.folder, **settings)
    driver.one(PROMPT[:37], tenant=OPERATOR.tenant_id, max_tokens=0, caching=Caching(pin="p"))
    assert [resumed_at(twin, driver, PROMPT, tenant=each) for each in "aab"] == [37, 60, 37]


def tiered(twin, tmp_path, terms=None, **settings):
    return Tiered(twin.folder, tmp_path / "disk", terms, kv_cache_tokens=POOL_TOKENS, **settings)


def evict_all(engine):
    pool, account = engine.engine.cache.pool, engine.engine.cache.accounts["a"]
    count = pool.allocator.capacity_pages
    pool.free(account, pool.allocate(account, count, count))
    engine.skip(0)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_snapshot_comes_back_from_a_tier(twin, settings, tmp_path, tier):
    sizes = {"host_cache_gb": 0.0, "disk_cache_gb": 0.0, f"{tier}_cache_gb": 0.1}
    engine = tiered(twin, tmp_path, **settings, **sizes)
    engine.one(PROMPT, snapshots=(21, 60))
    evict_all(engine)
    named = Caching(snapshots=(21,))
    assert resumed_at(twin, engine, [*PROMPT[:21], 7, 8], caching=named) == 21
    restored_tokens = engine.tier(tier).restored_tokens
    assert resumed_at(twin, engine, [*PROMPT[:21], 9, 8], caching=named) == 21
    assert engine.tier(tier).restored_tokens == restored_tokens, "it is in the pool again"
    assert resumed_at(twin, engine, PROMPT) == 60


def test_a_step_announces_the_states_and_snapshots_that_it_writes(twin, monkeypatch):
    driver = Driver(twin.folder, device="cpu", kv_cache_tokens=POOL_TOKENS)
    check_announced_writes(driver.engine, monkeypatch)
    driver.one(PROMPT, max_tokens=2, caching=Caching(snapshots=(21,)))
    assert driver.one([*PROMPT[:21], 7, 8], max_tokens=2).finish.cached_tokens == 21


def test_a_restore_that_fails_half_way_computes_the_state(twin, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("kvgrove.engine.tiers.budgets.MOST_ENTRY_PAGES", 1)
    engine = tiered(twin, tmp_path, PERSISTS, **settings)
    engine.one(PROMPT, max_tokens=1)
    evict_all(engine)
    entries = engine.engine.tiers.disk.entries("a")
    last_page = max(entry.first_page for entry in entries)
    damaged = {entry.name for entry in entries if entry.first_page == last_page}
    for path in engine.files():
        if path.name in damaged:
            path.unlink()
    assert resumed_at(twin, engine, PROMPT) == 0
    assert engine.tier().damaged_tokens


def test_closing_a_session_erases_its_snapshots_from_disk(twin, tmp_path):
    engine = tiered(twin, tmp_path, PERSISTS)
    engine.one(PROMPT, session_id="s")
    engine.skip(0)
    assert resumed_at(twin, engine.restarted(), PROMPT) == 60
    engine.ask(SessionQuery(0, "a", "s", "close"))
    assert engine.files() == []


def test_a_search_of_the_tiers_tries_only_pages_that_have_a_snapshot(twin, tmp_path, monkeypatch):
    engine = tiered(twin, tmp_path, PERSISTS)
    document = random_tokens(200)
    engine.one(document, snapshots=(21, 199))
    evict_all(engine)
    tried = Mock(wraps=search.snapshot_digests)
    monkeypatch.setattr(search, "snapshot_digests", tried)
    assert engine.cached([*document[:180], 7, 8]) == 21
    assert 0 < tried.call_count <= 2 * 16, "one page, in `protect` and at admission"


def test_a_prefetch_that_fails_half_way_is_dropped(twin, tmp_path, monkeypatch):
    monkeypatch.setattr(Pauses, "quantile_seconds", lambda self, fraction: 50.0)
    engine = tiered(twin, tmp_path, PERSISTS, max_session_wait_seconds=300)
    first = engine.one(PROMPT)
    turn = [*PROMPT, *first.token_ids, 7]
    turn += engine.one(turn).token_ids
    evict_all(engine)
    for path in engine.files():
        path.unlink()
    engine.skip(60)
    engine.step()
    engine.drain()
    assert engine.tier().damaged_tokens
    twin.check(turn, engine.batch([turn], **OPTIONS)[0])


def test_a_reply_that_is_preempted_under_overlap_keeps_the_token_in_flight(twin):
    driver = Driver(twin.folder, async_scheduling=True, max_num_seqs=1)
    slow = driver.submit(PROMPT, **OPTIONS)
    while len(driver.replies[slow].token_ids) < 2:
        driver.step()
    driver.one(PROMPT[:5], urgency=Urgency(priority=1))
    twin.check(PROMPT, reply := driver.replies[slow])
    assert driver.engine.stats(0).preemptions == 1
    assert reply.finish.forward_tokens == len(PROMPT) + len(reply.token_ids) - 1
