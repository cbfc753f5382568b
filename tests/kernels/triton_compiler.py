"""Compiles the Triton back end for a GPU that need not be there, and prints a report as JSON.

Run as `python -m tests.kernels.triton_compiler CAPABILITY DTYPE:HEAD_DIM[:fp8] ...`, in a process
of its own because the suite's process interprets. The back end's own launches go through Triton's
own specialisation and cache, and stop short of the device.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvgrove.kernels.formats import DENSE, Fp8KV
from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.kernels.triton.backend import TritonBackend
from tests.kernels.stepping import Stepper, activation, random_qkv

# Token counts, tile counts and table widths of 1, of multiples of 16 and of neither.
BATCHES = [
    [(0, 1, [0])],
    [(255, 1, range(16))] * 16,
    [(0, 16, [3]), (40, 1, range(3))],
    [(7, 250, range(17))],
    [(600, 1, range(38)), (300, 2, range(19))],
]
PAGES, HIDDEN, INTERMEDIATE = 38, 4096, 14336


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
        dtype, head_dim, *fp8 = case.split(":")
        # With 2 KV heads, the second layer's scales are not aligned as the first's are.
        scales = Fp8KV(torch.ones(2, 2), torch.ones(2, 2)) if fp8 else DENSE
        shape = KVShape(2, 8, 2, int(head_dim), 16, scales)
        backend = TritonBackend(torch.device("cpu"), getattr(torch, dtype))
        kernels.clear()
        weight = backend.vector(torch.ones(HIDDEN))
        gated = backend.gated_linear(torch.ones(2 * INTERMEDIATE, 1), None)
        backend.vector(torch.ones(shape.head_dim))
        backend.kv_pool(shape, PAGES)
        at_start = list(kernels.values())
        for head_norm in (False, True):
            serve(Stepper(backend, shape, PAGES, head_norm=head_norm), weight, gated)
        report[case] = {
            "compiled_later": len(kernels) - len(at_start),
            "kernels": [describe(kernel) for kernel in at_start],
        }
    return report


def serve(stepper, weight, gated):
    backend, shape, pool = stepper.backend, stepper.shape, stepper.pool
    for index, chunks in enumerate(BATCHES):
        tokens = sum(count for _, count, _ in chunks)
        attention, queries = stepper.write(chunks, random_qkv(shape, tokens), index % 2)
        attention.attend(index % 2, queries, 0.125)
        if tokens == len(chunks):
            fixed = pool.fixed_attention(tokens, PAGES)
            fixed.load(Batch.pack(chunks, shape.page_tokens))
            fixed.attend(index % 2, queries, 0.125)
        residual = activation(backend, torch.zeros(tokens, HIDDEN))
        backend.add_norm(residual, residual.clone() if index % 2 else None, weight, 1e-5)
        gated(activation(backend, torch.zeros(tokens, 1)))
    for source, target, tokens in [(0, 1, 1), (1, 16, 16), (16, 3, 7)]:
        pool.copy_page(source, target, tokens)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "shared_bytes": kernel.metadata.shared,
        "copies_ahead": bool(re.search(r"cp\.async\.cg\.shared\.global", ptx)),
        "tensor_core_instructions": sorted(
            set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*", ptx))
        ),
    }


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]), sys.argv[2:])))
