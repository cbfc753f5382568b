"""What lies between a layer's matrix products, in one pass over memory each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.triton.layer import padded

_BLOCK_VALUES = 2048


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if not residual.is_contiguous():
        raise ValueError(f"the residual is updated in place, but has strides {residual.stride()}")
    tokens, width = residual.shape
    output = torch.empty_like(residual)
    columns = padded(width)
    rows = max(_BLOCK_VALUES // columns, 1)
    if tokens:
        _add_norm[(-(-tokens // rows),)](
            residual,
            # A stand-in and a flag, so that one compiled kernel serves the first layer too.
            *((residual, 0) if update is None else (update.contiguous(), 1)),
            weight,
            output,
            tokens,
            float(eps),
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8 if columns <= 4096 else 16,
            enable_fp_fusion=True,
        )
    return output


def gate(projected: Tensor) -> Tensor:
    """[gate, up] -> silu(gate) * up."""
    tokens, width = projected.shape[0], projected.shape[1] // 2
    output = projected.new_empty((tokens, width))
    columns = min(padded(width), _BLOCK_VALUES)
    rows = _BLOCK_VALUES // columns
    if tokens:
        _gate[-(-tokens // rows), -(-width // columns)](
            projected.contiguous(),
            output,
            tokens,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
            enable_fp_fusion=True,
        )
    return output


@triton.jit(do_not_specialize=["updated", "tokens"])  # type: ignore[untyped-decorator]
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    updated: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = token.to(tl.int64) * WIDTH + columns
    mask = (token < tokens) & (columns < WIDTH)
    given = tl.load(residual + offsets, mask=mask, other=0.0)
    update_mask = (token < tokens * updated) & (columns < WIDTH)
    added = tl.load(update + offsets, mask=update_mask, other=0.0)
    weights = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)

    # The norm is of the sum as it is stored.
    summed = (given.to(tl.float32) + added.to(tl.float32)).to(given.dtype)
    tl.store(residual + offsets, summed, mask=update_mask)
    x = summed.to(tl.float32)
    shrink = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    tl.store(output + offsets, (x * shrink * weights).to(given.dtype), mask=mask)


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _gate(
    projected: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (columns < WIDTH)
    first = token.to(tl.int64) * WIDTH
    gates = tl.load(projected + 2 * first + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(projected + 2 * first + WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    result = gates / (1 + tl.exp(-gates)) * up
    tl.store(output + first + columns, result.to(output.dtype.element_ty), mask=mask)
