import random
from functools import cache
from itertools import combinations

import pytest

from kvgrove.simulation.optimal import replay_optimal
from kvgrove.simulation.outcome import HitCounts
from kvgrove.simulation.replay import Replay, Traffic, replay_unbounded
from kvgrove.simulation.traces.server import ModelState, Server
from kvgrove.simulation.traces.trace import Extend, Purge, Unpin
from kvgrove_radix.placement import TAIL_GAP_TOKENS
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules, Share
from tests.simulation.traces import (
    BLOCK,
    block_trace,
    neighbours,
    replay,
    request,
    span,
    token_trace,
)

LRU = Rules("lru")
RECURRENT = ModelState(recurrent_pages=2)
WINDOWED = ModelState(window_tokens=6, block_pages=1)


def hits(*events, capacity=64, rules=LRU):
    return replay(token_trace(*events), capacity, rules).total.hit_tokens


@pytest.mark.parametrize(("blocks", "hit_blocks"), [(2, 2), (3, 2), (4, 3), (10**9, 3)])
def test_lru_trims_the_tail_of_the_oldest_prompt(blocks, hit_blocks):
    trace = block_trace([1, 2], [1, 3], [4], [1, 2])
    assert replay(trace, blocks * BLOCK, LRU).total == HitCounts(4, 7 * BLOCK, hit_blocks * BLOCK)


def test_a_match_ends_inside_a_page_and_never_takes_the_last_token():
    assert hits(request(span(0, 9)), request([*span(0, 6), 99, 98])) == 6
    assert hits(request(span(0, 8)), request(span(0, 8))) == 7


def test_the_next_turn_hits_the_stored_output():
    assert hits(request(span(0, 5), span(5, 6)), request(span(0, 20))) == 11


@pytest.mark.parametrize("state", [RECURRENT, WINDOWED])
def test_a_model_with_state_resumes_only_from_a_snapshot(state):
    def found(later, **facts):
        first = request(span(0, 30), span(30, 600), **facts)
        trace = token_trace(first, request(later), server=Server(state=state))
        return replay(trace, 10**6, LRU).total.hit_tokens

    assert found([*span(0, 10), 999]) == 0
    assert found([*span(0, 10), 999], snapshots=(9, 28)) == 9
    assert found([*span(0, 600), 999]) == 29 + TAIL_GAP_TOKENS
    assert found(span(0, 700)) == 630


def test_what_was_not_stored_or_not_computed_is_not_hit():
    assert hits(request(span(0, 9), store=False), request(span(0, 9))) == 0
    assert hits(request(span(0, 9), uncomputed_tokens=4), request(span(0, 9))) == 5


def test_tenants_and_salts_share_only_what_is_published():
    prompt = span(0, 12)
    assert hits(request(prompt), request(prompt, tenant="b"), request(prompt, salt="s")) == 0
    published = request(prompt[:6], tenant="", counted=False)
    assert hits(published, request(prompt), request(prompt, tenant="b")) == 12


@pytest.mark.parametrize("rules", [LRU, Rules("hard_partition"), Rules("adaptive")])
def test_a_request_larger_than_the_pool_is_refused_and_takes_nothing(rules):
    trace = token_trace(request(span(0, 9)), request(span(100, 65)), request(span(0, 9)))
    assert replay(trace, 64, rules).total == HitCounts(3, 83, 8, refused_requests=1)
    assert replay(trace, 1, rules).total == HitCounts(3, 83, 0, refused_requests=3)


def test_a_cap_refuses_a_long_prompt_and_cuts_a_long_output():
    rules = Rules(shares={"a": Share(max_tokens=16)})
    events = request(span(0, 17)), request(span(0, 5), span(5, 40)), request(span(0, 16))
    assert replay(token_trace(*events), 64, rules).total == HitCounts(3, 38, 15, refused_requests=1)


def test_shares_in_a_trace_of_blocks_are_in_tokens():
    trace = block_trace([1, 2], [3, 4], [1, 2])
    rules = Rules(shares={"a": Share(max_tokens=3 * BLOCK)})
    assert replay(trace, 100 * BLOCK, rules).total.hit_tokens == BLOCK


def test_a_running_request_holds_its_pages():
    def after(seconds):
        flood = [request(span(100 * i, 32), at=1) for i in (1, 2, 3)]
        first = request(span(0, 9), span(9, 12), running_seconds=seconds)
        return hits(first, *flood, request(span(0, 9), at=9))

    assert (after(0.5), after(8)) == (0, 8)


def test_requests_that_do_not_fit_together_take_turns():
    events = [request(span(100 * i, 40), running_seconds=9) for i in range(4)]
    assert replay(token_trace(*events), 64, LRU).total == HitCounts(4, 160, 0)


FLOOD = [request(span(100 * i, 32), at=1) for i in (1, 2, 3)]


def test_sessions_leases_and_pins_protect_until_they_end():
    again = request(span(0, 9), at=50)
    assert hits(request(span(0, 9)), *FLOOD, again) == 0
    for claim in ({"session": "s"}, {"leases": ((9, 5.0),)}, {"pin": "p"}):
        assert hits(request(span(0, 9), **claim), *FLOOD, again) == 8
    assert hits(request(span(0, 9), leases=((9, 0.5),)), *FLOOD, again) == 0
    assert hits(request(span(0, 9), pin="p"), Unpin(tenant="a", pin="p"), *FLOOD, again) == 0


