"""The tensors in a folder's safetensors files, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.models.folder.files import convert, read_object
from kvgrove.models.folder.identity import WEIGHT_INDEX, WEIGHTS
from kvgrove.models.weights.declarations import Part

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


class _Index(Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: "BF16"

    def read(self, part: Part) -> Tensor:
        """The tensor may map its file until it is dropped.

        Each read opens the file anew: one mapping for all would keep every page read resident.
        """
        with _open(self.path) as file:
            if part.shape == self.shape:
                tensor: Tensor = file.get_tensor(self.name)
            elif part.kept:
                index = [slice(None)] * part.dim + [slice(part.kept.start, part.kept.stop)]
                tensor = file.get_slice(self.name)[tuple(index)]
            else:
                tensor = torch.empty(part.shape)
        return tensor.contiguous()


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads only headers, which is enough to find a truncated file."""
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise StartError(f"The weight {name} is in {tensors[name].path} and in {path}.")
                header = file.get_slice(name)
                shape = tuple(header.get_shape())
                tensors[name] = StoredTensor(name, path, shape, header.get_dtype())
    return tensors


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
