"""Every build of the CPU kernels, on any CPU: AVX-512 and AMX are emulated where missing."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from kvgrove.kernels.cpu import builds
from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.library import ISAS, supported_builds
from kvgrove.kernels.reference import ReferenceBackend
from tests.kernels import arm

HEADERS = Path(__file__).parent / "emulation"
FOLDER = Path(__file__).parents[2] / "build" / "emulated"
EMULATED = {
    "avx512": ["-DKVGROVE_AVX512"],
    "avx512_bf16": ["-DKVGROVE_AVX512", "-DKVGROVE_AVX512_BF16"],
    "amx": ["-DKVGROVE_AVX512", "-DKVGROVE_AVX512_BF16", "-DKVGROVE_AMX"],
}

native_builds = cache(supported_builds)


def cpu_backend(isa, dtype, **options):
    if isa == "portable" and (arm_isa := os.environ.get("KVGROVE_TEST_ARM")):
        backend = CpuBackend(dtype, isa, next(iter(native_builds().values())), vnni=False)
        backend._library = arm_library(arm_isa, backend._library)
        return backend
    if build := native_builds().get(isa):
        return CpuBackend(dtype, isa, build, **options)
    if isa in EMULATED and (build := emulated_build(isa)):
        return CpuBackend(dtype, isa, build, **options)
    return pytest.skip(f"the {isa} kernels can be neither run nor emulated here")


@cache
def arm_library(isa, native):
    """tests/acceptance/test_arm_kernels.py compiles it, and sets the variable that asks for it."""
    return arm.ArmLibrary(isa, arm.CPUS[isa], native)


@cache
def emulated_build(isa):
    """Compiled once for all the processes of a run, and kept until the source changes."""
    if shutil.which("g++") is None:
        return None
    compiler = ["g++", "-std=c++17", "-fPIC", "-shared", "-fopenmp", "-Og", "-Wno-psabi"]
    probe = subprocess.run([*compiler, "-fsyntax-only", "-xc++", "-"], input=b"_Float16 half;")
    if probe.returncode:
        return None
    headers = b"".join(path.read_bytes() for path in sorted(HEADERS.iterdir()))
    digest = hashlib.sha256(builds.source_digest().encode() + headers).hexdigest()
    build = FOLDER / f"{isa}.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with build.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not build.exists() or digest.encode() not in build.read_bytes():
            flags = [*EMULATED[isa], f'-DKVGROVE_SOURCE="{digest}"', "-I", HEADERS]
            source = builds.SOURCES / "kernels.cpp"
            subprocess.run([*compiler, *flags, source, "-o", build], check=True)
    return build


REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
# Each way to multiply integers, as a function of the dtype. Two builds have only VNNI's.
_VNNI = {"avx2": [False, True], "avx512": [False, True], "avx512_bf16": [True], "amx": [True]}
INTEGER_BACKENDS = {
    f"{isa}{'-vnni' * vnni}": partial(cpu_backend, isa, vnni=vnni)
    for isa in ISAS
    for vnni in _VNNI.get(isa, [False])
}
