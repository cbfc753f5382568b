"""Runs a list of operations on a back end.

`_bind` gives each operation its meaning, through the back end's single kernels or plain torch. A
back end may fuse runs of operations into one call; what it cannot fuse runs as bound here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.functions import apply_gate, route
from kvgrove.kernels.interface import Backend, Launch, StepInputs, Weights
from kvgrove.kernels.ops import Op, Value
from kvgrove.models.group import Group


class _Call(NamedTuple):
    launch: Launch
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    dead: Sequence[Value]  # no later call reads them


class Executor:
    def __init__(
        self, program: Sequence[Op], backend: Backend, weights: Weights, group: Group, fuses: bool
    ) -> None:
        self._result = program[-1].output
        last_read = {value: index for index, op in enumerate(program) for value in op.inputs}
        last_read[self._result] = len(program)
        self._calls: list[_Call] = []
        stop = 0
        for is_fused, run in _runs(program, backend, weights, fuses):
            stop += len(run)
            used = _unique(value for op in run for value in (*op.inputs, op.output))
            unread = [value for value in used if last_read.get(value, 0) < stop]
            if is_fused:
                inputs = _external_inputs(run)
                made = _unique(op.output for op in run if op.output not in inputs)
                outputs = [value for value in made if value not in unread]
                launch = backend.fuse(run, weights, inputs, outputs, unread)
            else:
                inputs = list(run[0].inputs)
                outputs = [run[0].output]
                launch = _returning_list(_bind(run[0], backend, weights, group))
            dead = [value for value in unread if value in inputs or value in outputs]
            self._calls.append(_Call(launch, inputs, outputs, dead))

    def run(self, step: StepInputs) -> Tensor:
        """The last operation's result."""
        values: dict[Value, Tensor] = {}
        for launch, inputs, outputs, dead in self._calls:
            results = launch(step, *[values[value] for value in inputs])
            values.update(zip(outputs, results, strict=True))
            for value in dead:
                del values[value]
        return values[self._result]


def _runs(
    program: Sequence[Op], backend: Backend, weights: Weights, fuses: bool
) -> Iterator[tuple[bool, list[Op]]]:
    """The longest runs that can be fused, and each other operation by itself."""
    for is_fused, alike in groupby(program, lambda op: fuses and backend.can_fuse(op, weights)):
        rest = list(alike)
        while rest:
            length = backend.fused_length(rest) if is_fused else 1
            yield is_fused, rest[:length]
            rest = rest[length:]


def _external_inputs(run: Sequence[Op]) -> list[Value]:
    """What the run reads and has not made itself."""
    made = {op.output for op in run if op.output not in op.inputs}
    return _unique(value for op in run for value in op.inputs if value not in made)


def _unique(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def _returning_list(function: Callable[..., Tensor]) -> Launch:
    return lambda *arguments: [function(*arguments)]


def _bind(op: Op, backend: Backend, weights: Weights, group: Group) -> Callable[..., Tensor]:
    """The operation as a function of the step and its input tensors."""
    match op:
        case ops.Embed():
            embedding = weights.tables[op.table]
            return lambda step: embedding.embed(step.token_ids)
        case ops.AddNorm():
            weight = weights.vectors[op.weight]
            return lambda step, x, update=None: backend.add_norm(x, update, weight, op.eps)
        case ops.NormColumns():
            weight = weights.vectors[op.weight]
            return lambda step, x: _norm_columns(x, op, weight, group)
        case ops.NormGroups():
            norm_groups = backend.norm_groups(op, weights.vectors[op.weight])
            return lambda step, x: norm_groups(x)
        case ops.Add():
            return lambda step, x, update: x.add_(update)
        case ops.Scale():
            factor = weights.scalar(op.factor)
            return lambda step, x: x.mul_(factor)
        case ops.SoftCap():
            return lambda step, x: x.div_(op.cap).tanh_().mul_(op.cap)
        case ops.Gate():
            return lambda step, x, gate: apply_gate(op.activation, x, gate)
        case ops.Slice():
            return lambda step, x: x.narrow_copy(1, op.start, op.output.width)
        case ops.Route():
            bias = weights.optional_vector(op.selection_bias)
            scales = weights.optional_vector(op.expert_scales)
            return lambda step, logits: route(logits, op.routing, bias, scales)
        case ops.Experts():
            experts = weights.experts[op.experts]
            return lambda step, x, routes: experts(x, routes)
        case ops.Matmul():
            matrix = weights.matrices[op.matrix]
            return lambda step, x: matrix(x)
        case ops.AllReduce():
            return lambda step, x: group.all_reduce(x)
        case ops.WriteKV():
            norm = weights.head_norm(op)
            return lambda step, qkv: step.attention[op.group].rotate_and_write(
                op.layer, qkv, step.rotaries[op.rope], norm
            )
        case ops.Attend():
            sinks = weights.optional_vector(op.sinks)
            return lambda step, queries: step.attention[op.group].attend(
                op.layer, queries, op.scale, sinks
            )
        case ops.Recurrence():
            recurrence = backend.recurrence(op, weights.vectors)
            return lambda step, *inputs: recurrence(step.state, *inputs)
        case ops.SelectRows():
            return lambda step, x: (
                x if step.sample_rows is None else x.index_select(0, step.sample_rows)
            )
        case ops.Logits():
            output = weights.tables[op.table]
            return lambda step, x: output.logits(x)
    raise TypeError(f"{op} has no meaning yet")


def _norm_columns(x: Tensor, op: ops.NormColumns, weight: Tensor, group: Group) -> Tensor:
    columns = x.narrow(1, op.start, len(weight))
    mean_squares = columns.float().square().mean(1, keepdim=True)
    mean_squares = group.all_reduce(mean_squares) / group.size
    columns.copy_(columns * (mean_squares + op.eps).rsqrt() * weight)
    return x
