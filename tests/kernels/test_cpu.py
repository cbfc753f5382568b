"""What is particular to the native kernels. test_backends.py holds them to the common contract."""

import shutil
import subprocess

import numpy as np
import psutil
import pytest
import torch

from kvgrove.kernels.cpu import builds
from kvgrove.kernels.cpu.library import ISAS, supported_builds
from kvgrove.kernels.cpu.pieces import cut_into_pieces
from kvgrove.kernels.interface import Batch, KVShape, Rotary
from tests.kernels.backends import CPU_BACKENDS
from tests.kernels.cpu_builds import cpu_backend
from tests.kernels.stepping import Twins, activation, assert_close, exact_backend, new_pool, random

SHAPE = KVShape(layers=1, heads=6, kv_heads=2, head_dim=32, page_tokens=16)


@pytest.fixture(params=CPU_BACKENDS)
def backend(request):
    return request.param()


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


needs_compiler = pytest.mark.skipif(shutil.which("c++") is None, reason="no compiler")


@needs_compiler
@pytest.mark.parametrize("isa", ISAS)
def test_every_build_compiles(isa, tmp_path):
    """`make test` has compiled those that this CPU runs. The others' tests run on an emulation."""
    if subprocess.run(["c++", *builds.ISA_FLAGS[isa], "-E", "-xc++", "/dev/null"]).returncode:
        pytest.skip(f"the compiler is older than {isa}")
    if isa in builds.runnable_isas():
        assert isa in supported_builds(), "run `make test-kernels`"
    else:
        subprocess.run(builds.compile_command(isa, tmp_path / "build.so", ["-O0"]), check=True)


@needs_compiler
def test_torch_agrees_on_which_builds_can_run():
    best = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
    assert (best or "portable") in builds.runnable_isas()


@pytest.mark.parametrize(
    ("failing", "expected"),
    [("", ["probe", "c"]), ("c", ["probe", "c", "b"]), ("probe", ["probe"])],
)
def test_an_install_compiles_only_the_fastest_build_that_it_can(monkeypatch, failing, expected):
    compiled = []
    monkeypatch.setattr(builds, "build", lambda name: compiled.append(name) or name != failing)
    monkeypatch.setattr(builds, "runnable_isas", lambda: ["a", "b", "c"])
    builds.build_for_this_cpu()
    assert compiled == expected


def test_with_no_compiler_a_build_warns_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    builds.build_for_any_cpu(tmp_path)
    assert "_portable.abi3.so did not compile at all" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_builds_of_other_source_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "SOURCES", shutil.copytree(builds.SOURCES, tmp_path / "native"))
    assert "portable" in supported_builds()
    with (builds.SOURCES / "pool.h").open("a") as header:
        header.write("\n")
    assert supported_builds() == {}


def test_the_kernels_run_on_as_many_threads_as_torch(threads):
    assert cpu_backend("portable", torch.float32).name == f"cpu (portable, {threads} threads)"


@pytest.mark.parametrize("inputs", [37, 96])  # AMX takes only multiples of 32
def test_a_row_of_a_product_is_bit_for_bit_the_same_in_any_batch(backend, threads, inputs):
    weight, bias = random(75, inputs) / 8, random(75, seed=1)
    x = torch.randn(70, inputs, generator=torch.Generator().manual_seed(0))
    linear = backend.linear(weight, bias)
    whole = linear(x)
    assert_close(whole, x @ weight.to(backend.dtype).float().T + bias, backend.dtype)
    linear(torch.full_like(x, torch.nan))  # leaves the kernel's buffers dirty
    for rows in (*range(1, 18), 32, 33, 49):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_silu_is_right_over_the_whole_range(backend):
    gates = torch.tensor([-3e38, -1e4, -90, -20, -1, 0, 2**-20, 1, 20, 90, 1e4]).bfloat16().float()
    x = torch.stack([gates, torch.ones_like(gates)], dim=1)
    actual = backend.gated_linear(torch.eye(2), None)(x)[:, 0]
    expected = torch.nn.functional.silu(gates)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=3e-6, atol=1e-20)
    assert actual[0] == 0


