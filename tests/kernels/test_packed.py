"""Packed weights and experts on every back end, against their dequantised copies."""

import pytest
import torch

from kvgrove.kernels.functions import apply_glu
from kvgrove.kernels.ops import Activation, ClampedSwiGLU
from kvgrove.kernels.packed import Element, Packed, stack
from tests.kernels.backends import BACKENDS
from tests.kernels.packing import KINDS, random_packed
from tests.kernels.stepping import activation, assert_close, random


def test_a_weight_is_its_code_less_the_zero_times_the_scales():
    codes = torch.tensor([[0x21, 0xF8, 0x00, 0x97] * 2], dtype=torch.uint8)
    scales = torch.tensor([[2.0, 0.5]])
    integers = Packed(Element.UINT4, codes, scales, 8, torch.tensor([[1, 8]], dtype=torch.uint8))
    assert integers.dequantize().tolist() == [
        [0, 2, 14, 28, -2, -2, 12, 16, -3.5, -3, 0, 3.5, -4, -4, -0.5, 0.5]
    ]
    exponents = torch.tensor([[128, 126]], dtype=torch.uint8)
    floats = Packed(Element.FP4, codes, exponents, 8, row_scales=torch.tensor([4.0]))
    assert floats.dequantize().tolist() == [
        [4, 8, 0, -48, 0, 0, 48, -4, 1, 2, 0, -12, 0, 0, 12, -1]
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_cutting_and_stacking_commute_with_dequantising(kind):
    weight = random_packed(kind, 10, 288)
    dense = weight.dequantize()
    assert torch.equal(weight.take_rows(slice(1, None, 2)).dequantize(), dense[1::2])
    assert torch.equal(weight.take_columns(range(72, 144)).dequantize(), dense[:, 72:144])
    assert torch.equal(stack([weight, weight]).dequantize(), torch.cat((dense, dense)))
    with pytest.raises(ValueError, match="parts of 36"):
        weight.take_columns(range(36, 72))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make_backend", BACKENDS)
def test_a_packed_matmul_equals_that_of_the_dequantised_weight(make_backend, kind):
    backend = make_backend()
    for outputs, inputs in ((70, 160), (38, 74)):
        weight, bias = random_packed(kind, outputs, inputs), random(outputs)
        linear = backend.linear(weight, bias)
        for rows in (0, 1, 3, 37):
            x = random(rows, inputs, seed=rows)
            expected = x @ weight.dequantize().T + bias
            assert_close(linear(activation(backend, x)), expected, backend.dtype)


@pytest.mark.parametrize(
    "glu", [Activation.SILU, Activation.GELU, ClampedSwiGLU(1.702, 0.8)], ids=str
)
@pytest.mark.parametrize("make_backend", BACKENDS)
def test_each_glu_on_dense_and_packed_weights(make_backend, glu):
    backend, weight, bias = make_backend(), random_packed("mxfp4", 2 * 21, 96), random(2 * 21) / 2
    for stored in (weight, weight.dequantize()):
        gated = backend.gated_linear(stored, bias, glu=glu)
        for rows in (1, 9):
            x = random(rows, 96, seed=rows)
            expected = apply_glu(glu, *(x @ weight.dequantize().T + bias).chunk(2, dim=1))
            assert_close(gated(activation(backend, x)), expected, backend.dtype)
