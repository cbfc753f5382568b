"""Finds and loads the native library, which is built once for each instruction set.

Its structs, constants and functions are declared once, in native/abi.h. The C++ includes that file
and cffi reads it.
"""

import importlib.util
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import cffi
import torch
from torch import Tensor

from kvgrove.kernels.formats import FP8
from kvgrove.kernels.ops import Activation

# Each needs all that the ones before it need.
ISAS = ("portable", "avx2", "avx512", "avx512_bf16", "amx")
PANEL_COLUMNS = 16
STRIP_COLUMNS = 32
SOURCES = Path(__file__).with_name("native")

Library = Any  # a loaded build, whose attributes are the names in abi.h


@cache
def ffi() -> Any:
    """The `cffi.FFI` of abi.h. Its structs get their fields at run time, so they have no types."""
    interface = cffi.FFI()
    interface.cdef((SOURCES / "abi.h").read_text())
    return interface


@cache
def load(build: Path) -> Library:
    return ffi().dlopen(str(build))


def float_format(library: Library, dtype: torch.dtype) -> int:
    formats: dict[torch.dtype, int] = {
        torch.float32: library.kFloat32Format,
        torch.float16: library.kFloat16Format,
        torch.bfloat16: library.kBFloat16Format,
        FP8: library.kFloat8Format,
    }
    return formats[dtype]


def activation_number(library: Library, activation: Activation) -> int:
    numbers: dict[Activation, int] = {
        Activation.SILU: library.kSilu,
        Activation.GELU: library.kGelu,
        Activation.SIGMOID: library.kSigmoid,
        Activation.SOFTPLUS: library.kSoftplus,
    }
    return numbers[activation]


def supported_builds() -> dict[str, Path]:
    """By instruction set, the builds of this source that this CPU runs; slowest first."""
    specs = {isa: importlib.util.find_spec(f"{__package__}._{isa}") for isa in ISAS}
    builds = {isa: Path(spec.origin) for isa, spec in specs.items() if spec and spec.origin}
    if "portable" not in builds or not is_current(builds["portable"]):
        return {}
    allowed = ISAS[: load(builds["portable"]).kvgrove_cpu_level() + 1]
    return {isa: path for isa, path in builds.items() if isa in allowed and is_current(path)}


def is_current(build: Path) -> bool:
    """Whether it loads and comes from the source beside it. Another would misread our structs."""
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sources)) >> 1  # as in setup.py
    try:
        return bool(load(build).kvgrove_source() == checksum)
    except (AttributeError, OSError):  # it has no checksum, or needs another system's libraries
        return False


def floats(tensor: Tensor | None, values: int) -> Any:
    """A pointer to a tensor's floats, having checked that the kernel will find `values` of them."""
    if tensor is None:
        return ffi().NULL
    if tensor.numel() != values or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(
            f"expected {values} contiguous float32 values, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return ffi().cast("float *", tensor.data_ptr())


def address(tensor: Tensor) -> Any:
    return ffi().cast("void *", tensor.data_ptr())