def test_every_finite_16_bit_value_is_stored_and_read_exactly(backend):
    """With one token in the context, attention returns that token's value as the pool holds it."""
    if backend.dtype == torch.float32:
        pytest.skip("nothing is rounded")
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(backend.dtype).float()
    exact = exact[(exact.abs() < 6e4) & ((exact.abs() > 1e-30) | (exact == 0))]
    ordered = exact.sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    values = torch.cat([exact, ties, ties * (1 + 2**-20)])
    values = torch.nn.functional.pad(values, (0, -len(values) % 512)).view(-1, 512)
    values[values.abs() < 1e-30] = 0

    tokens = len(values)
    batch = Batch.pack([(0, 1, [page]) for page in range(tokens)], 16)
    attention = new_pool(backend, KVShape(1, 1, 1, 512, 16), tokens).attention(batch)
    qkv = torch.cat([torch.zeros(tokens, 1024), values], dim=1)
    rotary = Rotary(torch.ones(tokens, 256), torch.zeros(tokens, 256))
    output = attention.attend(0, attention.rotate_and_write(0, qkv, rotary, None), 0.25)
    assert torch.equal(output, values.to(backend.dtype).float())


def test_long_contexts_on_a_tree_of_shared_paths(backend, threads):
    trunk, branch = list(range(1, 38)), list(range(40, 46))  # 592 and 96 tokens
    twins = Twins(backend, SHAPE, 70)
    twins.write([(0, 688, trunk + branch)])
    twins.write([(592, 9, [*trunk, 50])])
    twins.assert_same_attention(
        [
            (688, 1, [*trunk, *branch, 51]),
            (601, 1, [*trunk, 50]),
            (688, 30, [*trunk, *branch, 52, 53]),
            (240, 70, [*trunk[:15], 54, 55, 56, 57, 58]),
            (688, 5, [*trunk, *branch, 59]),
            (320, 1, [*trunk[:20], 60]),
        ]
    )


@pytest.mark.parametrize("rise", [-64, 4, 16, 1024])  # of the scores, every 128 tokens
def test_scores_may_climb_or_fall_along_the_context(backend, rise):
    shape, tokens = KVShape(1, 1, 1, 64, 16), 640
    qkv = torch.cat([torch.zeros(tokens, 128), random(tokens, 64)], dim=1)
    qkv[:, 63], qkv[:, 127] = 8, torch.arange(tokens) // 128 * rise
    batch = Batch.pack([(0, tokens, range(40))], 16)
    still = Rotary(torch.ones(tokens, 32), torch.zeros(tokens, 32))
    outputs = []
    for each in (backend, exact_backend()):
        attention = new_pool(each, shape, 40).attention(batch)
        outputs.append(
            attention.attend(0, attention.rotate_and_write(0, qkv.clone(), still, None), 0.25)
        )
    assert_close(*outputs, backend.dtype)


def test_a_shared_path_is_read_once_for_all_its_sequences():
    batch = Batch.pack([(4003, 1, [*range(250), 300 + own]) for own in range(8)], 16)
    pieces = cut_into_pieces(batch, SHAPE, threads=2).pieces
    assert (pieces[:, 4] - pieces[:, 3]).sum() == 4000 + 8 * 4


def test_tensors_that_a_kernel_would_misread_are_refused():
    backend = cpu_backend("portable", torch.float32)
    linear = backend.linear(random(4, 8), None)
    for x in (random(2, 7), random(2, 8).double(), random(8, 2).T):
        with pytest.raises(ValueError, match="16 contiguous float32"):
            linear(x)
    assert linear(activation(backend, random(2, 8))).shape == (2, 4)
    with pytest.raises(ValueError, match="outside the pool"):
        new_pool(backend, SHAPE, 2).attention(Batch.pack([(0, 1, [2])], 16))


def test_a_move_leaves_the_rest_of_the_pool_untouched():
    pool = new_pool(cpu_backend("portable", torch.bfloat16), SHAPE, 2**16)  # 256 MiB
    before = psutil.Process().memory_info().rss
    pool.move(np.arange(16), np.arange(16, 32), Rotary(torch.ones(1, 16), torch.zeros(1, 16)))
    assert psutil.Process().memory_info().rss - before < 2**27
