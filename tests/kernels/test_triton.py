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

pytestmark = needs_triton

# A block's limit. Code for sm_80 is held to that of sm_86, which is lower.
SHARED_LIMIT_KIB = {80: 99, 89: 99, 90: 227}
QUICK = {80: ["float16:64"], 90: ["bfloat16:128:fp8"]}
DTYPES = ("float32", "bfloat16", "float16")
PLAIN = [f"{dtype}:{head_dim}" for dtype in DTYPES for head_dim in (64, 128)]
PLAIN += ["float32:256", "bfloat16:8", "bfloat16:80", "bfloat16:256"]
# sm_80 has no e4m3.
FP8 = ["float32:128:fp8", "float16:64:fp8", "bfloat16:64:fp8", "bfloat16:128:fp8"]
ALL = {80: PLAIN, 89: ["bfloat16:128:fp8"], 90: PLAIN + FP8}
LONG = [pytest.mark.acceptance, pytest.mark.timeout(1800)]
KERNELS = {"_add_norm", "_gate", "_rotate_and_write", "_attend", "_merge", "_copy_page"}


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        pytest.param(capability, cases, id=f"quick-{capability}")
        for capability, cases in QUICK.items()
    ]
    + [
        pytest.param(capability, cases, id=f"all-{capability}", marks=LONG)
        for capability, cases in ALL.items()
    ],
)
def test_kernels_compile_once_at_start_and_fit_the_gpu(pytestconfig, capability, cases):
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
        kernels = report[case]["kernels"]
        assert report[case]["compiled_later"] == 0, case
        assert {kernel["name"] for kernel in kernels} == KERNELS, case
        for kernel in kernels:
            assert kernel["target"] == f"sm_{capability}"
            assert kernel["shared_bytes"] <= SHARED_LIMIT_KIB[capability] * 1024, case
        attention = [kernel for kernel in kernels if kernel["name"] == "_attend"]
        assert len(attention) == 2, case
        for kernel in attention:
            instructions = kernel["tensor_core_instructions"]
            if case.startswith("float32"):
                assert not instructions, "tensor cores would round float32 to TF32"
            else:
                operand = ".bf16" if case.startswith("bfloat16") else ".f16"
                assert instructions, case
                assert all(f".f32{operand}" in name for name in instructions), case
                assert kernel["copies_ahead"] or case.endswith(":8"), case


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_bfloat16_is_refused_in_the_interpreter():
    with pytest.raises(StartError, match="interpreter multiplies bfloat16 wrongly"):
        triton_backend(torch.bfloat16)


def test_heads_too_wide_for_shared_memory_are_refused():
    with pytest.raises(StartError, match=r"head_dim is 512.*at most 256"):
        triton_backend(torch.float16).kv_pool(KVShape(1, 1, 1, 512, 16), 1)
