"""Cuts and stacks the weights that readers give, and hands them to a back end as one matrix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvgrove.kernels import packed
from kvgrove.kernels.formats import WeightFormat
from kvgrove.kernels.functions import apply_glu
from kvgrove.kernels.interface import Backend, Linear, Weight
from kvgrove.kernels.ops import GLU
from kvgrove.kernels.packed import Packed
from kvgrove.models.weights.declarations import Indices

_DEQUANTIZED_VALUES = 2**20


def as_index(indices: Indices) -> slice | Tensor:
    """A slice where one serves, since it copies nothing."""
    if isinstance(indices, range):
        return slice(indices.start, indices.stop, indices.step)
    return torch.cat([torch.arange(run.start, run.stop, run.step) for run in indices.ranges])


def take_rows(weight: Weight, rows: slice | Tensor) -> Weight:
    return weight.take_rows(rows) if isinstance(weight, Packed) else weight[rows]


def take_columns(weight: Weight, columns: range) -> Weight:
    if isinstance(weight, Packed):
        return weight.take_columns(columns)
    return weight[:, columns.start : columns.stop]


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A few rows at a time, since a table in float32 can be as large as the rest of the model."""
    if isinstance(weight, Tensor):
        return weight
    outputs, inputs = weight.shape[0], weight.inputs
    dense = torch.empty(outputs, inputs, dtype=dtype)
    step = -(-_DEQUANTIZED_VALUES // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        dense[rows] = weight.take_rows(rows).dequantize()
    return dense


def make_linear(
    backend: Backend,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None],
    weight_format: WeightFormat,
    glu: GLU | None = None,
) -> Linear:
    """The weights' outputs side by side, or with `glu`, the gated product of their halves."""
    weight = _stacked(weights)
    if weight is None:
        # For instance, a checkpoint has quantised q_proj and left v_proj in 16 bits.
        pairs = zip(weights, biases, strict=True)
        linears = [make_linear(backend, [each], [bias], weight_format) for each, bias in pairs]
        return partial(_run_apart, linears, glu)
    if isinstance(weight, Packed) and weight.input_order is not None:
        input_order = weight.input_order.to(backend.device)
        in_order = replace(weight, input_order=None)
        linear = make_linear(backend, [in_order], [_joined(weights, biases)], weight_format, glu)
        return lambda x: linear(x.index_select(1, input_order))
    if glu is None:
        return backend.linear(weight, _joined(weights, biases), weight_format)
    return backend.gated_linear(weight, _joined(weights, biases), weight_format, glu)


def _stacked(weights: Sequence[Weight]) -> Weight | None:
    """None if their formats differ."""
    if len(weights) == 1:
        return weights[0]
    dense = [each for each in weights if isinstance(each, Tensor)]
    if dense:
        return torch.cat(dense) if len(dense) == len(weights) else None
    parts = [each for each in weights if isinstance(each, Packed)]
    orders = [each.input_order for each in parts if each.input_order is not None]
    is_one_kind = len({each.kind for each in parts}) == 1
    if is_one_kind and all(torch.equal(order, orders[0]) for order in orders):
        return packed.stack(parts)
    return None


def _joined(weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> Tensor | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(weights, biases, strict=True)
    return torch.cat([torch.zeros(each.shape[0]) if bias is None else bias for each, bias in pairs])


def _run_apart(linears: Sequence[Linear], glu: GLU | None, x: Tensor) -> Tensor:
    results = [linear(x) for linear in linears]
    return torch.cat(results, dim=1) if glu is None else apply_glu(glu, *results)
