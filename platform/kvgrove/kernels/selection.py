"""Picks the device, the back end and the weights' type. Triton is imported only when chosen."""

import importlib.util

import torch

from kvgrove.errors import StartError
from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.library import supported_builds
from kvgrove.kernels.cpu.pieces import TILE_TOKENS
from kvgrove.kernels.formats import DENSE, INT4, INT8, WeightFormat
from kvgrove.kernels.interface import Backend
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.protocol import EngineSettings

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# By --quantization.
WEIGHT_FORMATS: dict[str, WeightFormat] = {"none": DENSE, "int8": INT8, "int4": INT4}
_OVERFLOW = "this model's activations can overflow float16"


def select_backend(
    settings: EngineSettings, checkpoint_dtype: str, overflows_float16: bool = False
) -> tuple[Backend, list[str]]:
    """The back end, and notes for the operator on any fallback that `auto` took."""
    device, quantization = _device(settings.device), settings.quantization
    if settings.kv_cache_dtype == "fp8" and device.type == "cuda":
        _require_fp8(device)
    kernels, notes = settings.kernels, []
    if kernels == "auto":
        kernels = "cpu" if device.type == "cpu" else "triton"
    if obstacle := _obstacle(kernels, device, settings.block_size):
        if settings.kernels != "auto":
            raise StartError(f"The {kernels} kernels cannot run: {obstacle}.")
        notes.append(f"Running on the slow reference kernels, because {obstacle}.")
        kernels = "reference"
    if quantization != "none" and kernels == "reference" and device.type != "cpu":
        raise StartError(
            f"On a GPU, --quantization {quantization} needs the triton kernels. "
            "Install Triton and use --kernels auto, or use --quantization none."
        )

    dtype = DTYPES[checkpoint_dtype if settings.dtype == "auto" else settings.dtype]
    if device.type == "cuda" and settings.dtype == "auto":
        dtype, dtype_notes = _auto_gpu_dtype(device, dtype, overflows_float16)
        notes += dtype_notes
    elif device.type == "cuda" and dtype == torch.bfloat16 and _lacks_bfloat16(device):
        raise StartError("This GPU has no bfloat16. Use --dtype auto.")
    # The cpu kernels' activations are float32, whatever the weights' type.
    if overflows_float16 and settings.dtype == "float16" and kernels != "cpu":
        notes.append(f"Replies may be wrong, because {_OVERFLOW}. Use --dtype auto.")

    if kernels == "cpu":
        isa, build = supported_builds().popitem()
        return CpuBackend(dtype, isa, build), notes
    if kernels == "triton":
        from kvgrove.kernels.triton.backend import TritonBackend

        return TritonBackend(device, dtype), notes
    if device.type == "cpu" and settings.dtype == "auto":
        dtype = torch.float32  # on most CPUs, torch's 16-bit matmuls are several times slower
    return ReferenceBackend(device, dtype), notes


def _auto_gpu_dtype(
    device: torch.device, stored: torch.dtype, overflows_float16: bool
) -> tuple[torch.dtype, list[str]]:
    """The type that `auto` means on a GPU, and why if it is not the checkpoint's."""
    has_bfloat16 = not _lacks_bfloat16(device)
    if overflows_float16 and not has_bfloat16:
        return torch.float32, [f"Using float32, because this GPU has no bfloat16 and {_OVERFLOW}."]
    if overflows_float16 and stored == torch.float16:
        return torch.bfloat16, [f"Using bfloat16, because {_OVERFLOW}."]
    dtype, notes = stored, []
    if dtype == torch.float32:
        notes.append(
            "Rounding the float32 weights to 16 bits, which a GPU multiplies many times faster. "
            "--dtype float32 keeps them."
        )
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and not has_bfloat16:
        notes.append("Using float16, because this GPU has no bfloat16.")
        dtype = torch.float16
    return dtype, notes


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise StartError(f"--device is {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise StartError(
            f"--device is {name}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. Use --device cpu to run without one."
        )
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)  # Triton launches on the current device
    return device


def _lacks_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


def _require_fp8(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        raise StartError(
            "--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later (such as an L4, "
            f"H100 or H200), and {device} has {major}.{minor}. Use --kv-cache-dtype auto."
        )


def _obstacle(kernels: str, device: torch.device, page_tokens: int) -> str:
    """Why these kernels cannot run here, or an empty string."""
    if kernels == "cpu":
        if device.type != "cpu":
            return f"the device is {device}"
        if not supported_builds():
            return (
                "the native kernels are missing or were built from other source "
                "(install kvgrove again, with a C++ compiler present)"
            )
        if page_tokens % TILE_TOKENS:
            return f"the cpu kernels need a --block-size that is a multiple of {TILE_TOKENS}"
    if kernels == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        import triton

        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            return "they need a CUDA device, or TRITON_INTERPRET=1"
    return ""
