"""Norms and elementwise operations that feed one another, in one launch.

A chain loads one value, takes it through its operations in registers, and stores only what a later
operation reads. Each result is rounded to its type, as if it had been stored.
"""

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.interface import Weights
from kvgrove.kernels.ops import Activation, Op, Value
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.activations import apply_glu
from kvgrove.kernels.triton.layer import padded

ChainOp = ops.AddNorm | ops.NormGroups | ops.Add | ops.Scale | ops.SoftCap | ops.Gate

_TILE_VALUES = 1024  # at least
_THREAD_VALUES = 8
_MOST_WARPS = 16


class Step(NamedTuple):
    """What the kernel does next to the values that it holds."""

    kind: str  # add, scale, soft_cap, gate, self_gate, norm or store
    operand: Value | Tensor | None = None  # what it loads or stores to; for a norm, the weight
    number: float = 0.0  # a factor, a cap or a norm's epsilon
    activation: str = ""


def chain_length(run: Sequence[Op]) -> int:
    """How many of the run's first operations make one chain."""
    written: list[Value] = []
    norm_sizes: set[int] = set()
    for index, op in enumerate(run):
        if not isinstance(op, ChainOp):
            return index
        norm_sizes |= _norm_sizes(op)
        if written:
            held = written[-1]
            can_take = op.inputs[:1] if isinstance(op, ops.Gate) else op.inputs
            # Another thread may have stored what this one would load.
            reloads = any(each in written for each in op.inputs if each is not held)
            if held not in can_take or reloads or len(norm_sizes) > 1:
                return index
        written += [op.inputs[0], op.output]
    return len(run)


def _norm_sizes(op: Op) -> set[int]:
    if isinstance(op, ops.NormGroups):
        return {op.group_size}
    return {op.output.width} if isinstance(op, ops.AddNorm) else set()


