"""The overlapped engine on a modelled GPU and a clock of its own: no test here takes real time."""

from collections import Counter, deque
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from kvgrove.engine.overlap_timing import OverlapTiming
from kvgrove.engine.sampling.inputs import Sampled
from kvgrove.engine.speculation.drafts import MOST_SLOWDOWN
from kvgrove.engine.speculation.ngrams import NgramMatch
from tests.engine.driving import Driver

PROMPT_TOKENS = 100
WORDS = range(100, 384)
LAUNCH_SECONDS, EAGER_LAUNCH_SECONDS = 2e-4, 9e-3


def step_seconds(tokens):
    """Rows are nearly free until computing takes longer than reading the weights."""
    return max(0.006 + 3e-6 * tokens, 0.001 + 27e-6 * tokens)


class Modelled(Driver):
    """It is also the engine's timer. Each reply follows a script, known by the prompt's start."""

    def __init__(self, folder, speculates=True, host_seconds=2e-4):
        self.now = self.device_free_at = self.idle_seconds = 0.0
        self.slowness = 1.0
        self.steps = []  # each one's begin, end and chunks
        self._uncommitted = deque()
        self._scripts = {}
        self._rng = Random(0)
        sizes = {"max_num_batched_tokens": 2048, "max_num_seqs": 64, "kv_cache_tokens": 65536}
        options = {"async_scheduling": True, "enable_speculation": speculates}
        super().__init__(folder, lambda: self.now, **sizes, **options)
        engine, scheduler = self.engine, self.engine.scheduler
        scheduler.limits = replace(scheduler.limits, drafted_step_tokens=512)
        engine.timing = OverlapTiming(self)
        engine.runner.forward, engine.runner.sample = self._forward, self._sample
        scheduler.plan = self._taking(host_seconds, scheduler.plan)
        scheduler.commit = self._taking(host_seconds, scheduler.commit)

    def begin(self):
        pass

    def end(self):
        self._uncommitted.append(self.steps[-1])

    @property
    def is_running(self):
        return bool(self._uncommitted) and self._uncommitted[0][1] > self.now

    def wait(self):
        begin, end, _ = self._uncommitted.popleft()
        self.now = max(self.now, end)
        return end - begin

    def ask(self, repeats=False, tenant="a", prompt_tokens=PROMPT_TOKENS, max_tokens=400):
        rng, start = self._rng, divmod(len(self._scripts), 100)
        prompt = [*start, *rng.choices(WORDS, k=prompt_tokens - 2)]
        reply = prompt[2:] * 5 if repeats else rng.choices(WORDS, k=max_tokens + 16)
        self._scripts[start] = prompt + reply
        return self.submit(prompt, tenant, max_tokens=max_tokens, ignore_eos=True)

    def run_until(self, moment):
        """As the worker's loop. It ends with the step or the rest in which a command would come."""
        while self.now < moment and self.engine.has_work:
            if rest_seconds := self.engine.rest_seconds:
                self.now = min(self.now + rest_seconds + 1e-4, moment)
            else:
                self.step()

    def rates(self, ids, seconds=0.12):
        """Each one's tokens a second, once all have got going."""
        while not all(len(self.replies[key].token_ids) > 8 for key in ids):
            assert self.engine.has_work
            self.run_until(self.now + 0.001)
        before = [len(self.replies[key].token_ids) for key in ids]
        began, self.idle_seconds = self.now, 0.0
        self.run_until(began + seconds)
        tokens = [len(self.replies[key].token_ids) for key in ids]
        return [(new - old) / (self.now - began) for old, new in zip(before, tokens, strict=True)]

    def _taking(self, seconds, work):
        def slowed(*args):
            self.now += seconds
            return work(*args)

        return slowed

    def _forward(self, plan):
        tokens = sum(chunk.new_tokens for chunk in plan.chunks)
        begin = max(self.now + LAUNCH_SECONDS, self.device_free_at)
        self.now += EAGER_LAUNCH_SECONDS if tokens > 512 else LAUNCH_SECONDS
        self.idle_seconds += begin - self.device_free_at
        self.device_free_at = begin + self.slowness * step_seconds(tokens)
        self.steps.append((begin, self.device_free_at, plan.chunks))

    def _sample(self, rows):
        scripts = [self._scripts.get(tuple(row.tokens[:2])) for row in rows]
        sampled = [
            Sampled(script[len(row.tokens) + len(row.draft)] if script else 0)
            for script, row in zip(scripts, rows, strict=True)
        ]
        return SimpleNamespace(result=lambda: sampled)


def mean_step_seconds(steps):
    return (steps[-1][1] - steps[0][1]) / (len(steps) - 1)


@pytest.mark.parametrize("sequences", [1, 32])
def test_replies_that_do_not_repeat_keep_the_device_busy(tiny_model, sequences):
    gpu = Modelled(tiny_model)
    gpu.rates([gpu.ask() for _ in range(sequences)], seconds=0.5)
    assert gpu.idle_seconds < 0.01 * 0.5
    assert mean_step_seconds(gpu.steps[-60:]) < 1.01 * step_seconds(sequences)


