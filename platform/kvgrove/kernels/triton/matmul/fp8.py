"""Rounds the inputs of an FP8 matmul, as `kernels/fp8.py` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.formats import FP8, FP8_MAX
from kvgrove.kernels.fp8 import LEAST_PEAK
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.layer import padded

_TILE_VALUES = 2048
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_FP8_MAX = tl.constexpr(FP8_MAX)


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 [T, in], and each row's float32 scale."""
    rows, width = x.shape
    columns = padded(width)
    tile_rows = max(_TILE_VALUES // columns, 1)
    codes = x.new_empty((rows, width), dtype=FP8)
    scales = x.new_empty(rows, dtype=torch.float32)
    _round_inputs[(-(-rows // tile_rows),)](
        x.contiguous(),
        codes,
        scales,
        rows,
        width,
        ROWS=tile_rows,
        COLUMNS=columns,
        INTERPRETED=triton.knobs.runtime.interpret,
        **launch_order.options(),
        num_warps=4 if columns <= _TILE_VALUES else 8,
        enable_fp_fusion=True,
    )
    return codes, scales


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _round_inputs(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERPRETED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    launch_order.follow(EARLY)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offsets = row.to(tl.int64) * width + column
    mask = (row < rows) & (column < width)
    values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(values), 1), _LEAST_PEAK)[:, None]
    values *= tl.div_rn(tl.full(peak.shape, _FP8_MAX, tl.float32), peak)
    if INTERPRETED:  # its cast does not round to the nearest
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, 1 / 64) * (1.5 * 2**20)
        values = values + shift - shift
    tl.store(codes + offsets, values.to(tl.float8e4nv), mask=mask)
    tl.store(scales + row, peak / _FP8_MAX, mask=row < rows)
