"""Compiles the Triton back end for a GPU that need not be there, and prints a report as JSON.

Run as `python -m tests.kernels.triton_compiler CAPABILITY CASE ...`, in a process of its own
because the suite's process interprets. A case is DTYPE:HEAD_DIM[:fp8|:int8][:window] for attention,
DTYPE:KIND:linear or DTYPE:KIND:experts for matmuls, DTYPE:NAME:recurrence, float32:EXPERTS:router
or float32:VOCAB:sampler. The back end's own launches go through Triton's own specialisation and
cache, and stop short of the device.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvgrove.engine.sampling.inputs import SamplingRow
from kvgrove.engine.sampling.triton_sampler import TritonSampler
from kvgrove.kernels.formats import DENSE, Fp8KV, Int8KV
from kvgrove.kernels.interface import Batch, KVShape, Weights
from kvgrove.kernels.ops import Activation, ClampedSwiGLU, NormGroups, Route, Routing, Value
from kvgrove.kernels.triton.backend import TritonBackend
from kvgrove.protocol import Sampling
from kvgrove_radix.tree.tokens import as_tokens
from tests.kernels.packing import random_packed
from tests.kernels.recurrent_steps import OPS, REAL_SIZES, Chunk, scattered_state, weights_of
from tests.kernels.stepping import FixedRunner, Stepper, activation, new_pool, random_qkv

# Token counts, tile counts and table widths of 1, of multiples of 16 and of neither.
BATCHES = [
    [(0, 1, [0])],
    [(255, 1, range(16))] * 16,
    [(0, 16, [3]), (40, 1, range(3))],
    [(7, 250, range(17))],
    [(600, 1, range(38)), (300, 2, range(19))],
]
RECURRENT_BATCHES = [[Chunk(1)], [Chunk(1)] * 16, [Chunk(3, draft=2)], [Chunk(300, saves=(4,))]]
ROWS = (1, 16, 17, 64, 100, 1024)
PAGES, INTERMEDIATE = 38, 14336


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
        dtype, subject, *options = case.split(":")
        backend = TritonBackend(torch.device("cpu"), getattr(torch, dtype))
        kernels.clear()
        if options == ["recurrence"]:
            run_steps = load_recurrence(backend, (OPS | REAL_SIZES)[subject])
        elif options == ["sampler"]:
            run_steps = load_sampler(int(subject))
        elif options == ["router"]:
            run_steps = load_routers(backend, int(subject))
        elif subject.isdecimal():
            run_steps = load_layer(backend, subject, options)
        else:
            run_steps = load_matmuls(backend, subject, options)
        at_start = list(kernels.values())
        run_steps()
        report[case] = {
            "compiled_later": len(kernels) - len(at_start),
            "kernels": [describe(kernel) for kernel in at_start],
        }
    return report


def load_layer(backend, head_dim, options):
    # With 2 KV heads, the second layer's scales are not aligned as the first's are.
    scales = Fp8KV(torch.ones(2, 2), torch.ones(2, 2)) if "fp8" in options else DENSE
    if "int8" in options:
        scales = Int8KV(torch.ones(2, 2, int(head_dim)))
    shape, glu = KVShape(2, 8, 2, int(head_dim), 16, scales), Activation.SILU
    if "window" in options:
        shape, glu = replace(shape, window=128, unrotated_dim=32), Activation.GELU
    gated = backend.gated_linear(torch.ones(2 * INTERMEDIATE, 1), None, glu=glu)
    new_pool(backend, shape, PAGES)

    def run_steps():
        for is_on in (False, True):
            features = dict.fromkeys(("head_norm", "norms_values", "sinks", "query_scales"), is_on)
            serve(Stepper(backend, shape, PAGES, **features), gated)

    return run_steps


def load_matmuls(backend, kind, options):
    """At a width that is no multiple of a tile's, as gpt-oss has."""
    width, inner = 1088, 320

    def weight(*shape):
        if kind == "dense":
            return torch.ones(shape)
        packed = random_packed(kind.replace("w8a8", "fp8"), *shape)
        return replace(packed, allows_fp8_inputs=kind.startswith("w8a8"))

    if options == ["linear"]:
        linear = backend.linear(weight(128, width), torch.ones(128))
        return lambda: [linear(activation(backend, torch.ones(rows, width))) for rows in ROWS]

    glu = ClampedSwiGLU(1.702, 7.0)
    gate_up = backend.gated_linear(weight(2 * inner, width), torch.ones(2 * inner), glu=glu)
    down = backend.linear(weight(width, inner), None)
    layer = backend.experts([gate_up] * 20, [down] * 20, 20)
    return lambda: [
        layer(activation(backend, torch.ones(rows, width)), torch.ones(rows, 2 * top_k))
        for rows in ROWS
        for top_k in (1, 4)
    ]


