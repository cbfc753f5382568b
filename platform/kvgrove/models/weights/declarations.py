"""What a layer declares of its weights: names, shapes and splits among ranks. Imports no torch."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kvgrove.kernels.ops import GLU, Activation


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


WHOLE = Split(1, "whole weights", replicates=True)


@dataclass(frozen=True)
class Projection:
    """A linear layer of the checkpoint: `name`.weight [outputs, inputs], and maybe `name`.bias.

    A quantised checkpoint has other tensors under the same name.
    """

    name: str
    inputs: int
    outputs: int
    has_bias: bool = False
    split: Split = WHOLE


@dataclass(frozen=True)
class Vector:
    """A weight [size] that is loaded as (stored + offset) * factor."""

    name: str | None  # None for one that is not stored, and so counts as zeros
    size: int
    offset: float = 0.0
    factor: float = 1.0
    split: Split = WHOLE


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    eps: float

    @classmethod
    def unweighted(cls, size: int, eps: float) -> "RMSNorm":
        return cls(Vector(None, size, offset=1.0), eps)


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """The gated MLPs of a layer's routed experts.

    A checkpoint has either a linear layer `name`.INDEX.PROJECTION for each, or the fused tensors
    `name`.gate_up_proj and `name`.down_proj, whose first dimension is the expert.
    """

    name: str
    count: int
    hidden_size: int
    intermediate_size: int
    glu: GLU = Activation.SILU
    has_bias: bool = False
    is_interleaved: bool = False  # a fused tensor has a row of the gate and one of the up in turn

    def projections(self, index: int) -> tuple[Projection, Projection, Projection]:
        """One expert's gate, up and down."""
        name, hidden, inner = f"{self.name}.{index}", self.hidden_size, self.intermediate_size
        return (
            Projection(f"{name}.gate_proj", hidden, inner, self.has_bias),
            Projection(f"{name}.up_proj", hidden, inner, self.has_bias),
            Projection(f"{name}.down_proj", inner, hidden, self.has_bias),
        )

    @property
    def values_of_one(self) -> int:
        biases = 2 * self.intermediate_size + self.hidden_size if self.has_bias else 0
        return 3 * self.hidden_size * self.intermediate_size + biases


class Part(NamedTuple):
    """What one rank holds of a projection."""

    projection: Projection
    rows: range
    columns: range
    adds_bias: bool

    @property
    def values(self) -> int:
        return len(self.rows) * (len(self.columns) + self.adds_bias)


class Matrix(NamedTuple):
    """The parts that are stacked into the matrix of one `Matmul`."""

    parts: tuple[Part, ...]
    glu: GLU | None = None  # if the parts are a gate and an up
    is_float32: bool = False


@dataclass(frozen=True)
class Naming:
    """Regular expressions that turn a checkpoint's tensor names into the declared ones."""

    renames: tuple[tuple[str, str], ...] = ()  # applied in order
    unused: tuple[str, ...] = ()  # whole names, after renaming, that are rightly left unread

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name
