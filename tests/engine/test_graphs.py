"""Bucketing and padding. A graph's stand-in takes no arguments, so it sees only fixed buffers."""

import pytest

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.errors import StartError
from tests.engine.driving import Driver
from tests.engine.test_engine import random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 16, 17, 30, 9, 22)]


@pytest.fixture
def recorded_rows(monkeypatch):
    rows = []

    def record(work):
        work()
        rows.append(work.args[0])
        return work

    monkeypatch.setattr(graphs, "recorder_for", lambda backend: record)
    return rows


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


@pytest.mark.parametrize("most", [1, 3, 8, 100, 256, 5000])
def test_buckets_cover_every_batch_with_little_padding(most):
    sizes = graphs.bucket_sizes(most)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == min(most, graphs.MAX_GRAPH_ROWS)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) - rows <= max(7, rows // 4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"async_scheduling": True}, {"async_scheduling": True, "kv_cache_tokens": 128}],
    ids=str,
)
def test_padded_replays_give_the_eager_answers(tiny_model, expected, recorded_rows, settings):
    driver = Driver(tiny_model, kernels="reference", max_num_seqs=10, **settings)
    assert recorded_rows == [10, 8, 4, 2, 1]
    # The second round reads what the first has cached, which padding must not have touched.
    for token_ids, logprobs in (replies(driver), replies(driver)):
        assert token_ids == expected[0]
        assert logprobs == pytest.approx(expected[1], abs=1e-4)
    stats = driver.engine.stats(0)
    assert stats.steps / 2 < driver.engine.runner.graphs.replays < stats.steps
    assert stats.capacity_tokens == settings.get("kv_cache_tokens", 8192)


def test_a_batch_past_the_largest_graph_runs_eagerly(
    tiny_model, expected, recorded_rows, monkeypatch
):
    monkeypatch.setattr(graphs, "MAX_GRAPH_ROWS", 3)
    assert replies(Driver(tiny_model, kernels="reference"))[0] == expected[0]
    assert recorded_rows == [3, 2, 1]


@pytest.mark.parametrize("settings", [{"enforce_eager": True}, {"kernels": "cpu"}], ids=str)
def test_nothing_is_recorded(tiny_model, expected, recorded_rows, settings):
    assert replies(Driver(tiny_model, **{"kernels": "reference", **settings}))[0] == expected[0]
    assert not recorded_rows


def test_a_capture_that_fails_names_the_remedy(tiny_model, monkeypatch):
    def record(work):
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(graphs, "recorder_for", lambda backend: record)
    with pytest.raises(StartError, match=r"not permitted\n--enforce-eager"):
        Driver(tiny_model, kernels="reference")
