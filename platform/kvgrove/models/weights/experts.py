"""Finds a layer's routed experts in a checkpoint, stored one by one or fused."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kvgrove.kernels.interface import Weight
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.declarations import ExpertWeights
from kvgrove.models.weights.matrices import take_rows
from kvgrove.models.weights.readers.find import find_fused_matrices, find_matrix


class Expert(NamedTuple):
    """Each field has the gate's, the up's and the down's."""

    weights: list[Weight]
    biases: list[Tensor | None]


def find_experts(checkpoint: Checkpoint, declared: ExpertWeights) -> Callable[[int], Expert]:
    """Checks and claims the tensors of all the experts, and returns the reader of one."""
    fused_name = f"{declared.name}.gate_up_proj"
    if fused_name in checkpoint.tensors or f"{fused_name}_blocks" in checkpoint.tensors:
        return _find_fused(checkpoint, declared)
    readers = [_find_one(checkpoint, declared, index) for index in range(declared.count)]
    return lambda index: readers[index]()


def _find_one(checkpoint: Checkpoint, declared: ExpertWeights, index: int) -> Callable[[], Expert]:
    hidden, inner = declared.hidden_size, declared.intermediate_size
    names = [f"{declared.name}.{index}.{each}" for each in declared.projections]
    shapes = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    weights = [find_matrix(checkpoint, name, shape) for name, shape in shapes.items()]
    biases = [
        checkpoint.claim(f"{name}.bias", shape[:1]) if declared.has_bias else None
        for name, shape in shapes.items()
    ]
    return lambda: Expert(
        [read() for read in weights], [None if each is None else each.read() for each in biases]
    )


def _find_fused(checkpoint: Checkpoint, declared: ExpertWeights) -> Callable[[int], Expert]:
    count, hidden, inner = declared.count, declared.hidden_size, declared.intermediate_size
    gate_up_name, down_name = f"{declared.name}.gate_up_proj", f"{declared.name}.down_proj"
    is_transposed = declared.is_transposed
    if hidden != 2 * inner and gate_up_name in checkpoint.tensors:
        is_transposed = checkpoint.tensors[gate_up_name].shape == (count, hidden, 2 * inner)
    find = partial(find_fused_matrices, checkpoint, is_transposed=is_transposed)
    read_gate_up = find(gate_up_name, (count, 2 * inner, hidden))
    read_down = find(down_name, (count, hidden, inner))
    if declared.has_bias:
        gate_up_biases = checkpoint.claim(f"{gate_up_name}_bias", (count, 2 * inner))
        down_biases = checkpoint.claim(f"{down_name}_bias", (count, hidden))
    halves = [slice(0, inner), slice(inner, None)]
    if declared.is_interleaved:
        halves = [slice(0, None, 2), slice(1, None, 2)]

    def read(index: int) -> Expert:
        gate_up = read_gate_up(index)
        weights = [*(take_rows(gate_up, half) for half in halves), read_down(index)]
        if not declared.has_bias:
            return Expert(weights, [None, None, None])
        bias = gate_up_biases.read()[index]
        return Expert(weights, [*(bias[half] for half in halves), down_biases.read()[index]])

    return read
