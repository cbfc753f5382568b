"""The recurrent layers at real sizes, and the small operations between a layer's matmuls."""

import math

import pytest
import torch

from kvgrove.kernels import ops
from kvgrove.kernels.functions import rms_norm, route
from kvgrove.kernels.ops import Activation, Routing
from kvgrove.kernels.recurrence import advance
from tests.gpu.exclusive.timing import seconds
from tests.gpu.trial import LONG, SERVING_DTYPE
from tests.kernels.backends import DEVICE, ON_GPU, triton_backend
from tests.kernels.recurrent_steps import (
    OPS,
    Chunk,
    convolution,
    scan,
    scattered_state,
    weights_of,
)

pytestmark = LONG

DTYPE = getattr(torch, SERVING_DTYPE)
if ON_GPU:
    LAYERS = {
        "Qwen3.5-27B's delta rule": scan(ops.DeltaRule, 16, 48, 128, 128),
        "Nemotron-3-Nano's Mamba-2": scan(ops.Mamba2, 8, 64, 128, 64, "skip", (0.0, math.inf)),
        "Qwen3.5-27B's convolution": convolution(10240, 4, None, Activation.SILU),
    }
    SEQUENCES, TOKENS, HIDDEN_SIZE, LAUNCHES = 256, 8192, 4096, 50
else:
    LAYERS = {name: OPS[name] for name in ("delta-rule", "long-convolution")}
    SEQUENCES, TOKENS, HIDDEN_SIZE, LAUNCHES = 2, 20, 64, 1


def assert_near(actual, expected):
    assert (actual.float() - expected).norm() < 0.01 * expected.norm()


def timed_step(op, chunks):
    """The step's seconds. Its last sequence is checked against torch in float32."""
    weights = {name: each.to(DEVICE, copy=True) for name, each in weights_of(op).items()}
    run = triton_backend(DTYPE).recurrence(op, weights)
    state = scattered_state(op, chunks, DEVICE)
    generator = torch.Generator(DEVICE).manual_seed(0)
    state.memory.normal_(generator=generator)
    tokens = sum(chunk.rows for chunk in chunks)
    inputs = [torch.randn(tokens, x.width, device=DEVICE, generator=generator) for x in op.inputs]
    inputs[0] = inputs[0].to(DTYPE)

    table, rows = state.batch.tables[-1], slice(-chunks[-1].rows, None)
    expected, after = advance(op, weights, state.read(0, table), *(x[rows] for x in inputs))
    assert_near(run(state, *inputs)[rows], expected)
    assert_near(state.read(0, table), after)
    return seconds(lambda: run(state, *inputs))


@pytest.mark.parametrize("name", LAYERS)
def test_decoding_reads_and_writes_each_state_once(name, report, bandwidth):
    op = LAYERS[name]
    time = timed_step(op, [Chunk(1)] * SEQUENCES)
    rate = SEQUENCES * 2 * 4 * math.prod(op.units) / time
    figures = f"{time * 1e6:.0f} us, {rate / 1e9:.0f} GB/s of state, against a copy"
    report(f"{name}, {SEQUENCES} decodes", figures, rate / bandwidth)


@pytest.mark.parametrize("name", LAYERS)
def test_a_long_prompt(name, report):
    time = timed_step(LAYERS[name], [Chunk(TOKENS)])
    report(f"{name}, a prompt of {TOKENS} tokens", f"{time * 1e6:.0f} us")


def launch_seconds(work):
    return seconds(lambda: [work() for _ in range(LAUNCHES)]) / LAUNCHES


def test_routing_one_token(report):
    from kvgrove.kernels.triton import routing

    logits = torch.randn(1, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    arguments = logits, Routing(8), None, None
    torch.testing.assert_close(routing.route(*arguments), route(*arguments))
    ours = launch_seconds(lambda: routing.route(*arguments))
    plain = launch_seconds(lambda: route(*arguments))
    report("Routing one token to 8 of 256", f"{ours * 1e6:.1f} us, in torch {plain * 1e6:.1f} us")


def test_add_norm(report, bandwidth):
    backend = triton_backend(DTYPE)
    generator = torch.Generator(DEVICE).manual_seed(0)
    values = torch.randn(2, TOKENS, HIDDEN_SIZE, device=DEVICE, generator=generator)
    residual, update = values.to(DTYPE)
    weight = torch.ones(HIDDEN_SIZE, device=DEVICE)
    expected = rms_norm(values.sum(0), weight, 1e-6)
    assert_near(backend.add_norm(residual, update, weight, 1e-6), expected)
    one = launch_seconds(lambda: backend.add_norm(residual[:1], update[:1], weight, 1e-6))
    rate = 4 * residual.nbytes / seconds(lambda: backend.add_norm(residual, update, weight, 1e-6))
    figures = f"{one * 1e6:.1f} us for one row; {rate / 1e9:.0f} GB/s for {TOKENS}, against a copy"
    report(f"Add and norm of {HIDDEN_SIZE} columns", figures, rate / bandwidth)
