"""What only the Triton back end has: its compiled code and its refusals."""

import json
import os
import subprocess
import sys

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.kernels.interface import KVShape
from tests.kernels.backends import ON_GPU, needs_triton, triton_backend
from tests.kernels.packing import KINDS
from tests.kernels.stepping import assert_close, exact_backend, new_pool, random
from tests.kernels.test_packed import expert_layer, random_routes

pytestmark = needs_triton

# A block's limit. Code for sm_80 is held to that of sm_86, which is lower.
SHARED_LIMIT_KIB = {80: 99, 89: 99, 90: 227, 100: 227}
QUICK = {80: ["float16:64"], 90: ["bfloat16:128:fp8:window"]}
DTYPES = ("float32", "bfloat16", "float16")
PLAIN = [f"{dtype}:{head_dim}" for dtype in DTYPES for head_dim in (64, 128)]
PLAIN += ["float32:256", "bfloat16:8", "bfloat16:80", "bfloat16:256"]
PLAIN += ["bfloat16:64:window", "bfloat16:256:window", "float32:512", "bfloat16:512"]
# sm_80 has no e4m3.
FP8 = [
    "float32:128:fp8",
    "float16:64:fp8",
    "bfloat16:64:fp8",
    "bfloat16:128:fp8",
    "bfloat16:512:fp8",
]
INT8 = ["bfloat16:128:int8", "float16:80:int8:window", "float32:64:int8", "bfloat16:512:int8"]
ALL = {
    80: PLAIN + INT8,
    89: ["bfloat16:128:fp8", "bfloat16:512", "bfloat16:512:fp8"],
    90: PLAIN + FP8 + INT8,
    100: PLAIN + FP8 + INT8,
}
LONG = [pytest.mark.acceptance, pytest.mark.timeout(1800)]
KERNELS = {"_gate", "_rotate_and_write", "_attend", "_merge"}
INT8_KERNELS = KERNELS | {"_round_and_write", "_rotate_queries"}
QUICK_MATMULS = {80: ["bfloat16:nvfp4:linear", "bfloat16:dense:experts"]}
MATMULS = [f"bfloat16:{kind}:linear" for kind in KINDS]
MATMULS += [f"bfloat16:{kind}:experts" for kind in ("dense", "mxfp4", "fp8-block")]
MATMULS += ["float16:int4-zeros:experts", "float32:dense:experts", "float32:nvfp4:linear"]
W8A8 = ["bfloat16:w8a8-channel:linear", "bfloat16:w8a8-block:experts"]
ALL_MATMULS = {
    80: MATMULS,
    89: ["bfloat16:fp8-block:experts", *W8A8],
    90: MATMULS + W8A8,
    100: MATMULS + W8A8,
}
RECURRENCES = [
    f"{dtype}:{name}:recurrence"
    for dtype in ("float32", "bfloat16")
    for name in ("convolution", "long-convolution", "qwen", "nemotron")
]


def by_capability(quick, every):
    return pytest.mark.parametrize(
        ("capability", "cases"),
        [pytest.param(*each, id=f"quick-{each[0]}") for each in quick.items()]
        + [pytest.param(*each, id=f"all-{each[0]}", marks=LONG) for each in every.items()],
    )


