"""A step is planned while the one before runs. `Driver.drain` checks that the counters add up."""

import pytest

from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling.sampler import Samples
from tests.engine.driving import Driver
from tests.engine.test_engine import random_prompt
from tests.engine.test_grammars import DIGITS

PROMPT = random_prompt(20)
SAMPLING = {"max_tokens": 24, "temperature": 1.0, "frequency_penalty": 1.0, "ignore_eos": True}


@pytest.fixture(scope="module")
def serial(tiny_model):
    return Driver(tiny_model)


@pytest.fixture(scope="module")
def expected(serial):
    return serial.one(PROMPT, **SAMPLING).token_ids


@pytest.fixture
def driver(tiny_model):
    return Driver(tiny_model, async_scheduling=True, kv_cache_tokens=128, max_num_batched_tokens=16)


def test_a_step_is_launched_before_the_one_before_it_is_awaited(driver, monkeypatch):
    calls = []

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or real(*args))

    spy(Runner, "forward")
    spy(Samples, "result")
    reply = driver.one([5], max_tokens=3, ignore_eos=True)
    assert calls == ["forward", "forward", "result", "forward", "result", "result"]
    assert reply.finish.forward_tokens == 3  # a reply that reaches its limit costs no extra row


def test_a_stop_token_costs_one_row_that_is_neither_reported_nor_cached(driver, expected):
    last = next(index for index in range(3, 20) if expected[index] not in expected[:index])
    stopped = driver.submit(PROMPT, stop_token_ids=(expected[last],), **SAMPLING)
    other = driver.submit(PROMPT, tenant="b", **SAMPLING)
    driver.drain()
    reply = driver.replies[stopped]
    assert (reply.token_ids, driver.replies[other].token_ids) == (expected[: last + 1], expected)
    assert (reply.finish.output_tokens, reply.finish.forward_tokens) == (last + 1, 20 + last + 1)
    assert driver.one(PROMPT + expected).finish.cached_tokens == 20 + last


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 9])
def test_a_cancel_in_flight_spares_the_rows_behind_it(driver, expected, steps):
    cancelled, other = (driver.submit(PROMPT, tenant=name, **SAMPLING) for name in "ab")
    for _ in range(steps):
        driver.step()
    driver.engine.cancel(cancelled)
    again = driver.submit(PROMPT, **SAMPLING)
    driver.drain()
    reply = driver.replies[cancelled]
    assert reply.finish.reason == "cancelled"
    assert reply.token_ids == expected[: reply.finish.output_tokens]
    assert driver.replies[other].token_ids == driver.replies[again].token_ids == expected


def test_a_chunk_that_a_cancel_finds_in_flight_is_billed(driver):
    cancelled = driver.submit(PROMPT, **SAMPLING)
    driver.step()
    driver.engine.cancel(cancelled)
    driver.drain()
    finish = driver.replies[cancelled].finish
    assert finish.computed_tokens == finish.forward_tokens == 16


def test_a_preempted_sequence_loses_and_repeats_no_token(driver, expected):
    ids = [driver.submit(PROMPT, tenant=name, **SAMPLING) for name in "abcd"]
    driver.drain()
    assert driver.engine.stats(0).preemptions > 0
    for reply in map(driver.replies.get, ids):
        assert reply.token_ids == expected
        assert reply.finish.cached_tokens + reply.finish.computed_tokens == len(PROMPT)


def test_a_grammar_sees_each_token_before_the_next_is_drawn(driver, serial, expected):
    guided, plain = driver.submit([5], **DIGITS), driver.submit(PROMPT, **SAMPLING)
    driver.drain()
    assert driver.replies[guided].text == serial.one([5], **DIGITS).text
    assert driver.replies[plain].token_ids == expected


def test_warming_ends_with_its_last_chunk_and_takes_no_row(driver, expected):
    prompt = random_prompt(40, seed=1)
    warming, plain = driver.submit(prompt, max_tokens=0), driver.submit(PROMPT, **SAMPLING)
    driver.drain()
    finish = driver.replies[warming].finish
    assert (finish.computed_tokens, finish.forward_tokens, finish.output_tokens) == (40, 40, 0)
    assert driver.replies[plain].token_ids == expected
    assert driver.one([*prompt, 5]).finish.cached_tokens == 40
