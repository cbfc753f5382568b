"""Benchmarks of the Triton sampler against the torch sampler, which sorts the vocabulary."""

from statistics import median

import pytest
import torch

from kvgrove.engine.sampling.sampler import sample_with_torch
from tests.gpu.exclusive.timing import seconds, wall_seconds
from tests.gpu.test_sampling import LARGE_VOCAB, SMALL_VOCAB, new_row, triton_sampler
from tests.gpu.trial import LONG
from tests.kernels.backends import DEVICE, ON_GPU

pytestmark = LONG

VOCAB, ROWS, STEPS = (LARGE_VOCAB, (1, 32, 256), 9) if ON_GPU else (SMALL_VOCAB, (2,), 1)
PROMPT = range(min(VOCAB, 4096))
OPTIONS = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "top-k and top-p": {"top_k": 20, "top_p": 0.95},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
}


def decode(sampler, logits, options):
    """Each step's tokens, the host's time to launch a step, and the time until its tokens come."""
    rows = [new_row(PROMPT, seed=seed, **options) for seed in range(len(logits))]
    results, launch_times, read_times = [], [], []

    def launch_step(token_id):
        for row in rows:
            row.tokens.append(token_id)
        return sampler(logits, rows)

    for _ in range(STEPS):
        launch_times.append(wall_seconds(lambda: launch_step(1)))
        read_times.append(wall_seconds(lambda: results.extend(launch_step(2).result())))
    return results, median(launch_times), median(read_times)


@pytest.mark.parametrize("name", OPTIONS)
def test_sampling(name, report, monkeypatch):
    """The logits are flat, which is the costly case: top-p keeps a fifth of the vocabulary."""
    from kvgrove.kernels.triton.sampling.launch import SamplingKernels

    launches, launch = [], SamplingKernels.launch
    monkeypatch.setattr(SamplingKernels, "launch", lambda *a: launches.append(a) or launch(*a))
    generator = torch.Generator(DEVICE).manual_seed(0)
    for rows in ROWS:
        logits = 2 * torch.randn(rows, VOCAB, device=DEVICE, generator=generator)
        found, host_seconds, ours = decode(triton_sampler(VOCAB), logits, OPTIONS[name])
        expected, _, theirs = decode(sample_with_torch, logits, OPTIONS[name])
        # Rounding decides a race that is nearly tied.
        assert sum(a != b for a, b in zip(found, expected, strict=True)) <= len(found) // 1000
        device_seconds = seconds(lambda: launch(*launches[-1]))
        figures = f"kernels {device_seconds * 1e6:.0f} us, host {host_seconds * 1e6:.0f} us, "
        figures += f"in all {ours * 1e6:.0f} us against torch's {theirs * 1e6:.0f} us"
        report(f"sampling, {name}, {rows} rows", figures, theirs / ours)
