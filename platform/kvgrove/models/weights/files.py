"""The tensors in a folder's safetensors files, sharded or not."""

import json
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.models.folder.files import convert, read_object
from kvgrove.models.folder.identity import WEIGHT_INDEX, WEIGHTS

DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
FLOAT_TYPES = ("F32", "BF16", "F16")
EXPONENT_TYPES = ("U8", "F8_E8M0")  # as which scales that are powers of two are stored
_MAPPED_BYTES = 2**16  # copying a smaller tensor is quicker than mapping it
_COMPARED_BYTES = 2**20
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


class _Index(Struct):
    weight_map: dict[str, str]


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: "BF16"
    first_byte: int
    byte_count: int
    is_transposed: bool = False  # `shape` is the reverse of that in the file

    def read(self) -> Tensor:
        """A mapping of the file, which is read as it is used and lasts until the tensor is dropped.

        Each read maps only its tensor: one mapping for all would keep every page read resident.
        """
        with self.path.open("rb", buffering=0) as file:
            if self.byte_count < _MAPPED_BYTES:
                read_bytes = bytearray(os.pread(file.fileno(), self.byte_count, self.first_byte))
                data = torch.frombuffer(read_bytes, dtype=torch.uint8)
            else:
                skipped = self.first_byte % mmap.ALLOCATIONGRANULARITY
                length, offset = skipped + self.byte_count, self.first_byte - skipped
                mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
                data = torch.frombuffer(mapped, dtype=torch.uint8, offset=skipped)
        values = data.view(DTYPES[self.dtype])
        return values.view(self.shape[::-1]).T if self.is_transposed else values.view(self.shape)

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape != tuple(shape):
            raise StartError(
                f"The weight {self.name} in {self.path} has the shape {list(self.shape)}, "
                f"but config.json needs {list(shape)}."
            )

    def select(self, index: int) -> "StoredTensor":
        """One index of the first dimension."""
        size = self.byte_count // self.shape[0]
        name, first_byte = f"{self.name}[{index}]", self.first_byte + index * size
        return StoredTensor(name, self.path, self.shape[1:], self.dtype, first_byte, size)

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def has_bytes_of(self, other: "StoredTensor") -> bool:
        """Compares a piece at a time, and stops at the first that differs."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        with self.path.open("rb") as first, other.path.open("rb") as second:
            first.seek(self.first_byte)
            second.seek(other.first_byte)
            for left_bytes in range(self.byte_count, 0, -_COMPARED_BYTES):
                size = min(left_bytes, _COMPARED_BYTES)
                if first.read(size) != second.read(size):
                    return False
        return True


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads only headers, which is enough to find a truncated file."""
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        for tensor in _read_header(path):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise StartError(f"The weight {tensor.name} is in {other.path} and in {path}.")
    return tensors


def _read_header(path: Path) -> Iterator[StoredTensor]:
    """The library checks the file, but does not tell where in it a tensor lies."""
    with _open(path), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    for name, entry in convert(header, dict[str, _Entry], path).items():
        start, stop = entry.data_offsets
        first_byte = 8 + header_bytes + start
        yield StoredTensor(name, path, entry.shape, entry.dtype, first_byte, stop - start)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    index = folder / WEIGHT_INDEX
    if index.exists():
        names = sorted(set(convert(read_object(index), _Index, index).weight_map.values()))
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise StartError(f"{index} names {name!r}, which is outside the model folder.")
            if not (folder / name).is_file():
                raise StartError(f"{index} names {name!r}, which is missing. Download it again.")
        return [folder / name for name in names]
    message = f"{folder} has neither {WEIGHTS} nor {WEIGHT_INDEX}."
    if others := sorted(path.name for path in folder.iterdir() if path.suffix in _OTHER_FORMATS):
        message += f" It has {others[0]}, but only safetensors weights are read: convert them."
    raise StartError(message)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise StartError(
            f"{path} is truncated or is not a safetensors file ({error}). Download it again; "
            "a git clone needs `git lfs pull`."
        ) from error
