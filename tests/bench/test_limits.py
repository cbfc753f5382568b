"""The real shapes, and the limits that workloads are reported against."""

import json
import shutil

import pytest
import torch

from benchmarks.limits.__main__ import report
from benchmarks.limits.machine import Machine, Peaks
from benchmarks.limits.roofline import Roofline
from benchmarks.shapes.checkpoints import SHAPES, write_checkpoint
from benchmarks.shapes.routing import Spread, measure_spread
from kvgrove.bench.client import Reply
from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Scenario
from kvgrove.models.config import read_config
from kvgrove.models.weights.checkpoint import Checkpoint

NARROW = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_experts": 16,
    "head_dim": 16,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
# Of Qwen3-8B.
ATTENTION_INPUTS, ATTENTION_OUTPUT, MLP = 4096 * 6144, 4096 * 4096, 3 * 4096 * 12288
LAYER, OUTPUT = ATTENTION_INPUTS + ATTENTION_OUTPUT + MLP, 1000 * 4096
PEAKS = Peaks(read_bytes=1e10, float32_products=1e11, bfloat16_products=1e12, int8_products=2e12)


def roofline(folder, quantization="none", shape="Qwen3-8B", layers=2):
    config = SHAPES[shape] | {"num_hidden_layers": layers, "vocab_size": 1000, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return Roofline(read_config(folder), quantization, "auto")


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_loads_and_spreads_its_tokens_over_the_experts(tiny_model, tmp_path, name):
    shape = {key: NARROW.get(key, value) for key, value in SHAPES[name].items()}
    write_checkpoint(shape, 4, tiny_model, tmp_path)
    Checkpoint(tmp_path, read_config(tmp_path))  # refuses missing, unknown and misshapen weights
    spreads = measure_spread(tmp_path, range(200))
    assert len(spreads) == (0 if name == "Qwen3-8B" else 4)
    assert all(spread.is_wide for spread in spreads.values())


def test_a_collapsed_router_is_noticed():
    assert Spread(torch.tensor([5, 5, 0, 0])).effective_share == pytest.approx(0.5)
    assert not Spread(torch.tensor([5, 5, 0, 0])).is_wide
    assert not Spread(torch.tensor([500, 1, 1, 1])).is_wide


def test_a_decode_is_bound_by_its_weights_and_kv(tmp_path):
    kv_bytes = 1000 * 2 * 2 * 1024 * 2
    for quantization, value_bytes in (("none", 2), ("int8", 1)):
        read_bytes = (2 * LAYER + OUTPUT) * value_bytes + kv_bytes
        seconds = roofline(tmp_path, quantization).decode_seconds(PEAKS, 1000)
        assert seconds == pytest.approx(read_bytes / PEAKS.read_bytes, rel=1e-3)


def test_int4_is_counted_with_the_matrices_that_stay_at_8_bits(tmp_path):
    at_8_bits = 2 * 2 * 1024 * 4096 + OUTPUT  # the keys', the values' and the output's
    read_bytes = at_8_bits + (2 * LAYER + OUTPUT - at_8_bits) * 4.25 / 8
    seconds = roofline(tmp_path, "int4").decode_seconds(PEAKS, 1)
    assert seconds == pytest.approx(read_bytes / PEAKS.read_bytes, rel=1e-3)


def test_a_prompt_is_bound_by_the_products_up_to_its_last_kv(tmp_path):
    products = 100 * (LAYER + ATTENTION_INPUTS) + 2 * 4096 * sum(range(901, 1001))
    seconds = roofline(tmp_path).prefill_seconds(PEAKS, 900, 1000)
    assert seconds == pytest.approx(products / PEAKS.bfloat16_products)


def test_a_token_reads_only_the_experts_that_it_chooses(tmp_path):
    values = 2048 * (5120 + 4096 + 1000) + 8 * 3 * 2048 * 768
    seconds = roofline(tmp_path, shape="Qwen3-30B-A3B", layers=1).decode_seconds(PEAKS, 1)
    assert seconds == pytest.approx((2 * values + 4 * 128 * 2048) / PEAKS.read_bytes, rel=1e-3)


def test_the_report_gives_shares_of_the_limit_and_ratios_to_peers(tmp_path):
    model = roofline(tmp_path)
    prefill, decode = model.prefill_seconds(PEAKS, 0, 100), 10 * model.decode_seconds(PEAKS, 105)
    runs = [
        Run(Scenario("cold", (), []), name, 0, [Reply(100, 0, 11, [first], first + rest)])
        for name, first, rest in [
            ("kvgrove", 2 * prefill, 1.25 * decode),
            ("peer", 6 * prefill, 2.5 * decode),
        ]
    ]
    *_, prefill_line, decode_line = report(runs, [PEAKS], model).splitlines()
    assert "| 50% |" in prefill_line
    assert prefill_line.endswith("(3.00) |")
    assert "| 80% |" in decode_line
    assert decode_line.endswith("(2.00) |")


@pytest.mark.skipif(shutil.which("c++") is None, reason="no compiler")
def test_the_loops_that_measure_peaks_run_on_this_cpu(tmp_path):
    assert min(Machine(tmp_path, read_bytes=2**20, rounds=64).measure()) > 0
