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

# A block's limit on sm_86 and sm_89, which is below those of sm_80 and sm_90.
SHARED_LIMIT_BYTES = 99 * 1024
QUICK = ["float32:128", "bfloat16:128", "float16:64"]
REST = [
    case
    for dtype in ("float32", "bfloat16", "float16")
    for head_dim in (8, 64, 80, 128, 256)
    if (case := f"{dtype}:{head_dim}") not in QUICK
]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "cases",
    [pytest.param(QUICK, id="quick"), pytest.param(REST, id="rest", marks=pytest.mark.acceptance)],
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
        assert [kernel["name"] for kernel in kernels] == ["_write", "_attend", "_attend"], case
        for kernel in kernels:
            assert kernel["target"] == f"sm_{capability}"
            assert kernel["shared_bytes"] <= SHARED_LIMIT_BYTES, case
        for kernel in kernels[1:]:
            instructions = kernel["tensor_core_instructions"]
            if case.startswith("float32"):
                assert not instructions, "tensor cores would round float32 to TF32"
            else:
                operand = ".bf16" if case.startswith("bfloat16") else ".f16"
                assert instructions, case
                assert all(f".f32{operand}" in name for name in instructions), case


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_bfloat16_is_refused_in_the_interpreter():
    with pytest.raises(StartError, match="interpreter multiplies bfloat16 wrongly"):
        triton_backend(torch.bfloat16)


def test_heads_too_wide_for_shared_memory_are_refused():
    with pytest.raises(StartError, match=r"head_dim is 512.*at most 256"):
        triton_backend(torch.float16).kv_pool(KVShape(1, 1, 1, 512, 16), 1)
