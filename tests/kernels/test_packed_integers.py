"""A checkpoint's 4-bit weights times activations that are rounded to 8 bits in short runs."""

import pytest
import torch

from kvgrove.kernels.packed import Element, Packed
from tests.kernels.cpu_builds import INTEGER_BACKENDS
from tests.kernels.packing import random_packed, round_in_runs
from tests.kernels.stepping import random

RUNS = {"int4": 32, "int4-zeros": 32, "mxfp4": 32, "nvfp4": 16}


@pytest.fixture(params=INTEGER_BACKENDS)
def native(request):
    return INTEGER_BACKENDS[request.param](torch.float16)


@pytest.mark.parametrize("kind", RUNS)
def test_only_the_activations_are_rounded_and_alike_in_any_batch(native, kind):
    for inputs, run in ((224, RUNS[kind]), (80, 16)):
        weight, bias = random_packed(kind, 70, inputs), random(70).half()
        x = random(20, inputs, seed=1)
        linear = native.linear(weight, bias)
        whole = linear(x)
        torch.testing.assert_close(whole, round_in_runs(x, run) @ weight.dequantize().T + bias)
        for rows in range(8):
            assert torch.equal(linear(x[:rows]), whole[:rows])


@pytest.mark.parametrize("element", [Element.UINT4, Element.FP4], ids=lambda each: each.value)
def test_no_code_saturates_against_the_largest_activations(native, element):
    codes = (torch.arange(16, dtype=torch.uint8) * 0x11)[:, None].repeat(1, 64)
    weight = Packed(element, codes, torch.ones(16, 1), 128)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 128)
    assert torch.equal(native.linear(weight, None)(x), x @ weight.dequantize().T)


def test_an_outlier_costs_only_its_own_run_and_a_nan_only_its_own_row(native):
    weight, x = random_packed("int4", 40, 256), random(4, 256, seed=1)
    weight.scales[:, 1] = 0
    x[0, 40], x[1], x[2, 255] = 1e6, 0, torch.nan
    actual, exact = native.linear(weight, None)(x), x @ weight.dequantize().T
    assert (actual - exact)[[0, 3]].norm() < 0.01 * exact[[0, 3]].norm()
    assert not actual[1].any()
    assert actual[2].isnan().all()
