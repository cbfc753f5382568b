import random
from collections import Counter

import pytest

from kvgrove.protocol import Urgency
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.fake_model import STATES, FakeEngine
from tests.radix.driving import held_pages

NAMESPACES = [Namespace("a"), Namespace("a"), Namespace("a", "salt"), Namespace("b")]


def run_random_traffic(seed, page_tokens, seen, state=None):
    rng = random.Random(seed)
    pages = rng.randint(2, 12)
    engine = FakeEngine(
        pages + 12 if state else pages,
        page_tokens,
        step_tokens=rng.choice([1, 3, 7, 32]),
        slots=rng.choice([1, 3, 8]),
        chunked=rng.random() < 0.85,
        kind=PrefixCache if rng.random() < 0.9 else NoPrefixCache,
        overlaps=seed % 2,
        policy="fair" if seed % 5 else "fcfs",
        state=state,
    )
    capacity = engine.cache.room_tokens(NAMESPACES[0], as_tokens([0]))
    history, cached_on_arrival = [], {}

    def submit():
        total = rng.randint(2, capacity)
        prompt = rng.choice(history).tokens.tolist() if history and rng.random() < 0.7 else []
        if rng.random() < 0.5:
            prompt = prompt[: rng.randint(0, len(prompt))]
        prompt += rng.choices([0, 1], k=rng.randint(not prompt, 3 * page_tokens))
        del prompt[total - 1 :]
        namespace = rng.choice(NAMESPACES)
        for _ in range(rng.choice([1, 1, 2])):
            max_tokens = rng.randint(1, total - len(prompt))
            urgency = Urgency(namespace.tenant_id == "b" and seed % 3, rng.choice([0, 0, 1]))
            history.append(engine.submit(prompt, max_tokens, namespace, urgency))
            cached_on_arrival[history[-1]] = engine.cache.lookup(namespace, history[-1].tokens)

    def maybe_cancel(when):
        if engine.live and rng.random() < 0.06:
            sequence, _ = rng.choice(list(engine.live.values()))
            seen[f"cancel {when}, {'running' if sequence.handle else 'waiting'}"] += 1
            engine.cancel(sequence)

    for _ in range(80):
        while len(engine.live) < 6 and rng.random() < 0.4:
            submit()
        maybe_cancel("between steps")
        plan = engine.step(meanwhile=lambda: maybe_cancel("in a step"))
        seen["copy"] += len(plan.copies)
        seen["copy in place"] += sum(copy.source == copy.target for copy in plan.copies)
    engine.drain()

    assert not engine.stranded
    assert not engine.scheduler.running
    assert not engine.scheduler.waiting
    assert held_pages(engine.cache) == 0
    for sequence in history:
        assert (sequence.cached_tokens or 0) < sequence.prompt_tokens
        if sequence.output_tokens:
            total = sequence.cached_tokens + sequence.computed_prompt_tokens
            assert total == sequence.prompt_tokens
        seen["hit"] += bool(sequence.cached_tokens)
        seen["follower"] += (sequence.cached_tokens or 0) > cached_on_arrival[sequence]
    seen["preemption"] += engine.scheduler.preemptions

    # Everything idle can really be evicted.
    last = engine.submit([7] * capacity, namespace=Namespace("last"))
    engine.drain()
    assert last.output_tokens == 1
    assert state or all(engine.cache.accounts[name].used_pages == 0 for name in "ab")


@pytest.mark.parametrize("page_tokens", [1, 2, 3, 4, 16])
def test_random_traffic_reads_only_its_own_kv_and_leaks_nothing(page_tokens):
    seen = Counter()
    for seed in range(40):
        run_random_traffic(seed, page_tokens, seen)
    expected = {"hit", "follower", "preemption"}
    expected |= {"copy", "copy in place"} if page_tokens > 1 else set()
    for when in ("between steps", "in a step"):
        expected |= {f"cancel {when}, running", f"cancel {when}, waiting"}
    assert expected <= set(+seen), "the traffic no longer reaches every path"


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_random_traffic_reads_only_its_own_state_and_leaks_nothing(state, monkeypatch):
    monkeypatch.setattr("kvgrove_radix.placement.TAIL_GAP_TOKENS", 4)
    seen = Counter()
    for seed in range(30):
        run_random_traffic(seed, 1 + seed % 4, seen, state)
    expected = {"hit", "follower", "preemption", "cancel in a step, running"}
    assert expected <= set(+seen), "the traffic no longer reaches every path"


def test_concurrent_requests_compute_a_shared_prefix_once():
    engine = FakeEngine(pages=200, step_tokens=16)
    prefix = list(range(100, 150))  # ends inside a page, two tokens past a chunk
    sequences = [engine.submit([*prefix, index, index]) for index in range(6)]
    engine.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [50] * 5
    assert engine.forward_tokens == 50 + 6 * 2


def test_requests_that_only_open_alike_start_together():
    engine = FakeEngine(step_tokens=64)
    sequences = [engine.submit([7, 7, *range(index, index + 6)]) for index in range(4)]
    engine.step()
    assert [sequence.output_tokens for sequence in sequences] == [1] * 4