def compile_cases(pytestconfig, capability, cases):
    """Each case's kernels, which must fit the GPU and all be compiled at start."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_compiler", str(capability), *cases],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    for case in cases:
        assert report[case]["compiled_later"] == 0, case
        for kernel in report[case]["kernels"]:
            assert kernel["target"] == f"sm_{capability}"
            assert kernel["shared_bytes"] <= SHARED_LIMIT_KIB[capability] * 1024, case
    return {case: report[case]["kernels"] for case in cases}


def assert_suitable_instructions(case, kernel):
    instructions = kernel["tensor_core_instructions"]
    if case.startswith("float32"):
        assert not instructions, "tensor cores would round float32 to TF32"
    else:
        widens_kv = kernel["name"] == "_attend" and {"fp8", "int8"} & set(case.split(":"))
        operand = ".bf16" if case.startswith("bfloat16") and not widens_kv else ".f16"
        assert instructions, case
        # sm_100's own instruction has one name for both 16-bit types.
        kind = "kind::f16"
        if "w8a8" in case:
            operand, kind = ".e4m3", "kind::f8f6f4"
        assert all(f".f32{operand}" in name or kind in name for name in instructions), case
        assert kernel["copies_ahead"] or case.endswith(":8"), case


@by_capability(QUICK, ALL)
def test_kernels_compile_once_at_start_and_fit_the_gpu(pytestconfig, capability, cases):
    for case, kernels in compile_cases(pytestconfig, capability, cases).items():
        names = {kernel["name"] for kernel in kernels}
        assert names == (INT8_KERNELS if "int8" in case else KERNELS), case
        attention = [kernel for kernel in kernels if kernel["name"] == "_attend"]
        assert len(attention) == (1 if case == "float32:512" else 2), case
        for kernel in attention:
            assert_suitable_instructions(case, kernel)
        for kernel in kernels:
            assert kernel["stack_bytes"] == 0, f"{kernel['name']} spills registers in {case}"


@by_capability(QUICK_MATMULS, ALL_MATMULS)
def test_matmuls_compile_once_at_start_and_fit_the_gpu(pytestconfig, capability, cases):
    for case, kernels in compile_cases(pytestconfig, capability, cases).items():
        names = {kernel["name"] for kernel in kernels}
        assert "_matmul" in names, case
        assert ("_sort_routes" in names) == case.endswith("experts")
        assert ("_round_inputs" in names) == ("w8a8" in case), case
        assert ("_dequantize" in names) == ("w8a8" not in case and "dense" not in case), case
        for kernel in kernels:
            if kernel["name"] == "_matmul":
                assert_suitable_instructions(case, kernel)
                assert not kernel["flushes_subnormals"], "small fp4 and fp8 values would be lost"


@by_capability({}, {capability: ["float32:256:router"] for capability in (80, 90, 100)})
def test_routers_compile_once_at_start_and_fit_the_gpu(pytestconfig, capability, cases):
    (kernels,) = compile_cases(pytestconfig, capability, cases).values()
    assert [kernel["name"] for kernel in kernels] == ["_route", "_route"]


@by_capability({}, dict.fromkeys((80, 90, 100), RECURRENCES))
def test_recurrences_compile_once_at_start_and_fit_the_gpu(pytestconfig, capability, cases):
    for case, kernels in compile_cases(pytestconfig, capability, cases).items():
        names = ["_prepare_chunks", "_scan_chunks", "_scan_tokens"]
        if "convolution" in case:
            names = ["_convolve_rows", "_convolve_starts"]
        assert [kernel["name"] for kernel in kernels] == [*names, "_chain"], case
        for kernel in kernels:
            multiplies = kernel["name"].endswith("_chunks") and not case.startswith("float32")
            assert bool(kernel["tensor_core_instructions"]) == multiplies, case


@by_capability(
    {},
    {
        80: ["float32:50257:sampler"],
        90: ["float32:151936:sampler"],
        100: ["float32:262208:sampler"],
    },
)
def test_the_sampler_compiles_once_at_start_and_fits_the_gpu(pytestconfig, capability, cases):
    (kernels,) = compile_cases(pytestconfig, capability, cases).values()
    assert len({kernel["name"] for kernel in kernels}) == len(kernels) == 6


def test_a_tokens_sum_over_its_experts_does_not_depend_on_the_batch():
    layer = expert_layer(triton_backend(torch.float16), ["mxfp4"] * 5)
    x, routes = random(6, 64), random_routes(6, 5, 4)
    assert torch.equal(layer(x, routes)[4:5], layer(x[4:5], routes[4:5]))


def test_an_expert_with_several_tiles_of_rows():
    backends = triton_backend(torch.float16), exact_backend()
    actual, expected = (expert_layer(each, [None] * 2, 6, 16, 16) for each in backends)
    x, routes = random(300, 16), random_routes(300, 30, 8)
    assert_close(actual(x, routes), expected(x, routes), torch.float16)


def test_only_experts_of_different_formats_rule_out_graphs():
    backend = triton_backend(torch.float16)
    expert_layer(backend, ["int4", "int4"])
    assert not backend.waits_for_device
    expert_layer(backend, ["int4", None])
    assert backend.waits_for_device


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_bfloat16_is_refused_in_the_interpreter():
    with pytest.raises(StartError, match="interpreter multiplies bfloat16 wrongly"):
        triton_backend(torch.bfloat16)


def test_heads_too_wide_for_shared_memory_are_refused():
    with pytest.raises(StartError, match=r"head_dim is 1024.*at most 512"):
        new_pool(triton_backend(torch.float16), KVShape(1, 1, 1, 1024, 16), 1)
