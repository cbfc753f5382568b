"""Matrices long and wide enough that the matrix unit takes them in several blocks and tasks."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels.formats import DENSE, INT8, Int4
from kvgrove.kernels.packed import Element, Packed
from tests.kernels.cpu_builds import cpu_backend
from tests.kernels.packing import KINDS, random_packed
from tests.kernels.stepping import assert_close, random

OUTPUTS, INPUTS, ROWS = 133, 1120, 37  # 35 steps of bfloat16, and 18 of int8


@pytest.fixture
def backend():
    return cpu_backend("amx", torch.bfloat16)


@pytest.mark.parametrize("format", [DENSE, INT8, Int4(int8_rows=40)], ids=["dense", "int8", "int4"])
def test_a_row_among_many_is_bit_for_bit_what_it_is_alone(backend, format):
    linear = backend.linear(random(OUTPUTS, INPUTS), random(OUTPUTS), format)
    x = random(ROWS, INPUTS, seed=1)
    together = linear(x)
    for row in (0, 31, 32, ROWS - 1):
        assert torch.equal(together[row], linear(x[row : row + 1])[0])


def test_a_task_of_many_strips_gates_each(backend):
    gated = backend.gated_linear(random(2 * 700, 32), random(2 * 700))
    x = random(ROWS, 32, seed=1)
    assert torch.equal(gated(x)[-4:], gated(x[-4:]))


@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_are_expanded_block_by_block(backend, kind):
    weight, x = random_packed(kind, 40, INPUTS), random(ROWS, INPUTS, seed=1)
    assert_close(backend.linear(weight, None)(x), x @ weight.dequantize().T, torch.bfloat16)


def test_mxfp4_expands_exactly_at_every_usable_scale(backend):
    codes = torch.arange(256).to(torch.uint8).view(16, 16).repeat(16, 1)
    exponents = torch.arange(256).clamp(2, 252).to(torch.uint8)[:, None]
    weight = Packed(Element.FP4, codes, exponents, 32)
    assert torch.equal(backend.linear(weight, None)(torch.eye(32)), weight.dequantize().T)
    vanishing = replace(weight, scales=torch.zeros_like(exponents))
    assert backend.linear(vanishing, None)(torch.eye(32)).abs().max() < 1e-36