def load_routers(backend, experts):
    """A softmax router, and one with every other feature."""
    logits, routes = Value(width=experts, is_float32=True), Value(width=16, is_float32=True)
    weights = Weights({}, {}, {"vector": torch.ones(experts)}, {})
    grouped = Routing(8, uses_sigmoid=True, groups=8, top_groups=4)
    ops = [
        Route((logits,), routes, Routing(8), None, None),
        Route((logits,), routes, grouped, "vector", "vector"),
    ]
    launches = [backend.fuse([op], weights, [logits], [routes]) for op in ops]
    return lambda: [launch(None, torch.ones(rows, experts)) for launch in launches for rows in ROWS]


def load_recurrence(backend, op):
    """With a norm over its output's heads."""
    run, result = backend.recurrence(op, weights_of(op)), op.output
    norm_op = NormGroups((result,), result, result.width // 4, "weight", 1e-6)
    norm = backend.norm_groups(norm_op, torch.ones(result.width))

    def run_steps():
        for chunks in RECURRENT_BATCHES:
            rows = sum(chunk.rows for chunk in chunks)
            inputs = [activation(backend, torch.ones(rows, each.width)) for each in op.inputs]
            norm(run(scattered_state(op, chunks, backend.device), *inputs))

    return run_steps


def load_sampler(vocab):
    """The most rows take two launches."""
    sampler = TritonSampler(torch.device("cpu"), vocab, 1)

    def run_steps():
        for rows, logprobs in ((1, None), (16, 0), (3, 1), (35, 16)):
            sampling = Sampling(max_tokens=1, top_p=0.5, presence_penalty=1, top_logprobs=logprobs)
            for each in (sampling, Sampling(max_tokens=1)):
                sampler(torch.zeros(rows, vocab), [SamplingRow(each, as_tokens([0]), 1)] * rows)

    return run_steps


def serve(stepper, gated):
    backend, shape, pool = stepper.backend, stepper.shape, stepper.pool
    for index, chunks in enumerate(BATCHES):
        tokens = sum(count for _, count, _ in chunks)
        attention, queries = stepper.write(chunks, random_qkv(shape, tokens), index % 2)
        attention.attend(index % 2, queries, 0.125, stepper.sinks)
        stepper.write(chunks, queries.flatten(1), None)
        if tokens == len(chunks):
            fixed = FixedRunner(pool, tokens, PAGES).load(Batch.pack(chunks, shape.page_tokens))
            fixed.attend(index % 2, queries, 0.125)
        gated(activation(backend, torch.zeros(tokens, 1)))


def resources(kernel):
    """A thread's registers, and the bytes of its stack, which is where registers spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "stack_bytes": int(stack_bytes)}


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "warps": kernel.metadata.num_warps,
        **resources(kernel),
        "shared_bytes": kernel.metadata.shared,
        "copies_ahead": bool(re.search(r"cp\.async\.cg\.shared\.global", ptx)),
        "flushes_subnormals": bool(re.search(r"\b(?:mul|fma)\S*\.ftz", ptx)),
        "tensor_core_instructions": sorted(
            set(re.findall(r"\b(?:(?:wgmma\.mma_async|mma)\.sync|tcgen05\.mma)\S*", ptx))
        ),
    }


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]), sys.argv[2:])))
