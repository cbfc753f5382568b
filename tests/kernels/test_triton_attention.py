"""Split and shared attention, fixed launches and fp8 rounding in Triton, against the reference."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels.formats import Fp8KV
from kvgrove.kernels.interface import Batch, KVShape, Rotary
from tests.kernels.backends import ON_GPU, TRITON_DTYPES, dtype_name, needs_triton, triton_backend
from tests.kernels.stepping import (
    FixedRunner,
    Stepper,
    Twins,
    activation,
    assert_close,
    exact_backend,
    new_pool,
    random,
    random_qkv,
)

pytestmark = needs_triton

SHAPE = KVShape(layers=1, heads=4, kv_heads=1, head_dim=64, page_tokens=16)
TRUNK, BRANCH = [9, 2, 14, 5, 11, 7, 1, 16], [4, 13, 8, 3, 15, 6, 12, 10]
# float32 takes few keys at a time, which makes these lengths slow in the interpreter.
SLOW = [] if ON_GPU else [torch.float32]


@pytest.fixture(
    params=[
        pytest.param(dtype, marks=[pytest.mark.acceptance] * (dtype in SLOW))
        for dtype in TRITON_DTYPES
    ],
    ids=dtype_name,
)
def backend(request):
    return triton_backend(request.param)


def merged_tokens(twins, chunks):
    work = twins.subject.pool.cutter.cut(Batch.pack(chunks, 16))
    return len(work.merged_tokens)


def test_nested_shared_paths_in_a_mixed_batch(backend):
    twins = Twins(backend, replace(SHAPE, heads=8, kv_heads=2), 26)
    twins.write([(0, 261, [*TRUNK, *BRANCH, 17]), (128, 15, [*TRUNK, 18])])
    chunks = [
        (261, 1, [*TRUNK, *BRANCH, 17]),
        (143, 2, [*TRUNK, 18, 19]),
        (0, 1, [20]),
        (128, 17, [*TRUNK, 21, 22]),  # too many tokens to gain
        (256, 3, [*TRUNK, *BRANCH, 23]),
    ]
    assert merged_tokens(twins, chunks) == 6
    twins.assert_same_attention(chunks)


@pytest.mark.parametrize(("start", "tokens"), [(300, 1), (530, 7)])
def test_a_long_context_is_split(backend, start, tokens):
    twins, table = Twins(backend, replace(SHAPE, head_dim=128), 35), range(34, 0, -1)
    twins.write([(0, start, table)])
    assert merged_tokens(twins, [(start, tokens, table)]) == tokens
    twins.assert_same_attention([(start, tokens, table)])


def test_more_parts_than_are_merged_at_once_with_the_peak_in_a_late_one():
    shape, table = KVShape(1, 1, 1, 16, 16), range(145)
    backend, qkv = triton_backend(torch.float16), random_qkv(shape, 2305)
    qkv[2200:2300, 16:32] *= 2
    outputs = []
    for each in (exact_backend(), backend):
        stepper = Stepper(each, shape, 145, dirty_pages=[144])
        stepper.write([(0, 2304, table)], qkv[:-1])
        if each is backend:
            cutter = stepper.pool.cutter
            cutter.tilings = [replace(tiling, busy_tiles=100) for tiling in cutter.tilings]
            assert cutter.cut(Batch.pack([(2304, 1, table)], 16)).part_starts[-1] == 18
        outputs.append(stepper.attend([(2304, 1, table)], qkv[-1:]))
    assert_close(outputs[1], outputs[0], torch.float16)


def test_the_same_fixed_launches_serve_batch_after_batch(backend):
    twins = Twins(backend, SHAPE, 24)
    twins.write([(0, 256, [*TRUNK, *BRANCH])])
    runner = FixedRunner(twins.subject.pool, 5, 40)
    fixed = runner.attention
    # Grids smaller than the work, as the worst batches find them.
    tiles = [(tiling, 2) for tiling, _ in fixed._launches.tiles]
    fixed._launches = fixed._launches._replace(tiles=tiles)
    padding = (0, 1, [23])
    batches = [
        [(128, 1, [*TRUNK, 17 + n]) for n in range(5)],
        [(256, 1, [*TRUNK, *BRANCH, 22]), (15, 1, [4]), padding, padding, padding],
        [(129, 1, [*TRUNK, 18]), padding, padding, padding, padding],
    ]
    angles = random(5, 32)
    for seed, chunks in enumerate(batches):
        batch, qkv = Batch.pack(chunks, 16), random_qkv(SHAPE, 5, seed)
        runner.load(batch)
        outputs = []
        for each, attention in (
            (backend, fixed),
            (twins.reference.backend, twins.reference.pool.attention(batch)),
        ):
            rotary = Rotary(angles.cos().to(each.device), angles.sin().to(each.device))
            queries = attention.rotate_and_write(0, activation(each, qkv), rotary, None)
            outputs.append(attention.attend(0, queries, 0.125)[: 5 - chunks.count(padding)])
        assert_close(*outputs, backend.dtype)


def test_a_batch_of_another_size_is_not_loaded():
    fixed = FixedRunner(new_pool(triton_backend(torch.float16), SHAPE, 2), 2, 1)
    for chunks in ([(0, 1, [0])], [(0, 2, [0])], [(16, 1, [0, 1])] * 2):
        with pytest.raises(ValueError, match="expected 2 tokens in up to 2 sequences"):
            fixed.load(Batch.pack(chunks, 16))


def test_fp8_is_stored_and_read_as_by_the_reference(backend):
    if backend.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no e4m3")
    scales = Fp8KV(torch.tensor([[1, 1], [0.013, 0.5]]), torch.tensor([[1, 1], [2**-8, 3.0]]))
    shape, table = KVShape(2, 4, 2, 64, 16, scales), [*TRUNK, 3, 4]
    # Every tie between two e4m3 values below 256, and values that saturate or vanish.
    grid = torch.arange(121, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    qkv = random_qkv(shape, 146)
    qkv[:2, 384:448].copy_(
        torch.cat(((grid[1:] + grid[:-1]) / 2, torch.tensor([465, -6e3, 0, 2**-12] * 2))).view(
            2, 64
        )
        / 256
    )
    steps = [[(0, 143, table)], [(143, 2, table), (128, 1, [*TRUNK, 6])]]
    results = []
    for each in (backend, exact_backend()):
        pool = new_pool(each, shape, 17)
        pool.storage.view(torch.uint8).fill_(0x7F)  # NaN
        for chunks, rows in zip(steps, qkv.split(143), strict=True):
            # No rotation, so that both round the very same keys.
            cos = torch.ones((len(rows), 32), device=each.device)
            attention = pool.attention(Batch.pack(chunks, 16))
            queries = attention.rotate_and_write(
                1, activation(each, rows), Rotary(cos, cos * 0), None
            )
        results.append((pool.storage.cpu().float(), attention.attend(1, queries, 0.125)))
    (stored, output), (expected_stored, expected) = results
    torch.testing.assert_close(stored, expected_stored, atol=0, rtol=0, equal_nan=True)
    assert_close(output, expected, backend.dtype)


def test_norm_and_gate_wider_than_one_block(backend):
    exact, x, weight = exact_backend(), random(2, 2100), random(4200, 1, seed=1)
    normed = backend.add_norm(activation(backend, x), None, backend.vector(x[0]), 1e-5)
    assert_close(normed, exact.add_norm(x, None, x[0], 1e-5), backend.dtype)
    x = torch.tensor([[1.0], [-0.5]])
    gated = backend.gated_linear(weight, None)(activation(backend, x))
    assert_close(gated, exact.gated_linear(weight, None)(x), backend.dtype)
