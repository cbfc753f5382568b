"""The speed of linear layers in each format, and of experts. Each result is also checked."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kvgrove.kernels.functions import apply_glu, run_experts
from kvgrove.kernels.ops import Activation
from tests.gpu.exclusive.timing import seconds
from tests.gpu.trial import LONG, SERVING_DTYPE
from tests.kernels.backends import DEVICE, HAS_FP8, ON_GPU, triton_backend
from tests.kernels.packing import random_packed

pytestmark = LONG

DTYPE = getattr(torch, SERVING_DTYPE)
# Qwen3-8B's MLP. Several copies in turn keep the weights out of the L2 cache.
HIDDEN, INNER, COPIES = (4096, 12288, 4) if ON_GPU else (128, 64, 1)
LINEAR_ROWS = (1, 32, 256, 4096) if ON_GPU else (1,)
EXPERT_TOKENS = (1, 32, 256, 8192) if ON_GPU else (1,)
EXPERTS = {  # the kind of weights, experts, top_k, hidden size and intermediate size
    "Qwen3-30B-A3B": ("dense", 128, 8, 2048, 768),
    "Qwen3.5-35B-A3B": ("dense", 256, 8, 2048, 512),
    "Qwen3.5-35B-A3B-FP8": ("w8a8-block", 256, 8, 2048, 512),
    "gpt-oss-20b": ("mxfp4", 32, 4, 2880, 2880),
}
DISTINCT_EXPERTS = 3
DRAWN_ROWS = 384  # a weight repeats so many, which the host draws quickly


def draw(kind, outputs, inputs, seed=0):
    """A weight on the device, and its values in float32."""
    packed_kind = "int8-channel" if kind == "dense" else kind.replace("w8a8", "fp8")
    weight = random_packed(packed_kind, DRAWN_ROWS, inputs, seed).copy_to(DEVICE)
    weight = weight.take_rows(torch.arange(outputs, device=DEVICE) % (DRAWN_ROWS - 1))
    if kind == "dense":
        dense = weight.dequantize().to(DTYPE)
        return dense, dense.float()
    return replace(weight, allows_fp8_inputs=kind.startswith("w8a8")), weight.dequantize()


def stored_bytes(*matrices):
    return sum(part.nbytes for each in matrices for part in each.tensors if part is not None)


def assert_near(actual, expected, kind):
    bound = 0.07 if kind.startswith("w8a8") and HAS_FP8 else 0.012
    assert (actual - expected).norm() / expected.norm() < bound


def gated(weight, x):
    return apply_glu(Activation.SILU, *(x @ weight.T).chunk(2, 1))


def describe(rows, taken, size, operations, bandwidth, matmul_rate):
    """Against whichever of the two ceilings is nearer."""
    streamed, multiplied = size / taken / bandwidth, operations / taken / matmul_rate
    ceiling = "a copy's bandwidth" if streamed > multiplied else "the 16-bit matmul rate"
    return f"{rows:,}: {taken * 1e6:,.0f} us, {max(streamed, multiplied):.2f} of {ceiling}"


@pytest.mark.parametrize("kind", ["dense", "w8a8-channel", "w8a8-block", "int4-zeros", "nvfp4"])
def test_an_mlp(report, bandwidth, matmul_rate, kind):
    backend, lines = triton_backend(DTYPE), []
    gate_up, exact_gate_up = draw(kind, 2 * INNER, HIDDEN)
    down, exact_down = draw(kind, HIDDEN, INNER)
    mlps = [
        (backend.gated_linear(gate_up, None), backend.linear(down, None)) for _ in range(COPIES)
    ]
    size = stored_bytes(*(each.matrix for each in mlps[0]))

    def run(x):
        return [second(first(x)) for first, second in mlps]

    for rows in LINEAR_ROWS:
        x = torch.randn(rows, HIDDEN, device=DEVICE, dtype=DTYPE)
        assert_near(run(x)[0][-8:], gated(exact_gate_up, x[-8:].float()) @ exact_down.T, kind)
        taken = seconds(partial(run, x), 6) / COPIES
        lines.append(describe(rows, taken, size, 6 * rows * HIDDEN * INNER, bandwidth, matmul_rate))
    report(f"Qwen3-8B's MLP, {kind}, by rows", "; ".join(lines))


@pytest.mark.parametrize("model", EXPERTS)
def test_a_layer_of_experts(report, bandwidth, matmul_rate, model):
    kind, *sizes = EXPERTS[model]
    experts, top_k, hidden, inner = sizes if ON_GPU else (4, 2, 128, 32)
    backend, lines = triton_backend(DTYPE), []
    gate_ups = [draw(kind, 2 * inner, hidden, seed) for seed in range(DISTINCT_EXPERTS)]
    downs = [draw(kind, hidden, inner, seed) for seed in range(DISTINCT_EXPERTS)]

    def for_all(distinct):
        return [distinct[index % DISTINCT_EXPERTS] for index in range(experts)]

    layer = backend.experts(
        for_all([backend.gated_linear(each, None) for each, _ in gate_ups]),
        for_all([backend.linear(each, None) for each, _ in downs]),
        0,
    )
    exact = (
        for_all([partial(gated, each) for _, each in gate_ups]),
        for_all([partial(torch.nn.functional.linear, weight=each) for _, each in downs]),
    )

    def run(x, steps):
        return [layer(x, routes) for routes in steps]

    for tokens in EXPERT_TOKENS:
        x = torch.randn(tokens, hidden, device=DEVICE, dtype=DTYPE)
        # Steps of one token choose other experts in turn, so that theirs are not in the L2 cache.
        scores = torch.rand(16 if tokens == 1 and ON_GPU else 2, tokens, experts, device=DEVICE)
        weights, chosen = scores.topk(top_k)
        steps = torch.cat((chosen.float(), weights), dim=2)
        expected = run_experts(*exact, 0, None, x[-2:].float(), steps[0, -2:])
        assert_near(layer(x, steps[0])[-2:], expected, kind)
        taken = seconds(partial(run, x, steps), 6) / len(steps)
        size = stored_bytes(layer.gate_ups, layer.downs) * len(chosen[0].unique()) / experts
        operations = 6 * tokens * top_k * hidden * inner
        lines.append(describe(tokens, taken, size, operations, bandwidth, matmul_rate))
    report(f"Experts of {model}, by tokens", "; ".join(lines))