def test_another_tenant_does_not_wait_for_the_same_prompt():
    engine = FakeEngine(step_tokens=64)
    sequences = [engine.submit(range(20), namespace=Namespace(name)) for name in "ab"]
    engine.step()
    assert [(each.cached_tokens, each.output_tokens) for each in sequences] == [(0, 1), (0, 1)]


def test_a_follower_takes_over_from_a_cancelled_leader():
    engine = FakeEngine(step_tokens=16)
    leader, follower = engine.submit(range(50)), engine.submit(range(50))
    engine.step()
    engine.cancel(leader)
    engine.drain()
    assert (follower.cached_tokens, engine.forward_tokens) == (16, 50)


def test_a_request_cancelled_before_it_ran_leaves_nothing_to_match():
    engine = FakeEngine()
    engine.cancel(engine.submit(range(10)))
    second = engine.submit(range(10))
    engine.drain()
    assert second.cached_tokens == 0


def test_the_last_sampled_token_has_no_kv():
    engine = FakeEngine()
    first = engine.submit(range(10), max_tokens=5)
    engine.drain()
    second = engine.submit([*first.tokens, 9, 9])
    engine.drain()
    assert second.cached_tokens == 14


def test_two_requests_that_each_hold_half_the_pool_both_finish():
    engine = FakeEngine(pages=8, step_tokens=64)
    sequences = [engine.submit(range(start, start + 10), max_tokens=20) for start in (100, 200)]
    engine.drain()
    assert engine.scheduler.preemptions > 0
    assert [(each.output_tokens, each.cached_tokens) for each in sequences] == [(20, 0), (20, 0)]
    assert [each.computed_prompt_tokens for each in sequences] == [10, 10]


def test_a_short_prompt_overtakes_a_long_one_which_keeps_moving():
    engine = FakeEngine(pages=300, page_tokens=16, step_tokens=512)
    long = engine.submit(range(1000, 5000))
    engine.step()
    short = engine.submit(range(10))
    engine.step()
    assert (short.output_tokens, long.computed_tokens) == (1, 1014)


@pytest.mark.parametrize(("pages", "slots"), [(1000, 100), (1000, 2), (45, 100)])
def test_an_uncached_request_is_not_starved_by_cached_ones(pages, slots):
    engine = FakeEngine(pages=pages, step_tokens=16, slots=slots)
    rng = random.Random(0)

    def flood():
        for _ in range(4):
            engine.submit([*range(20), *rng.choices(range(50), k=4)], max_tokens=2)
        engine.step()

    for _ in range(3):
        flood()
    uncached = engine.submit(range(1000, 1160))
    for _ in range(90):
        flood()
    assert uncached.output_tokens == 1


@pytest.mark.parametrize("flood", [8, 300])
def test_a_tenant_that_fills_every_slot_yields_to_another(flood):
    engine = FakeEngine(pages=400, step_tokens=64, slots=8)
    streams = [engine.submit(range(10), max_tokens=50) for _ in range(flood)]
    for _ in range(3):
        engine.step()
    assert len(engine.scheduler.running) == 8
    others = [engine.submit([index], 20, Namespace("b")) for index in range(6)]
    for _ in range(10):
        engine.step()
    assert [other.output_tokens for other in others] == [10] * 4 + [0] * 2
    assert engine.scheduler.preemptions == 4
    assert streams[0].output_tokens == 13


def test_a_follower_lends_its_turn_to_a_leader_that_would_get_none():
    engine = FakeEngine(pages=600, step_tokens=32)
    engine.submit(range(1000, 1400), namespace=Namespace("b"))
    engine.submit(range(2000, 2900), namespace=Namespace("b"))
    leader = engine.submit(range(5000, 5700))
    while leader.handle is None:
        engine.step()
    engine.submit(range(4000, 4300), namespace=Namespace("b"))
    follower = engine.submit([*range(5000, 5060), 1, 2])
    for _ in range(6):
        engine.step()
    assert (follower.output_tokens, follower.cached_tokens) == (1, 60)


def test_twins_that_decode_the_same_tokens_leave_one_node():
    engine = FakeEngine(pages=100)
    for _ in range(2):
        engine.submit(range(8), max_tokens=101)
    engine.drain()
    assert [len(node.pages) for node in engine.cache.tree.nodes()] == [27]


def test_decodes_go_before_prompt_chunks_under_one_budget():
    engine = FakeEngine(step_tokens=8)
    streams = [engine.submit([index], max_tokens=10) for index in range(3)]
    engine.step()
    engine.submit(range(100, 140))
    assert [len(chunk.token_ids) for chunk in engine.step().chunks] == [1, 1, 1, 5]
    assert [stream.output_tokens for stream in streams] == [2, 2, 2]


def test_with_chunking_off_a_prompt_runs_whole():
    engine = FakeEngine(step_tokens=8, chunked=False)
    engine.submit(range(40))
    engine.submit(range(100, 106))
    assert [len(chunk.token_ids) for chunk in engine.step().chunks] == [6]
    assert [len(chunk.token_ids) for chunk in engine.step().chunks] == [40]
