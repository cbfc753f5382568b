"""Every build of the CPU kernels, on any CPU: AVX-512 and AMX are emulated where missing."""

import atexit
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from kvgrove.kernels import cpu
from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.library import supported_builds

EMULATED = {
    "avx512": ["-DKVGROVE_AVX512"],
    "avx512_bf16": ["-DKVGROVE_AVX512", "-DKVGROVE_AVX512_BF16"],
    "amx": ["-DKVGROVE_AVX512", "-DKVGROVE_AVX512_BF16", "-DKVGROVE_AMX"],
}


def cpu_backend(isa, dtype, **options):
    if isa in supported_builds():
        return CpuBackend(dtype, isa, supported_builds()[isa], **options)
    if isa in EMULATED and (build := emulated_build(isa)):
        return CpuBackend(dtype, isa, build, **options)
    return pytest.skip(f"the {isa} kernels can be neither run nor emulated here")


@cache
def emulated_build(isa):
    if shutil.which("g++") is None:
        return None
    compiler = ["g++", "-std=c++17", "-fPIC", "-shared", "-fopenmp", "-Og", "-Wno-psabi"]
    probe = subprocess.run([*compiler, "-fsyntax-only", "-xc++", "-"], input=b"_Float16 half;")
    if probe.returncode:
        return None
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    source = Path(cpu.__file__).parent / "native" / "kernels.cpp"
    headers = Path(__file__).parent / "emulation"
    build = folder / f"{isa}.so"
    subprocess.run([*compiler, *EMULATED[isa], "-I", headers, source, "-o", build], check=True)
    return build