def test_time_passes_as_it_did():
    first, again = request(span(0, 9), session="s"), request(span(0, 9), at=50)
    short = Rules(shares={"a": Share(session_ttl_seconds=49)})
    assert (hits(first, again), hits(first, again, rules=short)) == (8, 0)
    assert hits(first, Extend(tenant="a", session="s", seconds=60), again, rules=short) == 8
    assert hits(request(span(0, 9)), again, rules=Rules(default=Share(max_idle_seconds=49))) == 0


@pytest.mark.parametrize(
    ("purge", "left"),
    [
        (Purge(), 0),
        (Purge(tenant="a"), 0),
        (Purge(tenant="b"), 8),
        (Purge(tenant="a", session="s"), 0),
        (Purge(tenant="a", session="other"), 8),
    ],
)
def test_a_purge_takes_what_it_names(purge, left):
    assert hits(request(span(0, 9), session="s"), purge, request(span(0, 9))) == left


def test_a_reserve_keeps_the_quiet_tenant_only_under_policies_that_keep_reserves():
    trace, shares = token_trace(*neighbours()), {"quiet": Share(reserved_tokens=40)}
    for name, kept in {"lru": 0, "elastic": 160, "hard_partition": 160}.items():
        assert replay(trace, 128, Rules(name, shares=shares)).tenants["quiet"].hit_tokens == kept


def most_hit_blocks(prompts, capacity):
    """Tries every choice of what to keep after each request."""

    @cache
    def best(turn, kept):
        if turn == len(prompts):
            return 0
        path = {tuple(prompts[turn][: i + 1]) for i in range(len(prompts[turn]))}
        have = kept | path
        choices = map(frozenset, combinations(have, min(capacity, len(have))))
        trees = (c for c in choices if all(len(each) == 1 or each[:-1] in c for each in c))
        return len(path & kept) + max(best(turn + 1, tree) for tree in trees)

    return best(0, frozenset())


def test_no_choice_of_victims_beats_the_optimal_rule():
    beats_lru = 0
    for seed in range(150):
        chance = random.Random(seed)
        prompts = [chance.choices(range(2), k=chance.randint(1, 3)) for _ in range(10)]
        trace, capacity = block_trace(*prompts), chance.randint(1, 5)
        found = replay_optimal(trace, capacity * BLOCK).total.hit_tokens
        assert found == most_hit_blocks(prompts, capacity) * BLOCK, seed
        beats_lru += found > replay(trace, capacity * BLOCK, LRU).total.hit_tokens
    assert beats_lru > 50


def test_the_optimal_rule_keeps_a_page_for_a_part_of_it():
    events = []
    for turn in range(5):
        events.append(request([*span(0, 6), *span(100 + 10 * turn, 4)], tenant="quiet"))
        events += [request(span(1000 * (4 * turn + i + 1), 16), tenant="busy") for i in range(4)]
    assert replay_optimal(token_trace(*events), 24).tenants["quiet"].hit_tokens == 4 * 6


def random_event(chance, at):
    tenant, session = chance.choice(["a", "b", "c"]), chance.choice(["", "", "s", "t"])
    if (kind := chance.random()) < 0.04:
        return Purge(at_seconds=at, tenant=chance.choice([None, tenant]), session=session)
    if kind < 0.08:
        return Unpin(at_seconds=at, tenant=chance.choice(["", tenant]), pin="p")
    prompt = chance.choices(range(2), [5, 1], k=chance.randint(1, 30))
    pin = "p" * (chance.random() < 0.1)
    if kind < 0.14:
        return request(prompt, tenant="", at=at, pin=pin, counted=False)
    return request(
        prompt,
        chance.choices(range(2), k=chance.randint(0, 12)),
        tenant,
        at,
        session=session,
        pin=pin,
        running_seconds=chance.choice([0, 0, 3]),
        store=chance.random() < 0.9,
        leases=chance.choice([(), ((chance.randint(0, 40), 4.0),)]),
    )


@pytest.mark.parametrize("seed", range(25))
def test_any_traffic_replays_under_any_rules_and_leaves_nothing_held(seed):
    chance = random.Random(seed)
    server = Server(
        replicas=chance.choice([1, 1, 3]),
        max_num_batched_tokens=chance.choice([8, 512]),
        max_session_wait_seconds=chance.choice([0, 300]),
        max_num_seqs=chance.choice([2, 64]),
        host_cache_tokens=chance.choice([0, 0, 40]),
        disk_cache_tokens=chance.choice([0, 0, 80]),
        state=chance.choice([None, None, RECURRENT, WINDOWED]),
    )
    trace = token_trace(*(random_event(chance, at) for at in range(80)), server=server)
    shares = {"a": Share(reserved_tokens=24, session_ttl_seconds=5), "b": Share(max_tokens=20)}
    capacity = chance.choice([8, 40, 100])
    for name in POLICIES:
        run = Replay(Traffic.of(trace), capacity, Rules(name, shares=shares))
        total = run.run().total
        assert total.requests == sum(each.counted for each in trace.requests)
        for pool in (replica.cache.pool for replica in run.replicas):
            cached_pages = sum(each.cached_pages for each in pool.accounts.by_tenant.values())
            assert cached_pages + pool.allocator.free_pages == capacity // 4
    unbounded = replay_unbounded(trace).total.hit_tokens
    assert replay_optimal(trace, capacity).total.hit_tokens <= unbounded
