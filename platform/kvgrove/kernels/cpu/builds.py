"""Compiles the native kernels: one plain shared library for each instruction set.

It imports only the standard library, since setup.py and make run it before anything is installed.
As a script it compiles the fastest build that this CPU runs, or with `--all` each that it runs.
"""

import argparse
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "native"
PROBE = "probe"  # a tiny library for any CPU, which tells the instruction sets that this one runs

FLAGS = [
    *("-std=c++17", "-O3", "-fwrapv", "-ffp-contract=fast", "-fno-math-errno"),
    *("-fvisibility=hidden", "-fPIC", "-shared"),
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DKVGROVE_AVX512"]
_AVX512_BF16 = [*_AVX512, "-mavx512bf16", "-DKVGROVE_AVX512_BF16"]
_ARM = {"neon_dot": ["-march=armv8.2-a+dotprod", "-DKVGROVE_NEON_DOT"]}
# By machine and instruction set, slowest first. native/probe.cpp knows each name.
MACHINE_FLAGS = {
    "x86_64": {
        "avx2": [*_AVX2, "-DKVGROVE_AVX2"],
        "avx512": _AVX512,
        "avx512_bf16": _AVX512_BF16,
        "amx": [*_AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DKVGROVE_AMX"],
    },
    "aarch64": _ARM,
    "arm64": _ARM,
}
ISA_FLAGS: dict[str, list[str]] = {"portable": [], **MACHINE_FLAGS.get(platform.machine(), {})}


def library_path(name: str, folder: Path = FOLDER) -> Path:
    return folder / f"_{name}.abi3.so"


def source_digest() -> str:
    """Of the C++ and the flags. Every library holds the digest that it was compiled from."""
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    digest = hashlib.sha256(repr((FLAGS, MACHINE_FLAGS)).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def is_current(library: Path) -> bool:
    """Whether it comes from the source beside it. Another would misread our structs."""
    return library.exists() and source_digest().encode() in library.read_bytes()


def runnable_isas(folder: Path = FOLDER) -> list[str]:
    """The instruction sets that this CPU runs, slowest first. The probe must be compiled."""
    probe = ctypes.CDLL(str(library_path(PROBE, folder).absolute()))
    return [isa for isa in ISA_FLAGS if probe.kvgrove_can_run(isa.encode())]


def compile_command(name: str, target: Path, flags: Sequence[str] = ()) -> list[str]:
    """`name` is an instruction set, or `PROBE`."""
    source = SOURCES / ("probe.cpp" if name == PROBE else "kernels.cpp")
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *FLAGS,
        *ISA_FLAGS.get(name, ()),
        *flags,
        f'-DKVGROVE_SOURCE="{source_digest()}"',
        *(str(source), "-o", str(target)),
    ]


def build(name: str, folder: Path = FOLDER) -> bool:
    """Compile one library unless it is current. False, with a warning, if it does not compile."""
    library = library_path(name, folder)
    if is_current(library):
        return True
    print(f"Compiling {library.name}", file=sys.stderr)
    partial = library.with_suffix(f".{os.getpid()}.so")  # a running server may have mapped the old
    for flags, failure in ((["-fopenmp"], "with OpenMP"), ([], "at all")):
        try:
            subprocess.run(compile_command(name, partial, flags), check=True)
        except (OSError, subprocess.CalledProcessError):
            print(f"warning: {library.name} did not compile {failure}", file=sys.stderr)
        else:
            partial.replace(library)
            return True
    return False


def build_in_parallel(names: Sequence[str], folder: Path = FOLDER) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        list(compilers.map(lambda name: build(name, folder), reversed(names)))  # longest first


def build_for_any_cpu(folder: Path) -> None:
    build_in_parallel([PROBE, *ISA_FLAGS], folder)


def build_for_this_cpu(every_runnable: bool = False) -> None:
    """Compile the fastest build that this CPU runs and the compiler knows, beside the source."""
    if not build(PROBE):
        return
    if every_runnable:
        build_in_parallel(runnable_isas())
        return
    for isa in reversed(runnable_isas()):
        if build(isa):
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every build that this CPU runs")
    build_for_this_cpu(parser.parse_args().all)
