"""What a layer declares of its weights: names, shapes and splits among ranks. Imports no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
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
class Runs:
    """Indices that no one range gives: those of several ranges, one after another."""

    ranges: tuple[range, ...]

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)


Indices = range | Runs


@dataclass(frozen=True)
class Section:
    """One of several things that a stored dimension has, such as the keys in a fused projection.

    It is `size` indices from `start`, and as many again every `stride`, `repeats` times in all.
    """

    start: int
    size: int
    split: Split
    repeats: int = 1
    stride: int = 0

    def ranges_of(self, part: range) -> Iterator[range]:
        """The stored indices of a part of the section, which counts from 0 and has no gaps."""
        for repeat in range(part.start // self.size, -(-part.stop // self.size)):
            first, before = self.start + repeat * self.stride, repeat * self.size
            yield range(first, first + self.size)[max(part.start - before, 0) : part.stop - before]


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
    sections: tuple[Section, ...] = ()  # if there are any, only these outputs are used, in order


@dataclass(frozen=True)
class Vector:
    """A weight [size] that is loaded as (stored + offset) * factor."""

    name: str | None  # None for one that is not stored, and so counts as zeros
    size: int
    offset: float = 0.0
    factor: float = 1.0
    split: Split = WHOLE
    sections: tuple[Section, ...] = ()  # if there are any, it is loaded as these, in order
    # If set, it is a convolution's: stored as [size, 1, taps], and loaded as [taps * size].
    taps: int | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.size,) if self.taps is None else (self.size, 1, self.taps)


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    eps: float

    @classmethod
    def unweighted(cls, size: int, eps: float) -> "RMSNorm":
        return cls(Vector(None, size, offset=1.0), eps)


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """The MLPs of a layer's routed experts.

    A checkpoint has either a linear layer `name`.INDEX.PROJECTION for each, or the fused tensors
    `name`.gate_up_proj (or up_proj) and `name`.down_proj, whose first dimension is the expert.
    """

    name: str
    count: int
    hidden_size: int
    intermediate_size: int
    glu: GLU | None = Activation.SILU  # None if they have no gate, and take the squared ReLU of up
    has_bias: bool = False
    is_interleaved: bool = False  # a fused tensor has a row of the gate and one of the up in turn

    def projections(self, index: int) -> tuple[Projection, ...]:
        """One expert's gate if it has one, its up and its down."""
        name, hidden, inner = f"{self.name}.{index}", self.hidden_size, self.intermediate_size
        gate = Projection(f"{name}.gate_proj", hidden, inner, self.has_bias)
        up = Projection(f"{name}.up_proj", hidden, inner, self.has_bias)
        down = Projection(f"{name}.down_proj", inner, hidden, self.has_bias)
        return (gate, up, down) if self.glu else (up, down)

    @property
    def values_of_one(self) -> int:
        return sum(each.outputs * (each.inputs + each.has_bias) for each in self.projections(0))


class Part(NamedTuple):
    """What one rank holds of a projection."""

    projection: Projection
    rows: Indices
    columns: range
    adds_bias: bool

    @property
    def values(self) -> int:
        return len(self.rows) * (len(self.columns) + self.adds_bias)


class Matrix(NamedTuple):
    """The parts that are stacked into the matrix of one `Matmul`."""

    parts: tuple[Part, ...]
    glu: GLU | None = None  # if its rows are a gate and an up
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
