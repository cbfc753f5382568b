import pytest

from kvgrove.bench.client import Reply
from kvgrove.bench.driver import Run
from kvgrove.bench.summary import Ratio, summarise
from kvgrove.bench.workloads import Scenario

SCENARIO = Scenario(
    "all",
    (
        "turns_per_second",
        "output_tokens_per_second",
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
    ),
    [],
)


def run(target, seconds, ttft=2.0, cached_tokens=200):
    """Eleven tokens, of which only three had a chunk; the last came a second after the first."""
    reply = Reply(1000, cached_tokens, 11, [ttft, ttft + 0.1, ttft + 0.4], ttft + 1)
    return Run(SCENARIO, target, seconds, [reply])


def test_rates_come_from_usage_and_the_finishing_chunk():
    figures = summarise([run("a", seconds=4)], ["a"])["all"].figures["a"]
    expected = {
        "turns_per_second": 0.25,
        "output_tokens_per_second": 2.75,
        "prefill_tokens_per_second": 400,
        "decode_tokens_per_second": 10,
        "computed_tokens": 800,
        "ttft_p99_ms": 2000,
        "itl_p50_ms": 200,
        "itl_p95_ms": 290,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_the_first_target_is_compared_with_the_best_other_at_each_figure():
    runs = [run("slow", 8, ttft=1.0), run("quick", 4, ttft=5.0)]
    runs += [run("ours", seconds) for seconds in (1, 2, 50)]
    ratios = summarise(runs, ["ours", "slow", "quick"])["all"].ratios
    assert ratios["turns_per_second"] == Ratio(2.0, "quick")
    assert ratios["ttft_p50_ms"] == Ratio(2.0, "slow")


def test_what_a_server_does_not_show_is_not_invented():
    silent = Run(SCENARIO, "b", 3.0, [Reply(1000, None, 11, [3.0], 3.0)])
    summary = summarise([run("a", 4), silent], ["a", "b"])["all"]
    unknown = ["cached_tokens", "computed_tokens", "decode_tokens_per_second", "itl_p50_ms"]
    assert [summary.figures["b"][name] for name in unknown] == [None] * 4
    assert "decode_tokens_per_second" not in summary.ratios