@pytest.mark.parametrize(("sequences", "least_speed_up"), [(1, 12), (8, 10), (32, 3.5)])
def test_replies_that_repeat_come_faster(tiny_model, sequences, least_speed_up):
    gpu = Modelled(tiny_model)
    rates = gpu.rates([gpu.ask(repeats=True) for _ in range(sequences)])
    assert sum(rates) > least_speed_up * sequences / step_seconds(sequences)
    assert min(rates) > max(rates) / 2


@pytest.mark.parametrize("host_seconds", [5e-5, 1e-3])
@pytest.mark.parametrize("repeating", [1, 40])
def test_a_tenants_drafts_hardly_slow_another(tiny_model, repeating, host_seconds):
    gpu = Modelled(tiny_model, host_seconds=host_seconds)
    ids = [gpu.ask(tenant="prose"), *(gpu.ask(repeats=True) for _ in range(repeating))]
    _, *rates = gpu.rates(ids, seconds=0.15)
    plain_seconds = step_seconds(len(ids))
    assert mean_step_seconds(gpu.steps[-16:]) < 1.03 * MOST_SLOWDOWN * plain_seconds
    assert sum(rates) > 1.5 * repeating / plain_seconds
    assert all(ids[0] in [each.sequence_id for each in chunks] for *_, chunks in gpu.steps[-16:])


def test_the_fit_finds_that_drafted_rows_are_cheaper_than_a_prompts(tiny_model):
    gpu = Modelled(tiny_model)
    gpu.rates([gpu.ask(repeats=True) for _ in range(8)])
    costs = gpu.engine.scheduler.pacer.times.costs
    assert costs.drafted_token < costs.token / 2


def test_a_slow_launch_is_not_charged_to_the_step_before_it(tiny_model, monkeypatch):
    gpu, observed = Modelled(tiny_model), []
    monkeypatch.setattr(
        gpu.engine.scheduler.pacer.times, "observe", lambda _, s: observed.append(s)
    )
    gpu.rates([gpu.ask(max_tokens=30)], seconds=0.02)
    gpu.ask(prompt_tokens=900, max_tokens=1)
    gpu.drain()
    assert observed == [end - begin for begin, end, _ in gpu.steps]


def test_on_a_cpu_a_step_is_charged_its_own_forward_pass(tiny_model, monkeypatch):
    clock, observed = SimpleNamespace(now=0.0), []
    driver = Driver(tiny_model, lambda: clock.now, async_scheduling=True)
    forward, times = driver.engine.runner.forward, driver.engine.scheduler.pacer.times

    def slowed(plan):
        clock.now += sum(chunk.new_tokens for chunk in plan.chunks)
        forward(plan)

    monkeypatch.setattr(driver.engine.runner, "forward", slowed)
    monkeypatch.setattr(times, "observe", lambda _, seconds: observed.append(seconds))
    driver.one([5] * 20, max_tokens=3, ignore_eos=True)
    assert observed == [20, 1, 1]


@pytest.mark.parametrize("beside", ["decodes", "drafts", "prompts"])
def test_a_new_request_waits_only_for_the_step_in_flight(tiny_model, beside):
    """Unless it comes in the last part of that step, when the next has been launched."""
    gpu, rng, ahead = Modelled(tiny_model), Random(0), Counter()
    gpu.rates([gpu.ask(prompt_tokens=900, max_tokens=20)], seconds=1)
    for _ in range(40):
        if beside == "prompts" and not gpu.engine.scheduler.waiting:
            for _ in range(12):
                gpu.ask(prompt_tokens=900, max_tokens=1)
        elif beside != "prompts" and len(gpu.engine.scheduler.running) < 2:
            gpu.ask(repeats=beside == "drafts")
        came_at = gpu.now + rng.uniform(0.02, 0.08)
        gpu.run_until(came_at)
        key = gpu.ask(tenant="newcomer", prompt_tokens=20, max_tokens=1)
        while not gpu.replies[key].finish:
            gpu.run_until(gpu.now + 0.001)
        own = next(step for step in gpu.steps if key in [each.sequence_id for each in step[2]])
        ahead[sum(came_at < begin < own[0] for begin, *_ in gpu.steps)] += 1
        assert gpu.now < own[1] + EAGER_LAUNCH_SECONDS
    assert ahead[0] >= 24
    assert ahead[0] + ahead[1] == 40


def test_a_forecast_that_is_far_too_long_leaves_the_device_idle_only_briefly(tiny_model):
    gpu = Modelled(tiny_model)
    gpu.slowness = 20.0
    gpu.rates([gpu.ask()], seconds=1)
    gpu.slowness, gpu.idle_seconds = 1.0, 0.0
    gpu.run_until(gpu.now + 0.5)
    assert gpu.idle_seconds < 0.02


def test_sequences_take_turns_at_a_bounded_number_of_searches(tiny_model, monkeypatch):
    searched = []
    monkeypatch.setattr(NgramMatch, "predict", lambda self, *_: searched.append(self) or [])
    gpu = Modelled(tiny_model)
    gpu.rates([gpu.ask() for _ in range(64)], seconds=0.01)
    searched.clear()
    for _ in range(10):
        gpu.step()
    counts = Counter(searched)
    assert len(searched) < 64 * 10 / 2
    assert len(counts) == 64
    assert max(counts.values()) - min(counts.values()) <= 1
