"""int8 matrices: the reference against exact products, and the native kernels against it."""

from functools import partial

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.kernels.formats import INT8
from kvgrove.kernels.int8 import BLOCK_INPUTS, quantize, rotate
from kvgrove.kernels.selection import select_backend
from kvgrove.protocol import EngineSettings
from tests.kernels.cpu_builds import INTEGER_BACKENDS, REFERENCE

NATIVE = {name: partial(make, torch.float32) for name, make in INTEGER_BACKENDS.items()}
BACKENDS = {"reference": lambda: REFERENCE, **NATIVE}


@pytest.fixture(params=NATIVE)
def native(request):
    return NATIVE[request.param]()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(actual, exact):
    return ((actual - exact).norm(dim=1) / exact.norm(dim=1)).max()


def test_rows_of_any_size_keep_their_precision(backend):
    sizes = torch.logspace(-8, 8, 40)[:, None]
    weight, x = random(40, 300) * sizes, random(40, 300, seed=1) * sizes
    actual = backend.linear(weight, None, INT8)(x)
    assert 0.002 < relative_error(actual / sizes.T, x @ weight.T / sizes.T) < 0.02


def test_an_outlier_does_not_drown_the_other_activations(backend):
    weight, x = random(64, 512), random(8, 512, seed=1)
    weight[:, 77], x[:, 77] = 0, 60
    step = 60 / 127
    unrotated = (x / step).round() * step @ weight.T
    assert relative_error(unrotated, x @ weight.T) > 0.12
    assert relative_error(backend.linear(weight, None, INT8)(x), x @ weight.T) < 0.08


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (75, 37), (64, 128), (33, 1100)])
def test_the_native_kernels_round_exactly_as_the_reference_does(native, outputs, inputs):
    weight, x = random(2 * outputs, inputs).bfloat16() / 8, random(27, inputs, seed=1)
    assert torch.equal(
        native.linear(weight, None, INT8)(x), REFERENCE.linear(weight, None, INT8)(x)
    )
    bias = random(2 * outputs, seed=2).half()
    for kind in ("linear", "gated_linear"):
        actual, expected = (
            getattr(each, kind)(weight, bias, INT8)(x) for each in (native, REFERENCE)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_matrix_that_is_quantised_in_several_parts_is_whole(native):
    weight, bias, x = random(4200, 64) / 8, random(4200, seed=1), random(2, 64, seed=2)
    actual, expected = (each.gated_linear(weight, bias, INT8)(x) for each in (native, REFERENCE))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_is_bit_for_bit_the_same_in_any_batch(native, threads):
    weight, bias, x = random(150, 200) / 8, random(150, seed=1), random(40, 200, seed=2)
    x[::3] *= 1e4
    products = [native.linear(weight, bias, INT8), native.gated_linear(weight, bias, INT8)]
    alone = [torch.cat([product(row) for row in x.split(1)]) for product in products]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for product, expected in zip(products, alone, strict=True):
            for rows in (*range(15), 25, 40):
                assert torch.equal(product(x[40 - rows :]), expected[40 - rows :])
    finally:
        torch.set_num_threads(before)


def test_the_largest_integers_do_not_saturate(backend):
    """A row with one value in each block rotates to the same size everywhere."""
    rows = torch.zeros(4, 2**16)
    rows[:, ::BLOCK_INPUTS] = torch.tensor([1.0, -1, 0, 0])[:, None]
    rows[2:, 5::BLOCK_INPUTS] = torch.tensor([1.0, -1])[:, None]
    assert (quantize(rows)[0].abs() == 127).all()
    torch.testing.assert_close(backend.linear(rows, None, INT8)(rows), rows @ rows.T)


def test_zeros_stay_zero_and_a_row_that_is_not_finite_spoils_only_itself(backend):
    weight, x = random(20, 70), random(4, 70, seed=1)
    linear = backend.linear(weight, None, INT8)
    expected = linear(x)[3]
    x[0], x[1, 3], x[2, 69] = 0, torch.nan, torch.inf
    actual = linear(x)
    assert not actual[0].any()
    assert not actual[1:3].isfinite().any()
    assert torch.equal(actual[3], expected)


def test_one_stored_matrix_gives_embeddings_and_logits(backend):
    weight, token_ids = random(70, 100), torch.tensor([69, 0, 33, 33, 31])
    vocabulary = backend.vocabulary(weight, INT8)
    rows = vocabulary.embed(token_ids)
    assert rows.is_contiguous()
    assert torch.equal(rows, REFERENCE.vocabulary(weight, INT8).embed(token_ids))
    assert relative_error(rows, weight[token_ids]) < 0.01
    assert torch.equal(vocabulary.logits(rows).argmax(1), token_ids)
    assert vocabulary.logits(rows[:0]).shape == (0, 70)
    with pytest.raises(IndexError):
        vocabulary.embed(torch.tensor([3, 70]))


def test_the_rotation_spreads_each_input_evenly_and_keeps_products():
    hadamard = rotate(torch.eye(BLOCK_INPUTS))
    assert (hadamard.abs() == 1).all()
    assert torch.equal(hadamard @ hadamard.T, torch.eye(BLOCK_INPUTS) * BLOCK_INPUTS)


@pytest.mark.parametrize("device", ["cuda", "auto"])
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_quantization_is_refused_with_the_reference_kernels_on_a_gpu(monkeypatch, name, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    settings = EngineSettings(
        model_folder="", quantization=name, device=device, kernels="reference"
    )
    with pytest.raises(StartError, match=f"--quantization {name} needs the triton kernels"):
        select_backend(settings, "bfloat16")
