"""The gated delta rule and Mamba-2's scan over a whole step, with their state in place.

A program keeps some columns of one head's matrix in registers and walks along one sequence. A
sequence with a few rows goes token by token. A longer one goes in chunks, on the tensor cores.
"""

import math
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.state import RecurrentState
from kvgrove.kernels.triton.activations import apply_glu
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.layer import padded
from kvgrove.kernels.triton.state import UNSPECIALIZED, most_rows, state_arguments, unit_offsets

LEAST_CHUNKED_ROWS = 8
_CHUNK_LEVELS = 4  # a chunk is 2 ** this many tokens. Longer ones spill registers
_VALUE_COLUMNS = 32
_MIN_DOT = 16  # the shortest side that tl.dot takes


def scan(
    op: ops.Scan, vectors: Mapping[str, Tensor], state: RecurrentState, qkv: Tensor, gates: Tensor
) -> Tensor:
    """See `ops.Scan`."""
    qkv, gates = qkv.contiguous(), gates.float().contiguous()
    output = qkv.new_empty(len(qkv), op.output.width)
    skip, dt_limits = None, (0.0, math.inf)
    if isinstance(op, ops.Mamba2):
        skip, dt_limits = vectors[op.skip], op.dt_limits
    grid = (len(state.on_device.is_fresh), op.value_heads, -(-op.value_dim // _VALUE_COLUMNS))
    has_chunks = most_rows(state, len(qkv)) >= LEAST_CHUNKED_ROWS
    for levels in (0, _CHUNK_LEVELS) if has_chunks else (0,):
        _scan[grid](
            qkv,
            gates,
            output,
            vectors[op.a_log],
            vectors[op.dt_bias],
            skip,
            *dt_limits,
            **state_arguments(state, op.layer),
            IS_DELTA_RULE=isinstance(op, ops.DeltaRule),
            EPS=ops.DeltaRule.EPS,
            KEY_HEADS=op.key_heads,
            HEADS=op.value_heads,
            KEY_DIM=op.key_dim,
            VALUE_DIM=op.value_dim,
            KEY_COLUMNS=max(padded(op.key_dim), _MIN_DOT),
            VALUE_COLUMNS=_VALUE_COLUMNS,
            LEVELS=levels,
            LEAST_CHUNKED_ROWS=LEAST_CHUNKED_ROWS,
            PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32",
            num_warps=8 if levels else 4,
            num_stages=1,
            enable_fp_fusion=True,
        )
    return output


@triton.jit(do_not_specialize=UNSPECIALIZED)  # type: ignore[untyped-decorator]
def _scan(
    qkv: tl.tensor,
    gates: tl.tensor,
    output: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    least_dt: tl.tensor,
    most_dt: tl.tensor,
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
    IS_DELTA_RULE: tl.constexpr,
    EPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
    LEAST_CHUNKED_ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """With 0 `LEVELS` it takes the step's short sequences, and otherwise the long ones."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if (end - start >= LEAST_CHUNKED_ROWS) != (LEVELS > 0):
        return

    chunk_rows: tl.constexpr = 1 << LEVELS
    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    qkv_width: tl.constexpr = 2 * key_width + HEADS * VALUE_DIM
    gate_width: tl.constexpr = 2 * HEADS if IS_DELTA_RULE else HEADS
    key_index = tl.arange(0, KEY_COLUMNS)
    value_index = tl.program_id(2) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)[None, :]
    query_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_index[None, :]
    value_columns = head * VALUE_DIM + value_index
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)

    unit, table = first_unit + head, tables + sequence * table_pages
    cells = memory + key_index[:, None] * VALUE_DIM + value_index
    is_cell = (key_index[:, None] < KEY_DIM) & (value_index < VALUE_DIM)
    own = unit_offsets(table, unit, units_per_page, page_stride, KEY_DIM * VALUE_DIM)
    stored_keys = KEY_DIM * (1 - tl.load(is_fresh + sequence))
    matrix = tl.load(cells + own, mask=is_cell & (key_index[:, None] < stored_keys), other=0.0)

    # The rows go in runs: one up to each save, one up to the commit, and then the draft.
    first_save, commit = tl.load(save_starts + sequence), tl.load(save_starts + sequence + 1)
    for run in dynamic_range(first_save, commit + 2, 1):
        stop = end
        if run < commit:
            stop = tl.load(save_stops + run)
        if run == commit:
            stop = tl.load(commit_stops + sequence)
        for first in dynamic_range(start, stop, chunk_rows):
            row = (first + tl.arange(0, chunk_rows)[:, None]).to(tl.int64)
            is_row = row < stop
            is_key = is_row & (key_index[None, :] < KEY_DIM)
            is_value = is_row & (value_index < VALUE_DIM)
            given, given_gates = qkv + row * qkv_width, gates + row * gate_width + head
            queries = tl.load(given + query_columns, mask=is_key, other=0.0).to(tl.float32)
            keys = tl.load(given + key_width + query_columns, mask=is_key, other=0.0).to(tl.float32)
            values = tl.load(given + 2 * key_width + value_columns, mask=is_value, other=0.0)
            values = values.to(tl.float32)
            a = tl.load(given_gates + (gate_width - HEADS), mask=is_row, other=0.0)
            dt = tl.minimum(
                tl.maximum(apply_glu(a + bias, 1.0, "softplus", 0, 0), least_dt), most_dt
            )
            # A row past the stop has a key of zeros and no decay, so it leaves the matrix alone.
            log_decays = tl.where(is_row, rate * dt, 0.0)
            strengths = dt
            if IS_DELTA_RULE:
                b = tl.load(given_gates, mask=is_row, other=0.0)
                strengths = apply_glu(b, 1.0, "sigmoid", 0, 0)
                queries *= tl.rsqrt((tl.sum(queries * queries, 1)[:, None] + EPS) * KEY_DIM)
                keys *= tl.rsqrt(tl.sum(keys * keys, 1)[:, None] + EPS)
            terms = matrix, queries, keys, values, strengths, log_decays
            if LEVELS == 0:
                result, matrix = _recurrent_form(*terms, IS_DELTA_RULE)
            else:
                result, matrix = _chunked_form(*terms, IS_DELTA_RULE, LEVELS, PRECISION)
            if skip is not None:
                result += tl.load(skip + head) * values
            results = output + row * (HEADS * VALUE_DIM) + value_columns
            tl.store(results, result.to(output.dtype.element_ty), mask=is_value)
        start = stop
        if run < commit:
            save_table = save_tables + run * table_pages
            saved = unit_offsets(save_table, unit, units_per_page, page_stride, KEY_DIM * VALUE_DIM)
            tl.store(cells + saved, matrix, mask=is_cell)
        if run == commit:
            tl.store(cells + own, matrix, mask=is_cell)


@triton.jit  # type: ignore[untyped-decorator]
def _recurrent_form(
    matrix: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    IS_DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One token's output [1, value columns], and the matrix after it."""
    matrix *= tl.exp(log_decay)
    if IS_DELTA_RULE:
        value -= tl.sum(tl.trans(key) * matrix, 0)[None, :]
    matrix += tl.trans(key) * (strength * value)
    return tl.sum(tl.trans(query) * matrix, 0)[None, :], matrix


@triton.jit  # type: ignore[untyped-decorator]
def _chunked_form(
    matrix: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    strengths: tl.tensor,
    log_decays: tl.tensor,
    IS_DELTA_RULE: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's outputs, and the matrix after it. `kernels/recurrence.py` has the same steps."""
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    after_j = tl.where(i > j, log_decays, 0.0)
    decays = tl.where(i >= j, tl.exp(tl.cumsum(after_j, 0)), 0.0)
    from_start, to_end = tl.exp(tl.cumsum(log_decays, 0)), tl.exp(tl.sum(after_j, 0))[:, None]
    updates = strengths * values
    if IS_DELTA_RULE:
        updates -= strengths * from_start * tl.dot(keys, matrix, input_precision=PRECISION)
        overlaps = strengths * decays * tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
        inverse = _invert(tl.where(i > j, overlaps, 0.0), LEVELS, PRECISION)
        updates = tl.dot(inverse, updates, input_precision=PRECISION)
    result = from_start * tl.dot(queries, matrix, input_precision=PRECISION)
    scores = decays * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    result = tl.dot(scores, updates, result, input_precision=PRECISION)
    matrix *= tl.exp(tl.sum(log_decays))
    return result, tl.dot(tl.trans(keys), to_end * updates, matrix, input_precision=PRECISION)


@triton.jit  # type: ignore[untyped-decorator]
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + a strictly lower triangular matrix.

    Each level joins the inverses of neighbouring diagonal blocks. A power series would need as
    many matmuls, and its terms grow huge where a prompt repeats a token.
    """
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0)
        left = tl.dot(inverse, between, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse
