"""Finds and loads the native library. It is built once for each instruction set."""

import ctypes
import importlib.util
import zlib
from collections.abc import Callable
from ctypes import c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from kvgrove.kernels.interface import FP8

# Each needs all that the ones before it need.
ISAS = ("portable", "avx2", "avx512", "avx512_bf16", "amx")
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, FP8: 3}
PANEL_COLUMNS = 16
STRIP_COLUMNS = 32
SOURCES = Path(__file__).with_name("native")


class Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int32) for name in ("format", "inputs", "outputs", "gated")),
    )


class Pool(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("tiles", c_int64),
        *((name, c_int32) for name in ("format", "heads", "kv_heads", "head_dim")),
        *((name, c_int32) for name in ("value_dim", "page_tiles")),
        *((name, c_void_p) for name in ("key_scales", "value_scales")),
    )


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("pieces", "entry_tokens", "token_entries")),
        *((name, c_void_p) for name in ("token_starts", "positions", "slots", "page_tables")),
        *((name, c_int32) for name in ("piece_count", "tokens", "table_width")),
    )


class HeadNorm(ctypes.Structure):
    _fields_ = (("query_weight", c_void_p), ("key_weight", c_void_p), ("eps", c_float))


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm")),
        ("head_norm", HeadNorm),
        *((name, Matrix) for name in ("qkv", "attention_output", "gate_up", "down")),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        ("final_norm", c_void_p),
        ("output", Matrix),
        ("layer_count", c_int32),
        ("eps", c_float),
    )


class Library:
    """The functions of native/kernels.cpp."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.cpu_level = self._library.kvgrove_cpu_level
        self.threads = self._library.kvgrove_threads
        self.has_vnni = self._library.kvgrove_has_vnni
        self.linear = self._declare("linear", "ppip")
        self.fill_int8 = self._declare("fill_int8", "pppii")
        self.read_int8 = self._declare("read_int8", "ppip")
        self.add_norm = self._declare("add_norm", "pppfiip")
        self.rotate_and_write = self._declare("rotate_and_write", "ppippppp")
        self.attend = self._declare("attend", "ppipp")
        self.forward = self._declare("forward", "pppppppip")

    def _declare(self, name: str, signature: str) -> Callable[..., None]:
        kinds = {"p": c_void_p, "i": c_int32, "f": c_float}
        function = getattr(self._library, f"kvgrove_{name}")
        function.argtypes = [kinds[letter] for letter in signature]
        function.restype = None
        return cast(Callable[..., None], function)


def supported_builds() -> dict[str, Path]:
    """By instruction set, the builds of this source that this CPU runs; slowest first."""
    specs = {isa: importlib.util.find_spec(f"{__package__}._{isa}") for isa in ISAS}
    builds = {isa: Path(spec.origin) for isa, spec in specs.items() if spec and spec.origin}
    if "portable" not in builds or not is_current(builds["portable"]):
        return {}
    allowed = ISAS[: Library(builds["portable"]).cpu_level() + 1]
    return {isa: path for isa, path in builds.items() if isa in allowed and is_current(path)}


def is_current(build: Path) -> bool:
    """Whether it loads and comes from the source beside it. Another would misread our structs."""
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sources)) >> 1  # as in setup.py
    try:
        return bool(ctypes.CDLL(str(build)).kvgrove_source() == checksum)
    except (AttributeError, OSError):  # it has no checksum, or needs another system's libraries
        return False


def address(tensor: Tensor, values: int) -> int:
    """Where a tensor's floats are, having checked that the kernel will find `values` of them."""
    if tensor.numel() != values or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(
            f"expected {values} contiguous float32 values, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return tensor.data_ptr()
