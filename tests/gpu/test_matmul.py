"""The Triton back end's matmuls: FP8 products, float32 results, and the paths for many rows."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels import fp8
from kvgrove.kernels.formats import FLOAT32, INT4, INT8, Int4
from kvgrove.kernels.functions import apply_glu, run_experts
from kvgrove.kernels.ops import Activation
from kvgrove.kernels.packed import Element, decode
from kvgrove.kernels.weight_only import round_weight
from tests.kernels.backends import DEVICE, HAS_FP8, ON_GPU, needs_triton, triton_backend
from tests.kernels.packing import KINDS, random_packed
from tests.kernels.stepping import activation, assert_close, random
from tests.kernels.test_packed import random_routes

pytestmark = needs_triton
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="NOT CHECKED: this GPU has no fp8")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
FP8_KINDS = ["fp8-channel", "fp8-block"]


def w8a8(kind, outputs, inputs, seed=0):
    return replace(random_packed(kind, outputs, inputs, seed), allows_fp8_inputs=True)


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("outlier", [1, 10_000])
def test_rounding_inputs_to_fp8_loses_under_three_percent(outlier):
    """Also of the ordinary inputs in a row that has one far larger."""
    x, weight = random(32, 1024), w8a8("fp8-block", 64, 1024)
    x[:, 0] = outlier
    weight.codes[:, 0] = 0
    assert 0.01 < relative_error(fp8.multiply(x, weight), x @ weight.dequantize().T) < 0.03


@needs_fp8
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_an_fp8_matmul_equals_its_twin(kind):
    backend = triton_backend(DTYPE)
    sizes = [(96, 272, (1, 37))]
    if ON_GPU:
        sizes += [(512, 4096, (1, 30, 64, 130, 1101))]
    for outputs, inputs, row_counts in sizes:
        weight, bias = w8a8(kind, outputs, inputs), random(outputs)
        linear = backend.linear(weight, bias)
        for rows in row_counts:
            x = random(rows, inputs, seed=rows)
            expected = fp8.multiply(x, weight) + bias
            actual = linear(activation(backend, x))
            assert relative_error(actual, expected) < 0.004
            assert relative_error(actual, x @ weight.dequantize().T + bias) > 0.004


@needs_fp8
def test_a_row_of_an_fp8_matmul_does_not_depend_on_the_others():
    backend, x = triton_backend(DTYPE), random(4, 256)
    linear = backend.linear(w8a8("fp8-block", 32, 256), None)
    others = x * torch.tensor([[1], [1000], [0], [-3]])
    first, second = (linear(activation(backend, each)) for each in (x, others))
    assert torch.equal(first[0], second[0])
    assert not second[2].any()


@needs_fp8
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_fp8_experts_equal_their_twin(kind):
    backend, hidden, inner = triton_backend(DTYPE), 256, 144 if ON_GPU else 32
    gate_ups = [w8a8(kind, 2 * inner, hidden, seed) for seed in range(5)]
    downs = [w8a8(kind, hidden, inner, seed) for seed in range(5)]
    layer = backend.experts(
        [backend.gated_linear(each, None) for each in gate_ups],
        [backend.linear(each, None) for each in downs],
        0,
    )

    def gated(weight):
        return lambda x: apply_glu(Activation.SILU, *fp8.multiply(x, weight).chunk(2, 1)).to(DTYPE)

    twins = (
        [gated(each) for each in gate_ups],
        [lambda x, weight=each: fp8.multiply(x, weight) for each in downs],
    )
    for tokens in (1, 20, 60, 700) if ON_GPU else (1,):
        x, routes = random(tokens, hidden), random_routes(tokens, 5, 2)
        actual = layer(activation(backend, x), routes.to(backend.device))
        assert relative_error(actual, run_experts(*twins, 0, None, x, routes)) < 0.012


@pytest.mark.parametrize("kind", KINDS if ON_GPU else ["int4-zeros"])
def test_a_packed_matmul_of_any_number_of_rows(kind):
    """With the most rows, the weight is widened once and torch multiplies."""
    backend, inputs = triton_backend(DTYPE), 2080 if ON_GPU else 160
    weight, bias = random_packed(kind, 2 * 48, inputs), random(2 * 48)
    gated = backend.gated_linear(weight, bias)
    for rows in (1, 30, 64, 130, 500, 1100) if ON_GPU else (1100,):
        x = random(rows, inputs, seed=rows)
        expected = apply_glu(Activation.SILU, *(x @ weight.dequantize().T + bias).chunk(2, 1))
        assert relative_error(gated(activation(backend, x)), expected) < 0.008


@pytest.mark.parametrize(
    ("format", "least", "most"),
    [(INT8, 0.003, 0.007), (INT4, 0.05, 0.09), (Int4(int8_rows=8), 0.003, 0.007)],
)
def test_weights_that_are_rounded_as_they_load(format, least, most):
    backend, weight, x = triton_backend(DTYPE), random(48, 208) / 16, random(3, 208, seed=1)
    weight[5] = 0
    rounded = round_weight(weight, format, backend.device).dequantize().cpu()
    assert least < relative_error(rounded, weight) < most
    linear, vocabulary = backend.linear(weight, None, format), backend.vocabulary(weight, format)
    assert relative_error(linear(activation(backend, x)), x @ rounded.T) < 0.004
    token_ids = torch.tensor([47, 5, 0, 47])
    assert relative_error(vocabulary.embed(token_ids), rounded[token_ids]) < 0.004


def test_split_inputs_give_the_same_sum_every_time():
    backend, weight = triton_backend(DTYPE), random_packed("int4", 64, 8192 if ON_GPU else 2048)
    linear, x = backend.linear(weight, None), random(3, weight.shape[1])
    first, *later = (linear(activation(backend, x)) for _ in range(200 if ON_GPU else 2))
    assert_close(first, x @ weight.dequantize().T, DTYPE)
    assert all(torch.equal(each, first) for each in later)


def test_routers_and_logits_are_not_rounded_to_16_bits():
    backend, weight, bias = triton_backend(DTYPE), random(24, 128) / 8, random(24) / 3
    router = backend.linear(weight.to(DTYPE), bias, FLOAT32)
    vocabulary = backend.vocabulary(weight)
    for rows in (1, 40, 700) if ON_GPU else (2,):
        x = random(rows, 128)
        assert_close(router(activation(backend, x)), x @ weight.T + bias, torch.float32)
        assert_close(vocabulary.logits(activation(backend, x)), x @ weight.T, torch.float32)


def run_ptx(ptx, given):
    """The few instructions that widening uses, on int64 tensors that stand for 32-bit registers."""

    def fma(*operands):
        a, b, c = (each.to(torch.int32).view(torch.bfloat16) for each in operands)
        return (a * b + c).view(torch.int32).long()

    instructions = {
        "mov.b32": lambda a: a,
        "shl.b32": torch.bitwise_left_shift,
        "shr.b32": torch.bitwise_right_shift,
        "and.b32": torch.bitwise_and,
        "mul.lo.u32": torch.mul,
        "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c, 0x6A: a & b ^ c}[int(table[0])],
        "fma.rn.bf16x2": fma,
    }
    registers = {"$1": given}
    for line in ptx.split(";")[1:-1]:
        name, target, *sources = line.replace(",", " ").split()
        operands = [
            registers[each] if each in registers else torch.full_like(given, int(each, 0))
            for each in sources
        ]
        registers[target] = instructions[name](*operands) & 0xFFFFFFFF
    return registers["$0"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("element", Element, ids=lambda element: element.value)
def test_the_ptx_that_only_a_gpu_runs_extracts_every_code(element, dtype):
    import triton.language as tl

    from kvgrove.kernels.triton.matmul import widen

    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (4096, 4), generator=generator, dtype=torch.uint8)
    if element is Element.FP8:
        codes[codes & 127 == 127] = 0  # NaN
    expected = decode(element, codes).view(len(codes), 2, -1).double()  # by lane and place
    words, kind = codes.view(torch.uint32)[:, 0].long(), (element.value, getattr(tl, dtype))
    for place in range(expected.shape[2]):
        bits = run_ptx(widen._extraction_ptx(place, *kind), words).to(torch.int32)
        values = bits.view(getattr(torch, dtype)).view(-1, 2).double()
        if element in (Element.UINT4, Element.UINT8):
            values -= widen._integer_offset(*kind)
        else:
            values *= 2.0 ** widen._missing_exponent(*kind)
        assert torch.equal(values, expected[:, :, place])


def test_routes_of_more_tokens_and_choices_than_are_read_at_once_are_sorted():
    from kvgrove.kernels.triton.matmul.routes import Routes

    routes, held = random_routes(1100, 30, 10), range(2, 5)
    found = Routes(routes.to(DEVICE), held).sort()
    for expert, order, count in zip(held, found.order.cpu(), found.counts.cpu(), strict=True):
        assert (
            order[:count].tolist() == (routes[:, :10].flatten() == expert).nonzero()[:, 0].tolist()
        )
