"""Where snapshots are taken and which are kept, through the real scheduler with no model."""

import random

import pytest

from kvgrove.protocol import PromptLease, Urgency
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.node import OPERATOR, Snapshot
from kvgrove_radix.tree.removals import SnapshotMiss
from kvgrove_radix.tree.state import StateSize
from tests.engine.bookkeeping import PAGE_TOKENS, Worker
from tests.engine.fake_model import STATES, FakeEngine
from tests.radix.invariants import check_cache

RECURRENT = StateSize(PAGE_TOKENS, recurrent_pages=20, chunk_tokens=512)
WINDOW = StateSize(PAGE_TOKENS, window_tokens=128, block_pages=3, chunk_tokens=512)


def worker_with(size=RECURRENT, pool_tokens=200_000, rules=None, **limits):
    def cache(pages, _, rules):
        return StatefulCache(pages, size, rules)

    return Worker(rules, pool_tokens, kind=cache, **limits)


def positions(worker, tenant="a"):
    nodes = worker.cache.tree.nodes(tenant)
    return sorted(node.position for node in nodes if isinstance(node, Snapshot))


def flood(worker, tenant="a"):
    for _ in range(worker.cache.accounts.capacity_pages // 50):
        worker.run(tenant, 800)


@pytest.mark.parametrize("size", [RECURRENT, WINDOW])
@pytest.mark.parametrize("system_tokens", [1, 15, 16, 17, 511, 513, 3001])
def test_a_system_prompt_of_any_length_hits_whole_on_its_second_use(size, system_tokens):
    worker = worker_with(size)
    system = worker.fresh(system_tokens)
    worker.run("a", system + worker.fresh(40), snapshots=(system_tokens,))
    second = worker.run("a", system + worker.fresh(40), snapshots=(system_tokens,))
    assert (second.cached_tokens, second.snapshot_miss) == (system_tokens, None)


def test_a_snapshot_costs_no_step():
    worker = worker_with()
    worker.run("a", 300, snapshots=(100, 290))
    assert (worker.steps, positions(worker)) == (1, [100, 290, 300])


@pytest.mark.parametrize("size", [RECURRENT, WINDOW])
def test_a_next_turn_resumes_after_the_reply_or_where_the_template_drops_it(size):
    worker = worker_with(size)
    first = worker.run("a", 700, 50, snapshots=(695,))
    kept = worker.run("a", [*first.tokens, *worker.fresh(30)])
    dropped = worker.run("a", [*first.tokens[:695], *worker.fresh(30)])
    assert (kept.cached_tokens, dropped.cached_tokens) == (749, 695)


def test_a_burst_computes_what_it_shares_once_even_with_no_structure():
    worker = worker_with()
    shared = worker.fresh(333)
    burst = [worker.submit("a", shared + worker.fresh(20)) for _ in range(6)]
    worker.drain()
    assert [each.cached_tokens for each in burst] == [0] + [333] * 5


@pytest.mark.parametrize("store", [True, False])
def test_choices_compute_their_prompt_once(store):
    worker = worker_with()
    prompt = worker.fresh(900)
    choices = [worker.submit("a", prompt, 5, group="g", store=store) for _ in range(4)]
    worker.drain()
    assert [each.cached_tokens for each in choices] == [0, 899, 899, 899]
    assert bool(worker.used_tokens("a")) == store


def test_a_branch_is_explained_when_it_is_first_seen_and_hits_from_then_on():
    worker = worker_with()
    shared = worker.fresh(200)
    first, second, third = (worker.run("a", shared + worker.fresh(100)) for _ in range(3))
    assert first.snapshot_miss is None
    assert (second.cached_tokens, second.snapshot_miss) == (0, SnapshotMiss(200, None))
    assert (third.cached_tokens, third.snapshot_miss) == (200, None)


def test_a_miss_says_that_its_snapshot_was_evicted():
    worker = worker_with(pool_tokens=4000)
    system = worker.fresh(205)
    turn = worker.run("a", system + worker.fresh(300), snapshots=(205, 500))
    for _ in range(12):  # the conversation goes on, and no longer names the system prompt
        turn = worker.run("a", [*turn.tokens, *worker.fresh(200)])
    late = worker.run("a", system + worker.fresh(50))
    assert (late.cached_tokens, late.snapshot_miss) == (0, SnapshotMiss(205, "evicted"))


@pytest.mark.parametrize("size", [RECURRENT, WINDOW])
@pytest.mark.parametrize("turns", [1, 6])
def test_an_edit_costs_at_most_twice_its_distance_from_the_end(size, turns):
    rng = random.Random(turns)
    for _ in range(8):
        worker, tokens = worker_with(size), []
        for _ in range(turns):
            prompt = [*tokens, *worker.fresh(rng.randint(1, 12_000 // turns))]
            tokens = worker.run("a", prompt, rng.choice([1, 40, 1100])).tokens
        for distance in sorted(int(len(tokens) ** rng.random()) for _ in range(12)):
            edited = [*tokens[:-distance], *worker.fresh(distance)]
            assert worker.run("a", edited, store=False).computed_prompt_tokens <= 2 * distance + 512


@pytest.mark.parametrize("policy", POLICIES)
def test_old_turns_snapshots_never_push_out_a_conversation(policy):
    """The pool holds four conversations of 3,000 tokens with two snapshots each, and one state."""
    worker = worker_with(pool_tokens=4 * (3000 + 2 * 340) + 340, rules=Rules(policy))
    conversations = [[] for _ in range(4)]
    for _ in range(10):
        for index, tokens in enumerate(conversations):
            turn = worker.run("a", [*tokens, *worker.fresh(280)], 20)
            assert len(tokens) - turn.cached_tokens <= 21
            conversations[index] = turn.tokens
    check_cache(worker.cache, [])


def test_pages_that_lead_to_no_snapshot_go_first():
    worker = worker_with(pool_tokens=4000)
    older = worker.run("a", 400, 0, snapshots=(400,))
    newer = worker.run("a", 400, 0, snapshots=(400,))
    pool = worker.cache.pool
    last = worker.cache.tree.last_snapshot((newer.namespace,), newer.tokens, 400)
    while last is not None:
        pool.cut(last, len(last.pages), "evicted")
        last = worker.cache.tree.last_snapshot((newer.namespace,), newer.tokens, 400)
    worker.run("a", (pool.allocator.free_pages + 5) * PAGE_TOKENS, store=False)
    assert worker.cache.lookup(older.namespace, older.tokens + older.tokens[:1]) == 400


def test_a_window_frees_what_is_behind_it():
    worker, held = worker_with(WINDOW), []
    sequence = worker.submit("a", 8000, 100, store=False)
    worker.drain(lambda: held.append(worker.used_tokens("a") // PAGE_TOKENS))
    assert max(held) <= 500 + 3 * (128 + 512 + 16) // PAGE_TOKENS
    assert held[-1] <= 507 + 3 * 9
    assert sequence.output_tokens == 100


@pytest.mark.parametrize(
    "caching", [{"session_id": "s"}, {"leases": (PromptLease(505, 600),)}], ids=["session", "lease"]
)
def test_a_lease_keeps_the_snapshot_that_the_next_turn_needs(caching):
    worker = worker_with(pool_tokens=8000)
    first = worker.run("a", 505, 30, snapshots=(500,), **caching)
    flood(worker)
    assert worker.run("a", [*first.tokens[:500], *worker.fresh(9)]).cached_tokens == 500


def test_a_session_leases_only_its_latest_turn_and_takes_its_snapshots_with_it():
    worker, tokens = worker_with(), []
    for _ in range(6):
        tokens = worker.run("a", [*tokens, *worker.fresh(300)], 10, session_id="s").tokens
    assert worker.cache.accounts["a"].leased_pages <= len(tokens) // PAGE_TOKENS + 2 * 21
    worker.cache.leases.close(worker.cache.leases.find("a", "s"), "purged")
    assert worker.used_tokens("a") == 0


@pytest.mark.parametrize("owner", ["a", OPERATOR.tenant_id])
def test_a_pinned_prompt_keeps_its_snapshot_and_is_charged_for_it(owner):
    worker = worker_with(pool_tokens=8000)
    pinned = worker.run(owner, 501, 0, pin="warm")
    flood(worker)
    assert worker.pinned_tokens(owner) == (31 + 21) * PAGE_TOKENS
    assert worker.run("a", [*pinned.tokens, *worker.fresh(9)]).cached_tokens == 501


def test_a_reserve_is_not_broken_by_the_size_of_a_snapshot():
    rules = Rules("elastic", shares={"a": Share(reserved_tokens=1000)})
    for tokens in range(400, 700, 37):
        worker = worker_with(pool_tokens=6000, rules=rules)
        for _ in range(4):
            worker.run("a", tokens)
        worker.cache.advance(1000)
        flood(worker, "b")
        assert 1000 - PAGE_TOKENS < worker.used_tokens("a") <= 1000 + 21 * PAGE_TOKENS


def test_a_preempted_sequence_goes_on_from_its_own_state():
    worker = worker_with(slots=1)
    slow = worker.submit("a", 500, 100, store=False)
    worker.until(lambda: slow.output_tokens == 70)
    worker.run("a", 20, urgency=Urgency(priority=1), store=False)
    worker.drain()
    assert (worker.scheduler.preemptions, slow.forward_tokens) == (1, 599)
    assert worker.used_tokens("a") == 0


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
@pytest.mark.parametrize("store", [True, False])
def test_a_preemption_under_overlap_computes_nothing_again(state, store):
    engine = FakeEngine(pages=100, slots=1, overlaps=True, state=state)
    slow = engine.submit([1] * 10, 30, store=store)
    while slow.output_tokens < 20:
        engine.step()
    engine.submit([0] * 5, urgency=Urgency(priority=1))
    engine.drain()
    assert (engine.scheduler.preemptions, slow.output_tokens, slow.forward_tokens) == (1, 30, 39)
