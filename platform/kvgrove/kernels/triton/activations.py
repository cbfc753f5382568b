"""Activation functions, and the passes over memory that follow a matmul."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.ops import GLU, ClampedSwiGLU
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.layer import padded

_BLOCK_VALUES = 2048


def glu_constants(glu: GLU | None) -> dict[str, str | float]:
    """The compile-time arguments of a kernel that calls `apply_glu`."""
    if isinstance(glu, ClampedSwiGLU):
        return {"GLU_KIND": "clamped_swiglu", "ALPHA": glu.alpha, "LIMIT": glu.limit}
    return {"GLU_KIND": glu.name.lower() if glu else "none", "ALPHA": 0.0, "LIMIT": 0.0}


def gate(projected: Tensor, glu: GLU) -> Tensor:
    """[gate, up] -> glu(gate, up)."""
    tokens, width = projected.shape[0], projected.shape[1] // 2
    output = projected.new_empty((tokens, width))
    columns = min(padded(width), _BLOCK_VALUES)
    rows = _BLOCK_VALUES // columns
    if tokens:
        _gate[-(-tokens // rows), -(-width // columns)](
            projected.contiguous(),
            output,
            tokens,
            **glu_constants(glu),
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            **launch_order.options(),
            num_warps=8,
            enable_fp_fusion=True,
        )
    return output


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _gate(
    projected: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    GLU_KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (columns < WIDTH)
    first = token.to(tl.int64) * WIDTH
    launch_order.follow(EARLY)
    gates = tl.load(projected + 2 * first + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(projected + 2 * first + WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    result = apply_glu(gates, up, GLU_KIND, ALPHA, LIMIT)
    tl.store(output + first + columns, result.to(output.dtype.element_ty), mask=mask)


@triton.jit  # type: ignore[untyped-decorator]
def apply_glu(
    gates: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """`functions.apply_glu` in float32."""
    if KIND == "silu":
        activated = gates * _sigmoid(gates)
    elif KIND == "gelu":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and the first factor is 2 sqrt(2 / pi).
        activated = gates * _sigmoid(1.5957691216 * (gates + 0.044715 * gates * gates * gates))
    elif KIND == "sigmoid":
        activated = _sigmoid(gates)
    elif KIND == "softplus":
        activated = tl.maximum(gates, 0.0) + tl.log(1 + tl.exp(-tl.abs(gates)))
    elif KIND == "relu":
        activated = tl.maximum(gates, 0.0)
    elif KIND == "identity":
        activated = gates
    else:
        tl.static_assert(KIND == "clamped_swiglu")
        gates = tl.minimum(gates, LIMIT)
        activated = gates * _sigmoid(ALPHA * gates)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
    return activated * up


@triton.jit  # type: ignore[untyped-decorator]
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))  # the interpreter warns of an overflow
