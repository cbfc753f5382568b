"""int4 matrices: the reference against exact products, and the native kernels against it."""

import pytest
import torch

from kvgrove.kernels.formats import INT4, INT8, Int4
from kvgrove.kernels.int4 import round_to_grids
from kvgrove.kernels.int8 import BLOCK_INPUTS, quantize, rotate
from tests.kernels.cpu_builds import INTEGER_BACKENDS, REFERENCE
from tests.kernels.stepping import random


@pytest.fixture(params=INTEGER_BACKENDS)
def native(request):
    return INTEGER_BACKENDS[request.param](torch.float32)


def awkward_rows():
    """Once rotated: on one side of zero, at the limits, nearly flat, and unlike in one block."""
    rotated = random(40, 3 * BLOCK_INPUTS)
    rotated[:8] = rotated[:8].abs() * torch.tensor([1.0, -1])[:, None].repeat(4, 1)
    rotated[8:16] = rotated[8:16].sign()
    rotated[16:24] += torch.linspace(-20, 20, 8)[:, None]
    rotated[24:39, :BLOCK_INPUTS] *= torch.logspace(-3, 3, 15)[:, None]
    rotated[39] = 0
    return rotate(rotated)


def test_the_search_beats_a_grid_that_spans_each_group():
    integers = quantize(random(64, 1024))[0]
    groups = integers.view(-1, 32)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    step = (high - low) / 15
    spanned = ((groups - low) / step).round() * step + low
    error = (round_to_grids(integers.to(torch.int8)) - integers).square().sum()
    assert error < 0.95 * (spanned - groups).square().sum()
    assert 0.005 < error / integers.square().sum() < 0.006


def test_a_group_has_16_values_and_none_is_far_from_its_weight():
    integers = quantize(awkward_rows())[0]
    rounded = round_to_grids(integers.to(torch.int8))
    groups = rounded.view(-1, 4, 2, 8).transpose(1, 2).reshape(-1, 32)
    assert max(len(group.unique()) for group in groups) <= 16
    assert (rounded - integers).abs().max() < 24
    assert not rounded[39].any()


@pytest.mark.parametrize("format", [INT4, Int4(int8_rows=40)], ids=["whole", "split"])
def test_the_native_kernels_give_the_reference_s_bits_for_any_number_of_rows(native, format):
    weights = [random(150, 37), random(97, 1100).bfloat16(), awkward_rows().repeat(2, 1)]
    for weight in weights:
        x = random(41, weight.shape[1], seed=1)
        x[1::3] *= 1e4
        x[0] = rotate(torch.ones(1, 1152))[0, : weight.shape[1]]  # every integer is 127
        expected = REFERENCE.linear(weight, None, format)(x)
        linear = native.linear(weight, None, format)
        for rows in (*range(9), 13, 17, 41):
            assert torch.equal(linear(x[:rows]), expected[:rows])


def test_the_last_rows_can_stay_at_8_bits():
    weight, x = random(150, 64), random(3, 64, seed=1)
    split, int4, int8 = (
        REFERENCE.linear(weight, None, each)(x) for each in (Int4(int8_rows=40), INT4, INT8)
    )
    assert torch.equal(split, torch.cat((int4[:, :96], int8[:, 96:]), dim=1))
    assert (int4 != int8).any(0).all()


def test_bias_and_gating_in_a_matrix_that_is_rounded_in_several_parts(native):
    weight, bias, x = random(2 * 141, 1024) / 32, random(2 * 141, seed=1), random(9, 1024, seed=2)
    for kind in ("linear", "gated_linear"):
        actual, expected = (getattr(each, kind)(weight, bias, INT4) for each in (native, REFERENCE))
        for rows in (1, 9):
            torch.testing.assert_close(actual(x[:rows]), expected(x[:rows]), rtol=1e-5, atol=1e-5)


def test_an_embedding_is_read_back_from_4_bits(native):
    weight, token_ids = random(70, 100), torch.tensor([69, 0, 33, 33, 31])
    rows = native.vocabulary(weight, INT4).embed(token_ids)
    assert torch.equal(rows, REFERENCE.vocabulary(weight, INT4).embed(token_ids))
    assert 0.05 < (rows - weight[token_ids]).norm() / weight[token_ids].norm() < 0.09


def test_a_weight_takes_four_bits_and_a_quarter(native):
    assert native.linear(random(64, 4096), None, INT4).stored_bytes == 64 * (4096 * 4.25 / 8 + 8)
