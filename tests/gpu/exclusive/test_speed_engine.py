"""Benchmarks of whole steps at Qwen3-8B's shape, by the host's clock from plan to commit."""

from statistics import median

import pytest
import torch

from kvgrove.kernels import ops
from kvgrove.models.config import read_config
from kvgrove.models.sharding import Shard
from kvgrove.planning.rates import read_rates
from kvgrove.protocol import EngineSettings, Sampling, Submit
from kvgrove.worker.loading import load_engine
from tests.gpu.exclusive.timing import wall_seconds
from tests.gpu.results import results_folder
from tests.gpu.trial import LONG, PAGE_TOKENS, SERVING_DTYPE, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU
from tests.tiny import make_model

pytestmark = LONG

BATCHES, PROMPTS, STEPS = ((1, 32, 256), (2048, 8192), 60) if ON_GPU else ((1, 2), (64,), 2)
SETTLING_STEPS = 10 if ON_GPU else 2


def start(folder, **changes):
    settings = EngineSettings(
        model_folder=str(folder),
        device=str(DEVICE),
        kernels="triton",
        dtype=SERVING_DTYPE,
        enable_speculation=False,
        kv_cache_tokens=65536 if ON_GPU else 1024,
        **changes,
    )
    return load_engine(settings)


def decode_step_seconds(engine, sequences):
    sampling = Sampling(max_tokens=SETTLING_STEPS + STEPS + 2, temperature=0, ignore_eos=True)
    for index in range(sequences):
        engine.submit(Submit(index, "tenant", random_prompt(3 + index, PAGE_TOKENS), sampling))
    for _ in range(SETTLING_STEPS):
        engine.step()
    outputs = []
    taken = wall_seconds(lambda: [outputs.extend(engine.step()) for _ in range(STEPS)])
    assert sum(len(output.token_ids) for output in outputs) == sequences * STEPS
    while engine.has_work:
        engine.step()
    return taken / STEPS


def prefill_seconds(engine, first_token, tokens):
    """Until the first token of a prompt that is not cached."""
    sampling = Sampling(max_tokens=1, temperature=0)
    engine.submit(Submit(0, "tenant", random_prompt(first_token, tokens), sampling))
    outputs = []

    def run():
        while not outputs:
            outputs.extend(engine.step())

    taken = wall_seconds(run)
    assert (outputs[0].finish.cached_tokens, len(outputs[0].token_ids)) == (0, 1)
    return taken


@pytest.fixture(scope="module")
def rates(pytestconfig):
    """Collects what `kvgrove plan --rates` takes, and writes it if it was measured on a GPU."""
    measured = {}
    yield measured
    if ON_GPU and "tflops" in measured:
        lines = [f'measured_on = "{torch.cuda.get_device_name(DEVICE)}"']
        lines += [f"{name} = {value:.1f}" for name, value in measured.items()]
        file = results_folder(pytestconfig) / "rates.toml"
        file.write_text("\n".join(lines) + "\n")
        read_rates(str(file))


def test_decode_and_prefill(report, rates, bandwidth, matmul_rate, large_model):
    config, engine = read_config(large_model), start(large_model)
    shard, table_values = Shard(config), config.vocab_size * config.model.hidden_size
    streamed_bytes = (shard.parameters - table_values) * getattr(torch, SERVING_DTYPE).itemsize
    for sequences in BATCHES:
        taken, limit = decode_step_seconds(engine, sequences), streamed_bytes / bandwidth
        figures = f"{taken * 1e3:.2f} ms against {limit * 1e3:.2f} to stream the weights"
        target = 0.75 if sequences == 1 else None
        report(f"Decode step, batch of {sequences}", figures, limit / taken, target)
        rates.setdefault("gb_per_second", streamed_bytes / taken / 1e9)

    layer_values = shard.parameters - 2 * table_values
    query_width = sum(op.output.width for op in shard.graph.ops if isinstance(op, ops.Attend))
    for index, tokens in enumerate(PROMPTS):
        taken = median(prefill_seconds(engine, 300 + 3 * index + n, tokens) for n in range(3))
        rate = (2 * tokens * layer_values + 2 * tokens**2 * query_width) / taken
        figures = (
            f"{taken * 1e3:.1f} ms, {rate / 1e12:,.0f} TFLOP/s against a large matmul's "
            f"{matmul_rate / 1e12:,.0f}"
        )
        report(f"Prefill, {tokens:,} tokens", figures, rate / matmul_rate, 0.6)
        rates["tflops"] = rate / 1e12


def test_the_hosts_time(report, rates, tmp_path):
    """On models so narrow that the device always waits for the host."""
    shallow = start(make_model(tmp_path / "shallow", "qwen3", num_hidden_layers=1))
    alone, many = (decode_step_seconds(shallow, each) for each in (1, BATCHES[-1]))
    folder = make_model(tmp_path / "deep", "qwen3", num_hidden_layers=8)
    eager = decode_step_seconds(start(folder, enforce_eager=True), 1)

    sequence_us = max(many - alone, 0) / (BATCHES[-1] - 1) * 1e6
    step_us = max(alone * 1e6 - sequence_us, 0)
    operation_us = max(eager - alone, 0) / len(Shard(read_config(folder)).graph.ops) * 1e6
    rates.update(host_step_us=step_us, host_sequence_us=sequence_us, host_operation_us=operation_us)
    figures = f"{step_us:.0f} us a step and {sequence_us:.1f} a sequence"
    report("Host time", f"{figures}; without a graph, {operation_us:.1f} an operation")
