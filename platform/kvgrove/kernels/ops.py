"""The operations that a model's layers emit. Imports no torch.

A forward pass is a list of these. `models/executor.py` runs each through a back end's kernels, and
a back end may run several in one call (`Backend.fuse`). An operation names its weights; the loaded
ones are in `interface.Weights`.
"""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

_MOST_UNIT_CHANNELS = 256


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu_pytorch_tanh"
    SIGMOID = "sigmoid"
    SOFTPLUS = "softplus"
    RELU = "relu"
    IDENTITY = "linear"


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


# How a gated matrix combines its halves. An `Activation` stands for activation(gate) * up.
GLU = Activation | ClampedSwiGLU


@dataclass(frozen=True, eq=False)
class Value:
    """An activation [rows, width]. It has a row for each token, or for each sampled token."""

    width: int
    is_sampled: bool = False
    is_float32: bool = False  # whatever the type of the other activations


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
class NormColumns(Op):
    """The RMS norm of as many columns from `start` as the weight has, in place."""

    start: int
    weight: str
    eps: float
    is_split: bool  # each tensor parallel rank has an equal part of the normed vector


@dataclass(frozen=True)
class NormGroups(Op):
    """The RMS norm of each run of `group_size` columns, in place. The weight is as wide as all."""

    group_size: int
    weight: str
    eps: float


@dataclass(frozen=True)
class Add(Op):
    """Adds the second input to the first, in place."""


@dataclass(frozen=True)
class Scale(Op):
    """Multiplies by a constant, or by a weight of one value, in place."""

    factor: float | str


@dataclass(frozen=True)
class SoftCap(Op):
    """cap * tanh(x / cap), in place."""

    cap: float


@dataclass(frozen=True)
class Gate(Op):
    """Multiplies the first input by the activation of the second, in place.

    If the second is narrower, each of its columns gates an equal run of the first's. The two may
    be one value: gating a value by its own ReLU gives the squared ReLU.
    """

    activation: Activation


@dataclass(frozen=True)
class Slice(Op):
    """Copies the columns from `start`."""

    start: int


@dataclass(frozen=True)
class Matmul(Op):
    """Multiplies by a matrix, with its bias and gate if it has them."""

    matrix: str


@dataclass(frozen=True)
class AllReduce(Op):
    """Sums over the tensor parallel ranks, in place."""


@dataclass(frozen=True)
class Routing:
    """How a token's experts and their weights follow from the router's logits."""

    top_k: int
    uses_sigmoid: bool = False  # for the scores, in place of a softmax
    normalizes: bool = True  # the chosen scores, to a sum of 1
    scale: float = 1.0
    # The experts form equal groups. Only the groups whose two best scores are highest are chosen.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Route(Op):
    """Float32 logits [experts] -> float32 routes [2 top_k]: the experts' indices, then weights."""

    routing: Routing
    selection_bias: str | None  # added to the scores to choose experts, but not to weigh them
    expert_scales: str | None  # a factor for each expert's weight


@dataclass(frozen=True)
class Experts(Op):
    """The weighted sum of the routed experts that this rank holds. Its inputs are x and routes."""

    experts: str


@dataclass(frozen=True)
class HeadNorms:
    """The weights of the RMS norms over each query head and each key head."""

    query_weight: str
    key_weight: str
    eps: float
    norms_values: bool  # with no weight


@dataclass(frozen=True)
class WriteKV(Op):
    """Norms and rotates the heads of qkv, stores its keys and values, and gives its queries."""

    group: int  # of the KV cache
    layer: int | None  # within the group. None if the input is only queries, and nothing is stored
    rope: int  # an index into `StepInputs.rotaries`
    head_norms: HeadNorms | None


@dataclass(frozen=True)
class Attend(Op):
    """Causal attention of queries over the layer's pages."""

    group: int
    layer: int
    scale: float
    sinks: str | None  # for each head, a score that takes part in the softmax and has no value


class StateUnits(NamedTuple):
    """A sequence's state in one recurrent layer: equal runs of float32 values. It starts as 0."""

    count: int  # type: ignore[assignment]  # it hides tuple.count
    values: int  # of each


@dataclass(frozen=True)
class Recurrence(Op):
    """Runs along each sequence's rows, from the layer's stored state, and stores the new one."""

    layer: int  # an index into `Graph.recurrent_layers`

    @property
    def units(self) -> StateUnits:
        raise NotImplementedError


@dataclass(frozen=True)
class Convolve(Recurrence):
    """A causal convolution of each column along the sequence, and then an activation.

    A unit of its state is the last inputs of a run of columns: [taps - 1, unit_columns].
    """

    taps: int
    weight: str  # [taps, columns], flattened. Here and in the state, the oldest token is first
    bias: str | None
    activation: Activation

    @property
    def unit_columns(self) -> int:
        return math.gcd(self.output.width, _MOST_UNIT_CHANNELS)

    @property
    def units(self) -> StateUnits:
        columns = self.unit_columns
        return StateUnits(self.output.width // columns, (self.taps - 1) * columns)


@dataclass(frozen=True)
class Scan(Recurrence):
    """Linear attention. A unit of its state is one value head's matrix S [key_dim, value_dim].

    The first input is [queries, keys, values], and a run of value heads shares a query and a key.
    The second ends with a column a for each value head. At each token, in float32:

        dt = softplus(a + dt_bias);  S *= exp(-exp(a_log) dt);  S += outer(k, u);  output = q S

    A subclass says what u is.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    a_log: str  # [value_heads]
    dt_bias: str  # [value_heads]

    @property
    def units(self) -> StateUnits:
        return StateUnits(self.value_heads, self.key_dim * self.value_dim)


@dataclass(frozen=True)
class DeltaRule(Scan):
    """The gated delta rule. The second input is [b, a], and u = sigmoid(b) (v - k S).

    First q and k are each divided by sqrt(their sum of squares + EPS), and q by sqrt(key_dim).
    """

    EPS = 1e-6


@dataclass(frozen=True)
class Mamba2(Scan):
    """Mamba-2's scan, whose C, B and x are q, k and v. u = dt v, and the output gains skip v."""

    skip: str  # [value_heads], Mamba's D
    dt_limits: tuple[float, float]  # dt is clamped to them


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows of the sampled tokens."""


@dataclass(frozen=True)
class Logits(Op):
    """Multiplies by the output vocabulary. The result is float32, and whole on every rank."""

    table: str
