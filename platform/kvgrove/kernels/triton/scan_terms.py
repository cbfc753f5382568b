"""What the two forms of a scan share: their arguments, and how a token's gates act."""

import math
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.triton.activations import apply_glu
from kvgrove.kernels.triton.layer import padded

MIN_DOT = 16  # the shortest side that tl.dot takes
NORM_EPS = tl.constexpr(ops.DeltaRule.EPS)


def head_constants(op: ops.Scan) -> dict[str, int]:
    return {
        "IS_DELTA_RULE": isinstance(op, ops.DeltaRule),
        "KEY_HEADS": op.key_heads,
        "HEADS": op.value_heads,
        "KEY_DIM": op.key_dim,
        "VALUE_DIM": op.value_dim,
        "KEY_COLUMNS": max(padded(op.key_dim), MIN_DOT),
    }


def gate_arguments(op: ops.Scan, vectors: Mapping[str, Tensor], gates: Tensor) -> dict[str, Any]:
    """For a kernel that calls `gate_terms`."""
    least_dt, most_dt = op.dt_limits if isinstance(op, ops.Mamba2) else (0.0, math.inf)
    return {
        "gates": gates,
        "a_log": vectors[op.a_log],
        "dt_bias": vectors[op.dt_bias],
        "least_dt": float(least_dt),
        "most_dt": float(most_dt),
    }


def skip_weight(op: ops.Scan, vectors: Mapping[str, Tensor]) -> Tensor | None:
    return vectors[op.skip] if isinstance(op, ops.Mamba2) else None


@triton.jit  # type: ignore[untyped-decorator]
def gate_terms(
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    least_dt: tl.tensor,
    most_dt: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    IS_DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the matrix's decay, and the strength of its update. See `ops.Scan`."""
    width: tl.constexpr = 2 * HEADS if IS_DELTA_RULE else HEADS
    given = gates + row * width + head
    a = tl.load(given + (width - HEADS)) + tl.load(dt_bias + head)
    dt = tl.minimum(tl.maximum(apply_glu(a, 1.0, "softplus", 0, 0), least_dt), most_dt)
    strength = dt
    if IS_DELTA_RULE:
        strength = apply_glu(tl.load(given), 1.0, "sigmoid", 0, 0)
    return -tl.exp(tl.load(a_log + head)) * dt, strength
