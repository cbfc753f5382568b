"""What a layer declares of its weights: names, shapes and splits among ranks. Imports no torch."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Split:
    """How tensor parallel ranks divide a dimension: into runs of whole units, such as heads."""

    units: int
    description: str  # as it reads after "the model's"
    replicates: bool = False  # with fewer units than ranks, neighbouring ranks hold the same one

    def obstacle(self, size: int) -> str:
        """Why `size` ranks cannot share the units equally, or an empty string."""
        if self.units % size == 0:
            return ""
        if not self.replicates:
            return f"does not divide the model's {self.description}"
        if size % self.units:
            return f"neither divides the model's {self.description} nor is a multiple of them"
        return ""

    def units_of(self, rank: int, size: int) -> range:
        first = rank * self.units // size
        return range(first, first + max(self.units // size, 1))

    def indices_of(self, rank: int, size: int, length: int) -> range:
        """The rank's part of a dimension of this length."""
        units = self.units_of(rank, size)
        unit_length = length // self.units
        return range(units.start * unit_length, units.stop * unit_length)


@dataclass(frozen=True)
class Projection:
    """A linear layer of the checkpoint: `name`.weight [outputs, inputs], and maybe `name`.bias."""

    name: str
    inputs: int
    outputs: int
    has_bias: bool
    split: Split


@dataclass(frozen=True)
class RMSNorm:
    """A norm of the checkpoint, with the weight `name`.weight [size]. Every rank has all of it."""

    name: str
    size: int
    eps: float


class Part(NamedTuple):
    """What one rank holds of a stored weight: the indices `kept` along one dimension."""

    stored_shape: tuple[int, ...]
    kept: range
    dim: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored_shape[: self.dim], len(self.kept), *self.stored_shape[self.dim + 1 :])


class Matrix(NamedTuple):
    """The stored weights that are stacked into the matrix of one `Matmul`."""

    weights: tuple[str, ...]
    biases: tuple[str, ...]
    is_gated: bool
