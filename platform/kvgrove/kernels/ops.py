"""The operations that a model's layers emit. Imports no torch.

A forward pass is a list of these. `models/executor.py` runs each through a back end's kernels, and
a back end may run several in one call (`Backend.fuse`). An operation names its weights; the loaded
ones are in `interface.Weights`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Value:
    """An activation [rows, width]. It has a row for each token, or for each sampled token."""

    width: int
    is_sampled: bool = False


@dataclass(frozen=True)
class Op:
    """One operation. If it works in place, its output is its first input."""

    inputs: tuple[Value, ...]
    output: Value


@dataclass(frozen=True)
class Embed(Op):
    """Looks up the step's token ids."""

    table: str


@dataclass(frozen=True)
class AddNorm(Op):
    """The RMS norm of the first input. A second input is first added to it, in place."""

    weight: str
    eps: float


@dataclass(frozen=True)
class Scale(Op):
    """Multiplies by a constant, in place."""

    factor: float


@dataclass(frozen=True)
class Matmul(Op):
    """Multiplies by a matrix, with its bias and gate if it has them."""

    matrix: str


@dataclass(frozen=True)
class AllReduce(Op):
    """Sums over the tensor parallel ranks, in place."""


@dataclass(frozen=True)
class WriteKV(Op):
    """Norms and rotates the heads of qkv, stores its keys and values, and gives its queries."""

    layer: int
    rope: int  # an index into `StepInputs.rotaries`
    head_norm: tuple[str, str, float] | None  # the queries' weight, the keys' weight, and eps


@dataclass(frozen=True)
class Attend(Op):
    """Causal attention of queries over the layer's pages. It alone reads other tokens' rows."""

    layer: int
    scale: float


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows of the sampled tokens."""


@dataclass(frozen=True)
class Logits(Op):
    """Multiplies by the output vocabulary. The result is float32, and whole on every rank."""

    table: str
