"""int8 KV: the reference against dense attention, and the other back ends against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.formats import DENSE, Int8KV
from kvgrove.kernels.interface import KVShape, Rotary
from tests.kernels.backends import ON_GPU, needs_triton, triton_backend
from tests.kernels.cpu_builds import cpu_backend
from tests.kernels.stepping import Stepper, angles_at, exact_backend, random, random_qkv

# Of the result's length. Native kernels round the queries too, and the reference does not.
ROUNDING = 0.02
# Triton's interpreter warns of the NaN that `Stepper` fills pages with.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
BUILDS = [] if ON_GPU else [*ISAS, "avx2-pairs"]
TRITON = {"triton": torch.float16} | ({"triton-bfloat16": torch.bfloat16} if ON_GPU else {})


@pytest.fixture(params=[*BUILDS, *(pytest.param(name, marks=needs_triton) for name in TRITON)])
def backend(request):
    if request.param in TRITON:
        return triton_backend(TRITON[request.param])
    isa, _, without_vnni = request.param.partition("-")
    return cpu_backend(isa, torch.bfloat16, vnni=not without_vnni)


def int8_shape(heads=6, kv_heads=2, head_dim=64, page_tokens=16, **changes):
    halves = (random(2, kv_heads, head_dim // 2, seed=3) / 2).round().exp2()
    format = Int8KV(torch.cat((halves, halves), dim=2))
    return KVShape(2, heads, kv_heads, head_dim, page_tokens, format, **changes)


def error(actual, expected):
    """The largest of any row, relative to that row."""
    return ((actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()


def output_rounding(backend):
    """What a bound must allow for if the results themselves are bfloat16."""
    return 2**-8 if backend.name == "triton" and backend.dtype == torch.bfloat16 else 0


def attend_after(backend, shape, spans, **options):
    """Sequences of (past tokens, new tokens), on pages whose every byte was 0xFF."""
    pages_each = max(map(sum, spans)) // shape.page_tokens + 1
    stepper = Stepper(backend, shape, pages_each * len(spans), dirty_pages=[0], **options)
    stepper.cache.memory.pages.fill_(0xFF)
    chunks = []
    for index, (past, new) in enumerate(spans):
        table = range(index, pages_each * len(spans), len(spans))[::-1]
        if past:
            stepper.write([(0, past, table)], random_qkv(shape, past, index), layer=1)
        chunks.append((past, new, table))
    return stepper.attend(chunks, random_qkv(shape, sum(new for _, new in spans), 9), layer=1)


def test_the_reference_is_near_dense_attention():
    shape, spans = int8_shape(), [(0, 20), (90, 3)]
    dense = attend_after(exact_backend(), replace(shape, format=DENSE), spans)
    assert 1e-4 < error(attend_after(exact_backend(), shape, spans), dense) < ROUNDING


def test_smoothing_keeps_large_key_elements_from_swamping_the_rest():
    sizes = torch.ones(1, 1, 64)
    sizes[..., [3, 35]] = 256
    qkv = random(50, 192) * torch.cat((1 / sizes, sizes, sizes**0), dim=2)[0]

    def attend(format):
        stepper = Stepper(exact_backend(), KVShape(1, 1, 1, 64, 16, format), 4)
        return stepper.attend([(0, 50, range(4))], qkv)

    assert error(attend(Int8KV(sizes)), attend(DENSE)) < ROUNDING
    assert error(attend(Int8KV(sizes**0)), attend(DENSE)) > 10 * ROUNDING


@pytest.mark.parametrize(
    ("shape", "spans", "options"),
    [
        (int8_shape(), [(0, 37), (530, 1), (255, 2), (0, 1)], {}),
        (int8_shape(4, 1, 80, 32), [(70, 1), (3, 9)], {"head_norm": True, "query_scales": True}),
        (int8_shape(2, 1, 256, window=21), [(300, 1), (7, 40)], {"sinks": True}),
    ],
    ids=["long", "padded", "window"],
)
def test_prompts_and_decodes_follow_the_reference(backend, shape, spans, options):
    actual = attend_after(backend, shape, spans, **options)
    assert error(actual, attend_after(exact_backend(), shape, spans, **options)) < ROUNDING


def test_a_small_weight_counts_beside_a_large_one_with_no_value(backend):
    """As behind a first token that takes nearly all attention."""
    shape = KVShape(1, 1, 1, 64, 16, Int8KV(torch.ones(1, 1, 64)))
    qkv = torch.zeros(200, 3, 64)
    qkv[:, 0, 0], qkv[0, 1, 0], qkv[1:, 2] = 8, 9, 1
    stepper = Stepper(backend, shape, 13, rotates=False)
    output = stepper.attend([(0, 200, range(13))], qkv.flatten(1))
    expected = 199 / (199 + np.exp(9))
    assert output[-1].tolist() == pytest.approx(
        [expected] * 64, rel=3e-3 + output_rounding(backend)
    )


def test_a_hit_changes_no_stored_byte_and_hardly_any_result(backend):
    """One reads a long prompt whole. Two others share its first pages, and compute the rest."""
    shape, table = int8_shape(), list(range(19))
    qkv, stepper = random_qkv(shape, 304), Stepper(backend, shape, 29, dirty_pages=[0])
    stepper.cache.memory.pages.zero_()
    cold = stepper.attend([(0, 304, table)], qkv).float().cpu()
    tables = [table[:14] + list(range(first, first + 5)) for first in (19, 24)]
    stepper.write([(224, 79, each) for each in tables], qkv[224:303].repeat(2, 1))
    warm = stepper.attend([(303, 1, each) for each in tables], qkv[[303, 303]])
    pages = stepper.cache.memory.pages
    assert torch.equal(pages[19:24], pages[14:19])
    assert error(warm, cold[[303, 303]]) < 2e-3 + output_rounding(backend)


def test_moved_slots_read_as_if_written_at_their_new_positions(backend):
    shape = int8_shape(2, 2, 80)
    moved, written = Stepper(backend, shape, 6), Stepper(backend, shape, 6)
    run, last = random_qkv(shape, 20), random_qkv(shape, 1, seed=1)
    moved.write([(26, 20, [0, 4, 5])], run, layer=1)
    angles = angles_at(torch.tensor([5, -26]), shape.head_dim).to(backend.device)
    moved.pool.move(np.arange(74, 94), np.arange(16, 36), Rotary(angles.cos(), angles.sin()))
    written.write([(0, 20, [1, 2])], run, layer=1)
    actual, expected = (each.attend([(20, 1, [1, 2])], last, layer=1) for each in (moved, written))
    assert error(actual, expected.float().cpu()) < ROUNDING
