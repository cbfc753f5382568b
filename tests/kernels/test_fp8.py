"""fp8 KV on the reference and on every CPU build. Triton's has tests of its own."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.formats import DENSE, FP8, Fp8KV
from kvgrove.kernels.interface import KVShape, Rotary
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.selection import select_backend
from kvgrove.protocol import EngineSettings
from tests.kernels.backends import DEVICE, ON_GPU
from tests.kernels.cpu_builds import cpu_backend
from tests.kernels.stepping import Stepper, Twins, assert_close, exact_backend, random_qkv

SCALES = Fp8KV(
    key_scales=torch.tensor([[0.011, 0.5], [0.03, 0.07]]),
    value_scales=torch.tensor([[0.3, 0.013], [0.09, 0.02]]),
)
SHAPE = KVShape(layers=2, heads=6, kv_heads=2, head_dim=48, page_tokens=16, format=SCALES)
MAKERS = {
    "reference": partial(ReferenceBackend, DEVICE),
    **{f"cpu-{isa}": partial(cpu_backend, isa) for isa in ([] if ON_GPU else ISAS)},
}


@pytest.fixture(params=MAKERS)
def backend(request):
    return MAKERS[request.param](torch.float32)


def test_numbers_round_to_the_nearest_e4m3_and_saturate(backend):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()  # 0 to 448
    lower, upper = grid[:-1], grid[1:]
    ties = (lower + upper) / 2
    even = torch.where(torch.arange(126) % 2 == 0, lower, upper)
    beyond = torch.tensor([449, 464, 480, 1e4, 1e30, 2e38, torch.inf])
    given = torch.cat((grid, ties, ties * 0.999, ties * 1.001, beyond))
    expected = torch.cat((grid, even, lower, upper, torch.full_like(beyond, 448)))
    given, expected = (torch.cat((x, -x)).view(-1, 32) / 4 for x in (given, expected))

    # A token that sees only itself gets its own value back.
    shape = KVShape(1, 1, 1, 32, 16, Fp8KV(torch.ones(1, 1), torch.full((1, 1), 0.25)))
    qkv = torch.cat((torch.zeros(len(given), 64), given), dim=1)
    chunks = [(0, 1, [page]) for page in range(len(given))]
    assert torch.equal(Stepper(backend, shape, len(given)).attend(chunks, qkv).cpu(), expected)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_ragged_batch_among_nan_leftovers(backend, layer):
    twins = Twins(backend, SHAPE, 26, head_norm=bool(layer))
    long = list(range(25, 6, -1))
    twins.write([(0, 290, long), (0, 15, [3])], layer)
    chunks = [(290, 1, long), (15, 18, [3, 1, 5]), (0, 1, [2]), (80, 2, [*long[:5], 4])]
    qkv = random_qkv(SHAPE, 22, seed=2)
    actual = twins.subject.attend(chunks, qkv, layer).cpu()
    expected = twins.reference.attend(chunks, qkv, layer)
    # A few turned keys lie on a tie, and the last bit of a norm or a sine decides where they go.
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_attention_stays_near_that_over_exact_kv(backend):
    qkv, chunks = random_qkv(SHAPE, 40), [(0, 40, [2, 0, 1])]
    exact = Stepper(exact_backend(), replace(SHAPE, format=DENSE), 3).attend(chunks, qkv, 1)
    error = Stepper(backend, SHAPE, 3).attend(chunks, qkv, 1).cpu() - exact
    assert 0.01 < error.norm() / exact.norm() < 0.06


def test_a_copied_page_continues_apart_from_its_source(backend):
    twins = Twins(backend, SHAPE, 4)
    twins.write([(0, 32, [2, 0])], 1)
    twins.copy_page(0, 3)
    twins.assert_same_attention([(23, 1, [2, 3]), (32, 1, [2, 0, 1])], 1)


def test_a_move_turns_the_keys_and_keeps_the_values(backend):
    moved, written = Stepper(backend, SHAPE, 4), Stepper(backend, SHAPE, 4)
    run, last = random_qkv(SHAPE, 20), random_qkv(SHAPE, 1, seed=1)
    moved.write([(0, 20, [0, 1])], run, 1)
    # A quarter turn only swaps a key's halves and a sign, so nothing is rounded a second time.
    sin = torch.ones(1, 24, device=backend.device)
    moved.pool.move(np.arange(20), np.arange(32, 52), Rotary(sin * 0, sin))
    keys = run.view(20, 10, 48)[:, 6:8]
    keys.copy_(torch.cat((-keys[..., 24:], keys[..., :24]), dim=2))
    written.write([(0, 20, [2, 3])], run, 1)
    outputs = (each.attend([(20, 1, [2, 3])], last, 1) for each in (moved, written))
    assert_close(*outputs, torch.float32)


def test_a_key_that_turns_past_the_largest_number_saturates(backend):
    stepper = Stepper(backend, SHAPE, 2)
    stepper.write([(0, 1, [0])], random_qkv(SHAPE, 1).fill_(1000))
    half = torch.full((1, 24), 0.5**0.5, device=backend.device)
    stepper.pool.move(np.array([0]), np.array([16]), Rotary(half, half))
    assert stepper.attend([(1, 1, [1])], random_qkv(SHAPE, 1)).isfinite().all()


def test_a_gpu_without_the_type_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    settings = EngineSettings(
        model_folder="", device="cuda", kernels="reference", kv_cache_dtype="fp8"
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(StartError, match=r"8\.9 or later.*has 8\.6.*--kv-cache-dtype auto"):
        select_backend(settings, "bfloat16")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert select_backend(settings, "bfloat16")[0].device.type == "cuda"
