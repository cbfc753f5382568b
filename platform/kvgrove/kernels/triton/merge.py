"""The kernel that merges the parts of a token's attention by log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.layer import padded
from kvgrove.kernels.triton.work_list import WorkList

_MAX_PROGRAMS = 512  # about what a GPU runs at once, so that idle programs cost little
_BLOCK_FLOATS = 4096
_FEW_PARTS = 4


def merge(parts: Tensor, log_totals: Tensor, output: Tensor, work: WorkList, tokens: int) -> None:
    """Fill the rows of `output` [T, H, D] of the tokens that have parts: at most `tokens`."""
    _, heads, head_dim = output.shape
    dims = padded(head_dim)
    _merge[(min(tokens * heads, _MAX_PROGRAMS),)](
        parts,
        log_totals,
        output,
        work.merges,
        work.part_starts,
        HEADS=heads,
        HEAD_DIM=head_dim,
        MANY_PARTS=min(_BLOCK_FLOATS // dims, 32),
        FEW_PARTS=_FEW_PARTS,
        DIMS=dims,
        **launch_order.options(),
        num_warps=4,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["merges", "part_starts"])  # type: ignore[untyped-decorator]
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    merges: tl.tensor,
    part_starts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MANY_PARTS: tl.constexpr,
    FEW_PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Few tokens have many parts each, and many tokens have few. A block is shaped to match."""
    tensors = parts, log_totals, output, merges, part_starts
    tokens = tl.load(merges)
    if tokens * HEADS <= tl.num_programs(0):
        _merge_blocks(tensors, tokens, HEADS, HEAD_DIM, MANY_PARTS, 1, DIMS, EARLY)
    else:
        ROWS: tl.constexpr = MANY_PARTS // FEW_PARTS
        _merge_blocks(tensors, tokens, HEADS, HEAD_DIM, FEW_PARTS, ROWS, DIMS, EARLY)
    if tl.program_id(0) == 0:  # even with nothing to merge, this ends after attention
        launch_order.follow(EARLY)


@triton.jit  # type: ignore[untyped-decorator]
def _merge_blocks(
    tensors: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A block is [PARTS, ROWS, DIMS]: some parts of some heads of one token."""
    parts, log_totals, output, merges, part_starts = tensors
    BLOCKS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    for index in dynamic_range(tl.program_id(0), tokens * BLOCKS, tl.num_programs(0)):
        token = tl.load(merges + 1 + index // BLOCKS)
        start = tl.load(part_starts + token)
        end = tl.load(part_starts + token + 1)
        # Spare rows repeat the last head.
        head = tl.minimum(index % BLOCKS * ROWS + tl.arange(0, ROWS), HEADS - 1)[None, :, None]
        dims = tl.arange(0, DIMS)[None, None, :]
        in_head = dims < HEAD_DIM
        launch_order.follow(EARLY)

        # Every PARTS-th part is merged first, so that threads do not communicate in the loop.
        peak = tl.full([PARTS, ROWS, 1], -3e38, tl.float32)
        total = tl.full([PARTS, ROWS, 1], 0.0, tl.float32)
        weighted = tl.full([PARTS, ROWS, DIMS], 0.0, tl.float32)
        for first in dynamic_range(start, end, PARTS):
            part = first + tl.arange(0, PARTS)[:, None, None]
            part_head = part.to(tl.int64) * HEADS + head
            log_total = tl.load(log_totals + part_head, mask=part < end, other=float("-inf"))
            results = tl.load(parts + part_head * HEAD_DIM + dims, (part < end) & in_head, 0.0)
            new_peak = tl.maximum(peak, log_total)
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(log_total - new_peak)
            total = total * decay + weights
            weighted = weighted * decay + results * weights
            peak = new_peak

        decay = tl.exp2(peak - tl.max(peak, 0, keep_dims=True))
        result = tl.sum(weighted * decay, 0, keep_dims=True)
        result /= tl.sum(total * decay, 0, keep_dims=True)
        target = output + (token.to(tl.int64) * HEADS + head) * HEAD_DIM + dims
        tl.store(target, result.to(output.dtype.element_ty), mask=in_head)
