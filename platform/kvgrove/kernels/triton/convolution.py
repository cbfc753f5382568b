"""The causal short convolution over a whole step, with its state read and written in place.

One kernel convolves the step's rows as if they were one sequence. That is right for all but each
sequence's first `taps - 1` rows, which a second kernel computes from the state. A step that only
decodes needs the second alone.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.state import RecurrentState
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.activations import apply_glu, glu_constants
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.state import UNSPECIALIZED, state_arguments, unit_offsets

_ROWS = 64
_COLUMNS = 128  # fewer than the threads, so that each loads its own weights
_WARPS = 8
_START_COLUMNS = 512
_START_WARPS = 4


def convolve(
    op: ops.Convolve, vectors: Mapping[str, Tensor], state: RecurrentState, x: Tensor
) -> Tensor:
    """See `ops.Convolve`."""
    x = x.contiguous()
    output = torch.empty_like(x)
    tokens, width = x.shape
    tensors = x, output, vectors[op.weight], None if op.bias is None else vectors[op.bias]
    constants = glu_constants(op.activation) | {"WIDTH": width, "TAPS": op.taps}
    if state.most_rows >= op.taps:
        _convolve_rows[-(-tokens // _ROWS) * -(-width // _COLUMNS),](
            *tensors,
            tokens,
            **constants,
            ROWS=_ROWS,
            COLUMNS=_COLUMNS,
            **launch_order.options(),
            num_warps=_WARPS,
            enable_fp_fusion=True,
        )
    _convolve_starts[-(-width // _START_COLUMNS), len(state.on_device.is_fresh)](
        *tensors,
        **state_arguments(state, op.layer),
        **constants,
        UNIT_COLUMNS=op.unit_columns,
        UNITS=_START_COLUMNS // op.unit_columns,
        **launch_order.options(),
        num_warps=_START_WARPS,
        num_stages=1,
        enable_fp_fusion=True,
    )
    return output


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _convolve_rows(
    x: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    GLU_KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    parts: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) // parts * ROWS
    row = tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_width = columns < WIDTH
    mask = (first + row >= TAPS - 1) & (first + row < tokens) & in_width
    origin, cells = first.to(tl.int64) * WIDTH, row * WIDTH + columns
    launch_order.follow(EARLY)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        given = tl.load(x + origin + cells + (tap + 1 - TAPS) * WIDTH, mask=mask, other=0.0)
        weights = tl.load(weight + tap * WIDTH + columns, mask=in_width, other=0.0)
        total += given.to(tl.float32) * weights
    if bias is not None:
        total += tl.load(bias + columns, mask=in_width, other=0.0)
    result = apply_glu(total, 1.0, GLU_KIND, ALPHA, LIMIT)
    tl.store(output + origin + cells, result.to(output.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)  # type: ignore[untyped-decorator]
def _convolve_starts(
    x: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    query_starts: tl.tensor,
    is_fresh: tl.tensor,
    commit_stops: tl.tensor,
    tables: tl.tensor,
    save_starts: tl.tensor,
    save_stops: tl.tensor,
    save_tables: tl.tensor,
    memory: tl.tensor,
    page_stride: tl.tensor,
    table_pages: tl.tensor,
    first_unit: tl.tensor,
    units_per_page: tl.tensor,
    GLU_KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    UNIT_COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Rows count from the sequence's first in this step. Those below 0 are in the state."""
    sequence = tl.program_id(1)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    first_save, end_save = tl.load(save_starts + sequence), tl.load(save_starts + sequence + 1)
    oldest = (1 - TAPS) * (1 - tl.load(is_fresh + sequence))  # the first row that is stored
    commit_rows = tl.load(commit_stops + sequence) - start
    units = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None]
    within = tl.arange(0, UNIT_COLUMNS)[None, :]
    columns = units * UNIT_COLUMNS + within
    in_width = columns < WIDTH
    inputs = x + start.to(tl.int64) * WIDTH + columns
    outputs = output + start.to(tl.int64) * WIDTH + columns

    unit = first_unit + tl.minimum(units, WIDTH // UNIT_COLUMNS - 1)
    unit_values: tl.constexpr = (TAPS - 1) * UNIT_COLUMNS
    row_zero = memory + unit_values + within  # just past the state's last row
    table = tables + sequence * table_pages
    own = row_zero + unit_offsets(table, unit, units_per_page, page_stride, unit_values)
    launch_order.follow(EARLY)
    if count == 0:
        return
    kept = ()
    for back in tl.static_range(1, TAPS):
        given = _load_row(inputs, own, commit_rows - back, in_width, oldest, WIDTH)
        kept += (given,)  # type: ignore[assignment]

    for row in dynamic_range(count * 0, tl.minimum(count, TAPS - 1), 1):
        total = tl.full([UNITS, UNIT_COLUMNS], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            given = _load_row(inputs, own, row + (tap + 1 - TAPS), in_width, oldest, WIDTH)
            total += given * tl.load(weight + tap * WIDTH + columns, mask=in_width, other=0.0)
        if bias is not None:
            total += tl.load(bias + columns, mask=in_width, other=0.0)
        result = apply_glu(total, 1.0, GLU_KIND, ALPHA, LIMIT)
        tl.store(outputs + row * WIDTH, result.to(output.dtype.element_ty), mask=in_width)

    for save in dynamic_range(first_save, end_save, 1):
        save_rows = tl.load(save_stops + save) - start
        save_table = save_tables + save * table_pages
        saved = row_zero + unit_offsets(save_table, unit, units_per_page, page_stride, unit_values)
        for back in tl.static_range(1, TAPS):
            given = _load_row(inputs, own, save_rows - back, in_width, oldest, WIDTH)
            tl.store(saved - back * UNIT_COLUMNS, given, mask=in_width)
    tl.debug_barrier()  # every thread has read the old state
    for back in tl.static_range(1, TAPS):
        tl.store(own - back * UNIT_COLUMNS, kept[back - 1], mask=in_width)


@triton.jit  # type: ignore[untyped-decorator]
def _load_row(
    inputs: tl.tensor,
    state: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    oldest: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """In float32. Both pointers are to row 0, and have the shape [units, a unit's columns]."""
    rows = row + tl.full([1, 1], 0, tl.int64)
    new = tl.load(inputs + rows * WIDTH, mask=mask & (rows >= 0), other=0.0)
    is_stored = mask & (rows < 0) & (rows >= oldest)
    return new.to(tl.float32) + tl.load(state + rows * state.shape[1], mask=is_stored, other=0.0)
