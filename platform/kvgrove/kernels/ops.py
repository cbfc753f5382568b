"""The operations that a model's layers emit. Imports no torch.

A forward pass is a list of these. `models/executor.py` runs each through a back end's kernels, and
a back end may run several in one call (`Backend.fuse`). An operation names its weights; the loaded
ones are in `interface.Weights`.
"""

from dataclasses import dataclass
from enum import Enum


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu_pytorch_tanh"
    SIGMOID = "sigmoid"
    SOFTPLUS = "softplus"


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

    If the second is narrower, each of its columns gates an equal run of the first's.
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
    """Causal attention of queries over the layer's pages. It alone reads other tokens' rows."""

    group: int
    layer: int
    scale: float
    sinks: str | None  # for each head, a score that takes part in the softmax and has no value


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows of the sampled tokens."""


@dataclass(frozen=True)
class Logits(Op):
    """Multiplies by the output vocabulary. The result is float32, and whole on every rank."""

    table: str
