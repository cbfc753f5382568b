"""This machine's memory bandwidth and peak rates of products, on all its cores."""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cffi
from threadpoolctl import threadpool_limits

from kvgrove.kernels.cpu.library import supported_builds
from kvgrove.kernels.cpu.memory import map_bytes
from kvgrove.system.machine import usable_cores

_SOURCE = Path(__file__).with_name("peaks.cpp")
_DECLARATIONS = """
double read_bytes(const char* memory, int64_t bytes, int streams);
double multiply_float32(int64_t rounds);
double multiply_bfloat16(int64_t rounds);
double multiply_int8(int64_t rounds);
"""


class Peaks(NamedTuple):
    """All are per second. A product is one multiplication and one addition."""

    read_bytes: float
    float32_products: float
    bfloat16_products: float
    int8_products: float


class Machine:
    def __init__(self, scratch: Path, read_bytes: int = 2**31, rounds: int = 2**24) -> None:
        """Compiles the loops into `scratch`. `read_bytes` must be well beyond the CPU's caches."""
        library = scratch / "peaks.so"
        flags = ["-std=c++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-shared"]
        if "amx" not in supported_builds():  # which also asks Linux for the matrix unit
            flags += ["-U__AMX_TILE__", "-U__AMX_BF16__", "-U__AMX_INT8__"]
        subprocess.run(["c++", *flags, _SOURCE, "-o", library], check=True)
        interface = cffi.FFI()
        interface.cdef(_DECLARATIONS)
        self._loops: Any = interface.dlopen(str(library))
        self._memory = map_bytes(read_bytes).fill_(1)
        self._address = interface.cast("char *", self._memory.data_ptr())
        self._rounds = rounds

    def measure(self) -> Peaks:
        """Takes a second or two."""
        loops = self._loops
        read = partial(loops.read_bytes, self._address, len(self._memory))
        with threadpool_limits(usable_cores(), "openmp"):
            bandwidth = max(_rate(partial(read, streams)) for streams in (1, 2, 4, 8))
            float32, bfloat16, int8 = (
                _rate(partial(getattr(loops, f"multiply_{kind}"), self._rounds))
                for kind in ("float32", "bfloat16", "int8")
            )
        # Some CPUs multiply bfloat16 values faster by widening them.
        return Peaks(bandwidth, float32, max(float32, bfloat16), int8)


def _rate(loop: Callable[[], float]) -> float:
    began = time.perf_counter()
    return loop() / (time.perf_counter() - began)