class Chain:
    """A `Launch`, with the arguments of `Backend.fuse`."""

    def __init__(
        self,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        dead: Container[Value],
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._first = run[0].inputs[0]
        self._steps = _plan(run, weights, dead)
        self._norm_size = max((size for op in run for size in _norm_sizes(op)), default=None)

    @property
    def kind(self) -> Hashable:
        """The same for the like chains of a model, which share a compiled kernel."""
        steps = tuple((step.kind, step.activation) for step in self._steps)
        return steps, self._norm_size, *((each.width, each.is_float32) for each in self._inputs)

    def __call__(self, step_inputs: object, *inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        x = tensors[self._first]
        outputs = [torch.empty_like(x) for _ in self._outputs]
        tensors.update(zip(self._outputs, outputs, strict=True))
        steps = [
            Step(kind, tensors[operand] if isinstance(operand, Value) else operand, number, name)
            for kind, operand, number, name in self._steps
        ]
        run_steps(x, steps, self._norm_size)
        return outputs


def _plan(run: Sequence[Op], weights: Weights, dead: Container[Value]) -> list[Step]:
    steps: list[Step] = []
    held, is_changed = run[0].inputs[0], False

    def hold(value: Value | None) -> None:
        """From here on, the registers stand for another value."""
        nonlocal held, is_changed
        if value is not held and is_changed and held not in dead:
            steps.append(Step("store", held))
        held, is_changed = value or held, True

    for op in run:
        target, other = op.inputs[0], op.inputs[-1]
        if isinstance(op, ops.Add | ops.AddNorm) and len(op.inputs) == 2:
            added = other if target is held else target
            hold(target)
            steps.append(Step("add", added))
        hold(op.output)
        match op:
            case ops.AddNorm() | ops.NormGroups():
                steps.append(Step("norm", weights.vectors[op.weight], op.eps))
            case ops.Scale():
                steps.append(Step("scale", number=weights.scalar(op.factor)))
            case ops.SoftCap():
                steps.append(Step("soft_cap", number=op.cap))
            case ops.Gate() if other is target:
                steps.append(Step("self_gate", activation=op.activation.name.lower()))
            case ops.Gate():
                steps.append(Step("gate", other, activation=op.activation.name.lower()))
    hold(None)
    return steps


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """See `Backend.add_norm`."""
    output = torch.empty_like(residual)
    steps = [] if update is None else [Step("add", update), Step("store", residual)]
    steps += [Step("norm", weight, eps), Step("store", output)]
    run_steps(residual, steps, residual.shape[1])
    return output


def norm_groups(x: Tensor, group_size: int, weight: Tensor, eps: float) -> Tensor:
    """See `ops.NormGroups`."""
    run_steps(x, [Step("norm", weight, eps), Step("store", x)], group_size)
    return x


def gate_by_itself(x: Tensor, activation: Activation) -> None:
    """Multiplies x by its own activation, in place."""
    run_steps(x, [Step("self_gate", activation=activation.name.lower()), Step("store", x)], None)


def run_steps(x: Tensor, steps: Sequence[Step], norm_size: int | None) -> None:
    """The steps' operands are tensors. Each norm is over runs of `norm_size` columns."""
    operands = [step.operand if isinstance(step.operand, Tensor) else x for step in steps]
    for each in (x, *operands):
        if not each.is_contiguous():
            raise ValueError(f"activations are updated in place, but have strides {each.stride()}")
    tokens, width = x.shape
    group_size = norm_size or _TILE_VALUES
    columns = padded(group_size)
    rows = max(_TILE_VALUES // columns, 1)
    if tokens:
        _chain[(-(-tokens * width // (rows * group_size)),)](
            x,
            tuple(operands),
            tuple(float(step.number) for step in steps),
            tokens,
            KINDS=tuple(step.kind for step in steps),
            ACTIVATIONS=tuple(step.activation for step in steps),
            REPEATS=tuple(width // each.shape[-1] for each in operands),
            WIDTH=width,
            GROUP_SIZE=group_size,
            ROWS=rows,
            COLUMNS=columns,
            **launch_order.options(),
            num_warps=min(rows * columns // (32 * _THREAD_VALUES), _MOST_WARPS),
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _chain(
    first: tl.tensor,
    operands: tl.tuple,
    numbers: tl.tuple,
    tokens: tl.tensor,
    KINDS: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile's row is one group of values. Each value of a gate serves `REPEATS` of the others."""
    group = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = group.to(tl.int64) * GROUP_SIZE + columns
    mask = (offsets < tokens.to(tl.int64) * WIDTH) & (columns < GROUP_SIZE)
    launch_order.follow(EARLY)
    held = tl.load(first + offsets, mask=mask, other=0.0)

    # Every load starts before the first store or barrier, so that they all wait together.
    loaded = ()
    for step in tl.static_range(len(KINDS)):
        if KINDS[step] == "gate" and REPEATS[step] % GROUP_SIZE == 0:
            first_offsets = group.to(tl.int64) * GROUP_SIZE
            is_group = first_offsets < tokens.to(tl.int64) * WIDTH
            given = tl.load(operands[step] + first_offsets // REPEATS[step], is_group, other=0.0)
        elif KINDS[step] == "add" or KINDS[step] == "gate":
            given = tl.load(operands[step] + offsets // REPEATS[step], mask=mask, other=0.0)
        elif KINDS[step] == "norm":
            weights = operands[step] + group % (WIDTH // GROUP_SIZE) * GROUP_SIZE + columns
            given = tl.load(weights, mask=columns < GROUP_SIZE, other=0.0)
        else:
            given = held
        loaded += (given,)  # type: ignore[assignment]

    for step in tl.static_range(len(KINDS)):
        x, given = held.to(tl.float32), loaded[step].to(tl.float32)
        if KINDS[step] == "add":
            x += given
        elif KINDS[step] == "scale":
            x *= numbers[step]
        elif KINDS[step] == "soft_cap":
            x = numbers[step] * _tanh(x / numbers[step])
        elif KINDS[step] == "gate":
            x = apply_glu(given, x, tl.constexpr(ACTIVATIONS[step]), 0, 0)
        elif KINDS[step] == "self_gate":
            x = apply_glu(x, x, tl.constexpr(ACTIVATIONS[step]), 0, 0)
        elif KINDS[step] == "norm":
            x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / GROUP_SIZE + numbers[step]) * given
        else:
            tl.store(operands[step] + offsets, held, mask=mask)
        held = x.to(held.dtype)


@triton.jit  # type: ignore[untyped-decorator]
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * apply_glu(2 * x, 1.0, "sigmoid", 0, 0) - 1
