"""Packed weights and experts on every back end, against their dequantised copies."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.functions import apply_glu
from kvgrove.kernels.ops import Activation, ClampedSwiGLU
from kvgrove.kernels.packed import Element, Packed, stack
from tests.kernels.backends import BACKENDS, TORCH_BACKENDS
from tests.kernels.packing import KINDS, random_packed
from tests.kernels.stepping import activation, assert_close, exact_backend, random


def precision(backend, weight):
    """The type whose tolerance holds. In 16 bits, a CPU multiplies 4-bit weights by 8-bit inputs.

    test_packed_integers.py checks that rounding exactly.
    """
    has_integers = isinstance(backend, CpuBackend) and weight.element.per_byte == 2
    return torch.bfloat16 if has_integers and backend.dtype == torch.float16 else backend.dtype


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
            assert_close(linear(activation(backend, x)), expected, precision(backend, weight))


@pytest.mark.parametrize("glu", [*Activation, ClampedSwiGLU(1.702, 0.8)], ids=str)
@pytest.mark.parametrize("make_backend", BACKENDS)
def test_each_glu_on_dense_and_packed_weights(make_backend, glu):
    backend, weight, bias = make_backend(), random_packed("mxfp4", 2 * 21, 96), random(2 * 21) / 2
    for stored in (weight, weight.dequantize()):
        gated = backend.gated_linear(stored, bias, glu=glu)
        for rows in (1, 9):
            x = random(rows, 96, seed=rows)
            expected = apply_glu(glu, *(x @ weight.dequantize().T + bias).chunk(2, dim=1))
            assert_close(gated(activation(backend, x)), expected, precision(backend, weight))


@pytest.mark.parametrize("make_backend", BACKENDS)
def test_groups_that_are_no_power_of_two_in_a_long_row(make_backend):
    """Few rows and many inputs, which the Triton kernels split. The last group is short."""
    backend, weight, bias = make_backend(), random_packed("int4-zeros", 5, 1064), random(5)
    groups = torch.arange(45) % 17
    weight = replace(
        weight, group_size=24, scales=weight.scales[:, groups], zeros=weight.zeros[:, groups]
    )
    x = random(2, 1064, seed=1)
    actual = backend.linear(weight, bias)(activation(backend, x))
    assert_close(actual, x @ weight.dequantize().T + bias, backend.dtype)


@pytest.mark.parametrize("element", Element, ids=lambda element: element.value)
@pytest.mark.parametrize("make_backend", TORCH_BACKENDS)
def test_every_code_is_decoded_exactly(make_backend, element):
    backend, codes = make_backend(), torch.arange(256).to(torch.uint8).view(-1, 8)
    if element is Element.FP8:
        codes[codes & 127 == 127] = 0  # NaN
    weight = Packed(element, codes, torch.ones(32, 1), 8 * element.per_byte)
    actual = backend.linear(weight, None)(activation(backend, torch.eye(weight.shape[1])))
    assert torch.equal(actual.float().cpu(), weight.dequantize().T)


@pytest.mark.parametrize("make_backend", BACKENDS)
def test_a_packed_vocabulary_gives_float32_logits_for_many_rows(make_backend):
    backend, weight, x = make_backend(), random_packed("nvfp4", 37, 32), random(1100, 32)
    logits = backend.vocabulary(weight).logits(activation(backend, x))
    assert logits.dtype == torch.float32
    assert_close(logits, x @ weight.dequantize().T, precision(backend, weight))


def expert_layer(backend, kinds, first_expert=0, hidden=64, inner=40):
    """An expert for each of `kinds`, where None is dense."""

    def weight(kind, *shape, seed):
        packed = random_packed(kind or "int8-channel", *shape, seed=seed)
        return packed if kind else packed.dequantize()

    gate_ups, downs, glu = [], [], ClampedSwiGLU(1.702, 0.8)
    for seed, kind in enumerate(kinds):
        gate_up, bias = weight(kind, 2 * inner, hidden, seed=seed), random(2 * inner, seed=seed)
        gate_ups.append(backend.gated_linear(gate_up, bias / 2, glu=glu))
        down, bias = weight(kind, hidden, inner, seed=seed), random(hidden, seed=seed)
        downs.append(backend.linear(down, bias / 2))
    layer = backend.experts(gate_ups, downs, first_expert)
    return lambda x, routes: layer(activation(backend, x), routes.to(backend.device))


def random_routes(tokens, experts, top_k):
    """Uneven: most tokens choose expert 2, and none chooses expert 3."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(tokens))
    scores[:, 2] += 0.5
    scores[:, 3] = -1
    weights, chosen = scores.topk(top_k)
    return torch.cat((chosen.float(), weights / top_k), dim=1)


@pytest.mark.parametrize("kind", [None, "int4-zeros", "fp8-channel", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("make_backend", BACKENDS)
def test_a_rank_sums_only_the_routed_experts_that_it_holds(make_backend, kind):
    backend = make_backend()
    actual, expected = (expert_layer(each, [kind] * 3, 2) for each in (backend, exact_backend()))
    for tokens in (0, 1, 90) if kind in (None, "mxfp4") else (6,):
        x, routes = random(tokens, 64), random_routes(tokens, 7, 3)
        dtype = precision(backend, random_packed(kind, 1, 32)) if kind else backend.dtype
        assert_close(actual(x, routes), expected(x, routes), dtype)
    assert not actual(random(1, 64), torch.tensor([[0, 5, 0.5, 0.5]])).any()


@pytest.mark.parametrize("make_backend", BACKENDS)
def test_experts_of_different_formats_in_one_layer(make_backend):
    backend, kinds = make_backend(), ["mxfp4", None, "int4", "mxfp4"]
    actual, expected = (expert_layer(each, kinds) for each in (backend, exact_backend()))
    x, routes = random(5, 64), random_routes(5, 4, 2)
    dtype = precision(backend, random_packed("int4", 1, 32))
    assert_close(actual(x, routes), expected(x, routes), dtype)
