"""Bucketing and padding. A graph's stand-in takes no arguments, so it sees only fixed buffers."""

import gc
import weakref

import pytest

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.errors import StartError
from tests.engine.driving import Driver
from tests.engine.test_engine import random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 16, 17, 30, 9, 22)]


@pytest.fixture
def recorded(monkeypatch):
    buckets = []

    def record(work):
        work()
        buckets.append(work.args[0].bucket)
        return work

    monkeypatch.setattr(graphs, "recorder_for", lambda backend: record)
    monkeypatch.setattr(graphs, "MAX_GRAPH_TOKENS", 40)
    return buckets


def replies(driver):
    """They end one after another, so that the batch passes through every size."""
    ids = [
        driver.submit(prompt, max_tokens=3 + 3 * index, temperature=index % 2, top_logprobs=0)
        for index, prompt in enumerate(PROMPTS)
    ]
    driver.drain()
    logprobs = [each.chosen.logprob for key in ids for each in driver.replies[key].logprobs]
    return [driver.replies[key].token_ids for key in ids], logprobs


@pytest.fixture(scope="module")
def expected(tiny_model):
    return replies(Driver(tiny_model, kernels="reference"))


@pytest.mark.parametrize("step_tokens", [1, 24, 100, 8192])
@pytest.mark.parametrize("sequences", [1, 3, 8, 100, 256, 5000])
def test_buckets_cover_every_step_with_little_padding(step_tokens, sequences):
    sampled_rows = max(sequences, min(16 * sequences, 512))
    buckets = graphs.buckets_for(step_tokens, sequences, sampled_rows)
    assert len(set(buckets)) == len(buckets) <= 80
    for tokens in range(1, min(step_tokens, graphs.MAX_GRAPH_TOKENS) + 1):
        holding = [each for each in buckets if each.tokens >= tokens]
        mixed = [each for each in holding if not each.only_decodes]
        size = min(mixed).tokens
        assert size - tokens <= max(tokens // 8, min(tokens + 2, 31))
        rows = [each.sampled_rows for each in mixed if each.tokens == size]
        assert min(rows) <= 64
        assert max(rows) >= min(tokens, sampled_rows)
        if tokens <= sequences:
            assert min(set(holding) - set(mixed)).tokens - tokens <= max(7, tokens // 4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"async_scheduling": True},
        {"async_scheduling": True, "kv_cache_tokens": 128},
        {"async_scheduling": True, "max_num_batched_tokens": 13},
    ],
    ids=str,
)
def test_padded_replays_give_the_eager_answers(tiny_model, expected, recorded, settings):
    settings = {"max_num_seqs": 10, "max_num_batched_tokens": 40} | settings
    driver = Driver(tiny_model, kernels="reference", **settings)
    assert [each.tokens for each in recorded if each.only_decodes] == [10, 8, 4, 2, 1]
    # The second round reads what the first has cached, which padding must not have touched.
    for token_ids, logprobs in (replies(driver), replies(driver)):
        assert token_ids == expected[0]
        assert logprobs == pytest.approx(expected[1], abs=1e-4)
    stats = driver.engine.stats(0)
    assert driver.engine.runner.graphs.replays == stats.steps
    assert stats.capacity_tokens == settings.get("kv_cache_tokens", 8192)


def test_a_batch_past_the_largest_graph_runs_eagerly(tiny_model, expected, recorded, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_TOKENS", 3)
    assert replies(Driver(tiny_model, kernels="reference"))[0] == expected[0]
    assert [each.tokens for each in recorded] == [3, 3, 2, 1]


@pytest.mark.parametrize("settings", [{"enforce_eager": True}, {"kernels": "cpu"}], ids=str)
def test_nothing_is_recorded(tiny_model, expected, recorded, settings):
    assert replies(Driver(tiny_model, **{"kernels": "reference", **settings}))[0] == expected[0]
    assert not recorded


def test_a_capture_that_fails_names_the_remedy(tiny_model, monkeypatch):
    def record(work):
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(graphs, "recorder_for", lambda backend: record)
    with pytest.raises(StartError, match=r"not permitted\n--enforce-eager"):
        Driver(tiny_model, kernels="reference")


def test_garbage_is_collected_before_the_first_capture(tiny_model, monkeypatch):
    """Destroying an earlier engine's graph during a capture would break that capture."""

    class Cycle:
        def __init__(self):
            self.itself = self

    garbage, was_alive = [], []

    def recorder_for(backend):
        cycle = Cycle()
        garbage.append(weakref.ref(cycle))
        gc.collect()  # it is now in the oldest generation
        return lambda work: was_alive.append(garbage[0]() is not None) or work

    monkeypatch.setattr(graphs, "recorder_for", recorder_for)
    monkeypatch.setattr(graphs, "MAX_GRAPH_TOKENS", 4)
    Driver(tiny_model, kernels="reference")
    assert set(was_alive) == {False}
