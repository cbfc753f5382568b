"""The back ends that the kernel suite holds against `reference`."""

import importlib.util
import os
from functools import partial

import pytest
import torch

from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.reference import ReferenceBackend
from tests.kernels.cpu_builds import cpu_backend

ON_GPU = os.environ.get("TRITON_INTERPRET") == "0"  # set by `pytest --gpu`
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TRITON_DTYPES = DTYPES if ON_GPU else [torch.float32, torch.float16]
HAS_FP8 = not ON_GPU or torch.cuda.get_device_capability(DEVICE) >= (8, 9)

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def triton_backend(dtype):
    from kvgrove.kernels.triton.backend import TritonBackend

    return TritonBackend(DEVICE, dtype)


def entries(name, make, dtypes, marks=()):
    """Each entry is a function of no arguments that returns a Backend."""
    return [
        pytest.param(partial(make, dtype), id=f"{name}-{dtype_name(dtype)}", marks=marks)
        for dtype in dtypes
    ]


# These take any page size and head size, and do not touch a pool's pages until they are written.
TORCH_BACKENDS = [
    *entries("reference", partial(ReferenceBackend, DEVICE), DTYPES),
    *entries("triton", triton_backend, TRITON_DTYPES, needs_triton),
]
CPU_BACKENDS = [
    entry
    for isa in ([] if ON_GPU else ISAS)
    for entry in entries(f"cpu-{isa}", partial(cpu_backend, isa), DTYPES)
]
BACKENDS = [*TORCH_BACKENDS, *CPU_BACKENDS]
