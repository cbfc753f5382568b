"""Compiles the Triton back end for a GPU that need not be there, and prints a report as JSON.

Run as `python -m tests.kernels.triton_compiler CAPABILITY DTYPE:HEAD_DIM ...`, in a process of its
own because the suite's process interprets. The back end's own launches go through Triton's own
specialisation and cache, and stop short of the device.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.triton.backend import TritonBackend
from tests.kernels.stepping import Stepper, random_qkv

# Token counts, tile counts and table widths of 1, of multiples of 16 and of neither.
BATCHES = [
    [(0, 1, [0])],
    [(255, 1, range(16))] * 16,
    [(0, 16, [3]), (40, 1, range(3))],
    [(7, 250, range(17))],
]


class AbsentDriver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_kernels(capability, cases):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    kernels = {}
    launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    report = {}
    for case in cases:
        dtype, head_dim = case.split(":")
        shape = KVShape(layers=2, heads=32, kv_heads=8, head_dim=int(head_dim), page_tokens=16)
        backend = TritonBackend(torch.device("cpu"), getattr(torch, dtype))
        kernels.clear()
        backend.kv_pool(shape, 17)
        at_start = list(kernels.values())
        stepper = Stepper(backend, shape, 17)
        for index, chunks in enumerate(BATCHES):
            stepper.attend(chunks, random_qkv(shape, sum(n for _, n, _ in chunks)), index % 2)
        report[case] = {
            "compiled_later": len(kernels) - len(at_start),
            "kernels": [describe(kernel) for kernel in at_start],
        }
    return report


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "shared_bytes": kernel.metadata.shared,
        "tensor_core_instructions": sorted(
            set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*", ptx))
        ),
    }


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]), sys.argv[2:])))
