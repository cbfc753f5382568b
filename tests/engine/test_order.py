"""Shares, lanes, priorities and pacing, on the real scheduler with a made-up clock."""

import random
from collections import Counter
from itertools import count

import pytest

from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.protocol import Caching, Segment, Urgency
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens

TARGET_SECONDS = 0.25


class Device:
    """A step costs what it might on a small CPU, give or take 5%."""

    def __init__(self, slots=64, pages=8192, weights=None, **limits):
        shares = {name: Share(weight=weight) for name, weight in (weights or {}).items()}
        self.cache = PrefixCache(pages, 16, Rules(shares=shares))
        limits.setdefault("target_itl_seconds", TARGET_SECONDS)
        self.scheduler = Scheduler(self.cache, Limits(512, slots, **limits))
        self.live, self.first_token_at, self.computed = {}, {}, Counter()
        self.now, self.slowdown = 0.0, 1.0
        self._ids, self._rng = count(), random.Random(0)

    def submit(
        self, tokens, output=1, tenant="a", tenant_priority=0, priority=0, prefix=(), **more
    ):
        key = next(self._ids)
        prompt = as_tokens([*prefix, *[key] * tokens])
        urgency = Urgency(tenant_priority, priority)
        self.live[key] = Sequence(key, Namespace(tenant), prompt, output, urgency=urgency, **more)
        self.scheduler.add(self.live[key])
        return self.live[key]

    def top_up(self, most, tenant, *sizes, **options):
        for _ in range(most - sum(s.namespace.tenant_id == tenant for s in self.live.values())):
            self.submit(*sizes, tenant=tenant, **options)

    def step(self):
        """Returns its seconds."""
        chunks = self.scheduler.plan().chunks
        self.scheduler.pacer.began(chunks, self.now)
        seconds = 0.016
        for chunk in chunks:
            tokens = len(chunk.token_ids)
            seconds += tokens * (1e-3 + (1e-6 if tokens == 1 else 2e-7) * chunk.stop)
            self.computed[self.live[chunk.sequence_id].namespace.tenant_id] += tokens
        seconds *= self.slowdown * self._rng.uniform(0.95, 1.05)
        self.now += seconds
        self.scheduler.commit({chunk.sequence_id: [1] for chunk in chunks if chunk.samples})
        self.scheduler.pacer.ended(self.now)
        self.cache.advance(self.now)
        for sequence in list(self.scheduler.running):
            if sequence.output_tokens:
                self.first_token_at.setdefault(sequence, self.now)
            if sequence.output_tokens == sequence.max_output_tokens:
                self.scheduler.end(self.live.pop(sequence.id))
        return seconds

    def until_first_token(self, sequence, meanwhile=lambda: None):
        """The seconds of each step."""
        steps = []
        while not sequence.output_tokens:
            assert len(steps) < 3000, "it starves"
            meanwhile()
            steps.append(self.step())
        return steps

    def streams(self, number, **options):
        streams = [self.submit(100, 5000, **options) for _ in range(number)]
        for each in streams:
            self.until_first_token(each)
        return streams


def test_chunks_shrink_with_the_context_and_keep_steps_near_the_target():
    device = Device()
    device.streams(4)
    steps = device.until_first_token(device.submit(6000))
    assert max(steps) <= 1.1 * TARGET_SECONDS
    assert min(steps[3:-1]) >= 0.75 * TARGET_SECONDS


def test_pacing_follows_a_machine_that_slows_down_and_shrugs_off_one_stall():
    device = Device()
    device.streams(4)
    device.until_first_token(device.submit(3000))
    device.slowdown = 100
    device.step()
    device.slowdown = 1
    assert min(device.until_first_token(device.submit(3000))[4:-1]) >= 0.75 * TARGET_SECONDS
    device.slowdown = 2
    assert max(device.until_first_token(device.submit(6000))[2:]) <= 1.2 * TARGET_SECONDS


def test_with_nothing_decoding_chunks_are_as_large_as_the_budget():
    device = Device()
    assert len(device.until_first_token(device.submit(4096))) == 8


