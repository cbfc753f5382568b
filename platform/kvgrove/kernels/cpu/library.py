"""Finds and loads the native library, which is built once for each instruction set.

Its structs, constants and functions are declared once, in native/abi.h. The C++ includes that file
and cffi reads it.
"""

from functools import cache
from pathlib import Path
from typing import Any

import cffi
import torch
from torch import Tensor

from kvgrove.kernels.cpu import builds
from kvgrove.kernels.formats import FP8
from kvgrove.kernels.ops import Activation

ISAS = tuple(builds.ISA_FLAGS)
PANEL_COLUMNS = 16
STRIP_COLUMNS = 32

Library = Any  # a loaded build, whose attributes are the names in abi.h


@cache
def ffi() -> Any:
    """The `cffi.FFI` of abi.h. Its structs get their fields at run time, so they have no types."""
    interface = cffi.FFI()
    interface.cdef((builds.SOURCES / "abi.h").read_text())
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
        Activation.RELU: library.kRelu,
        Activation.IDENTITY: library.kIdentity,
    }
    return numbers[activation]


def supported_builds() -> dict[str, Path]:
    """By instruction set, the builds of this source that this CPU runs; slowest first."""
    if not _is_usable(builds.library_path(builds.PROBE)):
        return {}
    paths = {isa: builds.library_path(isa) for isa in builds.runnable_isas()}
    return {isa: path for isa, path in paths.items() if _is_usable(path)}


def _is_usable(build: Path) -> bool:
    if not builds.is_current(build):
        return False
    try:
        load(build)
    except OSError:  # it needs another system's libraries
        return False
    return True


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
