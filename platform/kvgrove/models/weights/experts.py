"""Finds a layer's routed experts in a checkpoint, stored one by one or fused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from kvgrove.kernels.interface import Weight
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.declarations import ExpertWeights
from kvgrove.models.weights.matrices import take_rows
from kvgrove.models.weights.readers.find import find_matrix
from kvgrove.models.weights.readers.stored_matrix import FusedMatrix, StoredMatrix


class Expert(NamedTuple):
    """Each field has the gate's if there is one, the up's and the down's."""

    weights: list[Weight]
    biases: list[Tensor | None]


def find_experts(checkpoint: Checkpoint, declared: ExpertWeights) -> Callable[[int], Expert]:
    """Checks and claims the tensors of all the experts, and returns the reader of one."""
    fused = f"{declared.name}.{'gate_up_proj' if declared.glu else 'up_proj'}"
    is_fused = any(fused + suffix in checkpoint.tensors for suffix in ("", "_blocks", "_packed"))
    find_fused = _find_fused if declared.glu else _find_fused_without_gate
    find = find_fused if is_fused else _find_apart
    readers = [find(checkpoint, declared, index) for index in range(declared.count)]
    return lambda index: readers[index]()


def _find_apart(
    checkpoint: Checkpoint, declared: ExpertWeights, index: int
) -> Callable[[], Expert]:
    matrices = [
        StoredMatrix(checkpoint, each.name, (each.outputs, each.inputs))
        for each in declared.projections(index)
    ]
    return _find_matrices(matrices, declared.has_bias)


def _find_fused(
    checkpoint: Checkpoint, declared: ExpertWeights, index: int
) -> Callable[[], Expert]:
    hidden, inner = declared.hidden_size, declared.intermediate_size
    shapes = {
        f"{declared.name}.gate_up_proj": (2 * inner, hidden),
        f"{declared.name}.down_proj": (hidden, inner),
    }
    # One of the two may be square, but never both.
    is_transposed = all(
        name in checkpoint.tensors and checkpoint.tensors[name].shape[2:] == (outputs,)
        for name, (outputs, _) in shapes.items()
    )
    matrices = [
        FusedMatrix(checkpoint, name, shape, index, declared.count, is_transposed)
        for name, shape in shapes.items()
    ]
    read_fused = _find_matrices(matrices, declared.has_bias)
    halves = [slice(0, inner), slice(inner, None)]
    if declared.is_interleaved:
        halves = [slice(0, None, 2), slice(1, None, 2)]

    def read() -> Expert:
        (gate_up, down), (bias, down_bias) = read_fused()
        weights = [take_rows(gate_up, half) for half in halves]
        biases = [None if bias is None else bias[half] for half in halves]
        return Expert([*weights, down], [*biases, down_bias])

    return read


def _find_fused_without_gate(
    checkpoint: Checkpoint, declared: ExpertWeights, index: int
) -> Callable[[], Expert]:
    hidden, inner = declared.hidden_size, declared.intermediate_size
    matrices = [
        FusedMatrix(checkpoint, f"{declared.name}.{name}", shape, index, declared.count, False)
        for name, shape in (("up_proj", (inner, hidden)), ("down_proj", (hidden, inner)))
    ]
    return _find_matrices(matrices, declared.has_bias)


def _find_matrices(matrices: Sequence[StoredMatrix], has_bias: bool) -> Callable[[], Expert]:
    weights = [find_matrix(each) for each in matrices]
    biases = [each.claim("bias", each.shape[:1]) if has_bias else None for each in matrices]
    return lambda: Expert(
        [read() for read in weights], [None if each is None else each.read() for each in biases]
    )