def test_a_prompt_moves_even_when_decodes_alone_miss_the_target():
    device = Device(target_itl_seconds=0.001)
    device.streams(2)
    assert len(device.until_first_token(device.submit(160))) <= 10


@pytest.mark.parametrize(("slots", "sizes"), [(64, (400, 4)), (8, (20, 60)), (64, (3000, 1))])
def test_backlogged_tenants_get_compute_by_weight_beside_a_flood(slots, sizes):
    device = Device(slots, weights={"heavy": 3})
    for step in range(900):
        for tenant, most in [("flood", 60), ("light", 12), ("heavy", 12)]:
            device.top_up(most, tenant, *sizes)
        device.step()
        if step == 50:
            device.computed.clear()
    assert device.computed["heavy"] / device.computed["light"] == pytest.approx(3, rel=0.1)
    assert device.computed["flood"] / device.computed["light"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("flood_output", [1, 200])
def test_a_light_tenant_waits_for_no_more_than_a_paced_step_behind_a_flood(flood_output):
    device = Device(slots=8)
    device.until_first_token(device.submit(100, tenant="light"))
    for _ in range(10):
        for _ in range(12):
            device.top_up(30, "flood", 1500, flood_output)
            last_seconds = device.step()
        steps = device.until_first_token(device.submit(100, tenant="light"))
        assert max(last_seconds, sum(steps)) <= 1.2 * TARGET_SECONDS


def test_a_tenant_that_seldom_sends_is_not_held_up_by_a_flood_that_never_decodes():
    device = Device()
    device.until_first_token(device.submit(100, tenant="light"))
    while device.now < 60:
        device.top_up(5, "flood", 6000)
        last_seconds = device.step()
    assert last_seconds <= 1.2 * TARGET_SECONDS


def test_a_cached_prefix_goes_before_an_older_uncached_prompt():
    device, prefix = Device(), range(10_000, 13_000)
    device.until_first_token(device.submit(1, prefix=prefix))
    uncached, cached = device.submit(1500), device.submit(600, prefix=prefix)
    device.until_first_token(uncached)
    assert device.first_token_at[cached] < device.first_token_at[uncached]


@pytest.mark.parametrize("slots", [4, 64])
def test_a_classification_never_waits_behind_reports_even_overdue_ones(slots):
    device = Device(slots)
    for _ in range(300):
        device.top_up(20, "a", 2000, 300)
        device.step()
    assert len(device.until_first_token(device.submit(100, 5))) == 1


def test_first_come_order_makes_it_wait():
    device = Device(policy="fcfs")
    reports = [device.submit(2000, 300) for _ in range(3)]
    device.until_first_token(device.submit(100, 5))
    assert all(each.output_tokens for each in reports)


@pytest.mark.parametrize("slots", [4, 64])
@pytest.mark.parametrize("rivals", [{"sizes": (100, 5)}, {"sizes": (600, 5)}, {"priority": 5}])
def test_a_report_is_not_starved_by_shorter_or_more_urgent_work(slots, rivals):
    device, rivals = Device(slots), dict(rivals)
    sizes = rivals.pop("sizes", (100, 5))
    report = device.submit(2000, 300)
    steps = device.until_first_token(report, lambda: device.top_up(40, "a", *sizes, **rivals))
    assert sum(steps) < 40


def test_a_tenant_whose_replies_are_short_is_believed_over_its_limit():
    device = Device()
    assert device.submit(50, 1000).is_long
    for _ in range(8):
        device.until_first_token(sequence := device.submit(50, 1000))
        device.scheduler.end(device.live.pop(sequence.id))
    assert not device.submit(50, 1000).is_long


def test_a_requests_priority_orders_its_own_tenant_alone():
    device = Device()
    low, other = device.submit(600), device.submit(600, tenant="b")
    urgent = [device.submit(1500, priority=9) for _ in range(2)]
    device.until_first_token(low)
    order = sorted(device.first_token_at, key=device.first_token_at.get)
    assert order == [other, *urgent, low]


def test_a_tenants_priority_counts_only_under_overload():
    def low_tokens(backlog):
        device = Device()
        for _ in range(40):
            device.top_up(backlog, "low", 400)
            device.top_up(backlog, "high", 400, tenant_priority=1)
            device.step()
        return device.computed["low"] / device.computed["high"]

    assert low_tokens(3) == pytest.approx(1, rel=0.15)
    assert low_tokens(20) == 0


@pytest.mark.parametrize("slots", [4, 64])
def test_a_low_priority_tenant_waits_long_but_not_for_ever(slots):
    device = Device(slots)

    def flood():
        device.top_up(100, "high", 400, 20, tenant_priority=1)

    flood()
    assert 20 < sum(device.until_first_token(device.submit(100, tenant="low"), flood)) < 60


def test_a_high_priority_tenant_takes_slots_but_never_the_last():
    device = Device(slots=4)
    streams = device.streams(4, tenant="low")
    device.top_up(9, "high", 10, 5000, tenant_priority=1)
    for _ in range(20):
        device.step()
    assert [each.handle is not None for each in streams] == [True, False, False, False]
    assert device.scheduler.preemptions == 3


def test_when_pages_run_out_the_lowest_priority_is_preempted_whatever_its_age():
    device = Device(pages=30)
    (least,) = device.streams(1, tenant="low", priority=8)
    others = device.streams(1, tenant="low", priority=9)
    others += device.streams(1, tenant="high", tenant_priority=1)
    while not device.scheduler.preemptions:
        device.step()
    assert (list(device.scheduler.waiting), device.scheduler.running) == ([least], others)


@pytest.mark.parametrize("policy", ["fair", "fcfs"])
def test_the_forecast_of_a_wait_is_low_but_not_idle(policy):
    device = Device(policy=policy)
    first = device.submit(2000)
    assert device.scheduler.least_wait_seconds(first) == 0
    device.until_first_token(first)
    device.top_up(10, "a", 1000)
    device.top_up(10, "b", 1000)
    forecast_seconds = device.scheduler.least_wait_seconds(last := device.submit(1000))
    assert 0.5 < forecast_seconds / sum(device.until_first_token(last)) < 1


def test_the_forecast_counts_a_shared_prefix_once():
    device, prefix = Device(), range(10_000, 13_000)
    device.until_first_token(device.submit(2000))
    for _ in range(30):
        last = device.submit(5, prefix=prefix)
    assert device.scheduler.least_wait_seconds(last) < sum(device.until_first_token(last))


@pytest.mark.parametrize("slots", [4, 64])
def test_an_urgent_request_passes_a_backlog_that_is_overdue(slots):
    device = Device(slots)
    device.top_up(100, "a", 400, 20)
    while device.computed["a"] < 20 * 512:
        device.step()
    assert len(device.until_first_token(device.submit(100, 20, priority=1))) == 1


def test_a_request_that_has_aged_keeps_its_slot_even_if_nothing_of_it_is_stored():
    device = Device(slots=4)
    report = device.submit(2000, 30, caching=Caching(store=False))
    steps = device.until_first_token(report, lambda: device.top_up(40, "a", 100, 5, priority=5))
    assert sum(steps) < 40


@pytest.mark.parametrize("policy", ["fair", "fcfs"])
def test_planning_and_cancelling_do_not_look_at_every_waiting_sequence(policy, monkeypatch):
    def reads(waiting):
        device, names = Device(slots=4, policy=policy), []
        sequences = [device.submit(4, 100) for _ in range(waiting)]
        device.step()
        with monkeypatch.context() as patch:
            spy = lambda self, name: names.append(name) or object.__getattribute__(self, name)  # noqa: E731
            patch.setattr(Sequence, "__getattribute__", spy)
            device.step()
            for each in sequences[-20:]:
                device.scheduler.least_wait_seconds(each)
            device.scheduler.end(sequences[-1])
        return len(names)

    assert reads(3000) < 1.1 * reads(300) < 10_000


def test_another_tenants_long_context_does_not_raise_the_forecast():
    device = Device()
    device.until_first_token(device.submit(40_000, tenant="b"))
    forecast_seconds = device.scheduler.least_wait_seconds(short := device.submit(1000))
    assert 0.5 < forecast_seconds / sum(device.until_first_token(short)) < 1


def test_the_speed_of_a_bad_moment_does_not_refuse_requests_for_ever():
    device = Device()
    device.slowdown = 100
    device.until_first_token(device.submit(1024))
    device.cache.advance(device.now + 61)
    assert device.scheduler.least_wait_seconds(device.submit(1000)) == 0


def test_the_forecast_leaves_out_what_may_be_blended():
    device = Device()
    device.until_first_token(device.submit(2000))
    blended = device.submit(3000, caching=Caching(segments=(Segment(50, 2950),)))
    assert device.scheduler.least_wait_seconds(blended) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("sizes", [(4000, 4000, 4000), (4020, 3990, 4005), (6000, 3000, 4500)])
def test_cold_prompts_of_several_tenants_end_one_at_a_time_and_none_later(sizes):
    device = Device()
    prompts = [device.submit(tokens, tenant=str(tokens + n)) for n, tokens in enumerate(sizes)]
    prompts.sort(key=lambda each: each.prompt_tokens)
    computed = []
    for prompt in prompts:
        device.until_first_token(prompt)
        computed.append(device.computed.total())
    ends = [device.first_token_at[each] for each in prompts]
    assert ends == sorted(ends)
    assert sum(ends) / 3 <= 0.72 * ends[-1]
    assert computed[0] <= min(sizes) + 3 * 512


def test_the_prompt_that_weights_would_end_first_goes_first():
    device = Device(weights={"heavy": 3})
    light, heavy = device.submit(3000), device.submit(6000, tenant="heavy")
    device.until_first_token(heavy)
    assert light.computed_tokens <= 2 * 512


def test_a_tenant_that_went_first_repays_the_others_before_its_next_long_prompt():
    device = Device()
    longer = device.submit(9000, tenant="b")
    device.until_first_token(longer, lambda: device.top_up(2, "a", 2500))
    assert 6000 < device.computed["a"] <= 9000


def test_a_short_prompt_does_not_wait_for_the_prompts_that_end_in_turn():
    device = Device()
    first, *_ = [device.submit(6000, tenant=name) for name in "abc"]
    device.until_first_token(first)
    assert len(device.until_first_token(device.submit(100))) <= 3


@pytest.mark.parametrize(("streams", "flood_tokens"), [(4, 3000), (10, 0), (20, 3000), (48, 0)])
def test_a_light_tenants_long_prompt_keeps_its_bound_beside_long_streams(streams, flood_tokens):
    device = Device(pages=2**14)
    alone_seconds = sum(device.until_first_token(device.submit(1000, tenant="light")))
    for each in [device.submit(2000, 5000, tenant="flood") for _ in range(streams)]:
        device.until_first_token(each)

    def flood():
        if flood_tokens:
            device.top_up(streams + 2, "flood", flood_tokens)

    for _ in range(2):
        for _ in range(1200 // max(streams, 10)):
            flood()
            last_seconds = device.step()
        steps = device.until_first_token(device.submit(1000, tenant="light"), flood)
        assert last_seconds + sum(steps) <= alone_seconds + 2 * TARGET_SECONDS


def test_only_the_streams_of_a_tenant_that_has_had_more_sit_out():
    device = Device(pages=2**14)
    flood = [device.submit(2000, 5000, tenant="flood") for _ in range(30)]
    device.until_first_token(flood[-1])
    (modest,) = device.streams(1, tenant="modest")
    before = modest.output_tokens, flood[0].output_tokens
    steps = device.until_first_token(device.submit(1000, tenant="light"))
    assert (modest.output_tokens, flood[0].output_tokens) == (before[0] + len(steps), before[1])
    assert max(steps) <= 1.1 * TARGET_SECONDS
    device.computed.clear()
    for _ in range(200):
        device.top_up(1, "light", 1000)
        device.step()
    assert device.computed["flood"] >= 0.8 * 200 * len(flood)
