"""The gated delta rule and Mamba-2's scan over a whole step, with their state in place.

A sequence with a few rows goes token by token: a program reads some columns of one head's matrix
into registers, and writes them back once. A longer sequence goes through `chunked_scan.py`.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.state import RecurrentState
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.chunked_scan import scan_in_chunks
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.scan_terms import (
    NORM_EPS,
    gate_arguments,
    gate_terms,
    head_constants,
    skip_weight,
)
from kvgrove.kernels.triton.state import (
    UNSPECIALIZED,
    run_stop,
    state_arguments,
    unit_offsets,
)

LEAST_CHUNKED_ROWS = 8
_VALUE_COLUMNS = 32
_WARPS = 4


def scan(
    op: ops.Scan, vectors: Mapping[str, Tensor], state: RecurrentState, qkv: Tensor, gates: Tensor
) -> Tensor:
    """See `ops.Scan`."""
    qkv, gates = qkv.contiguous(), gates.float().contiguous()
    output = qkv.new_empty(len(qkv), op.output.width)
    if state.most_rows >= LEAST_CHUNKED_ROWS:
        scan_in_chunks(op, vectors, state, qkv, gates, output, LEAST_CHUNKED_ROWS)
    parts = -(-op.value_dim // _VALUE_COLUMNS)
    _scan_tokens[parts, op.value_heads, len(state.on_device.is_fresh)](
        qkv,
        output,
        skip_weight(op, vectors),
        **gate_arguments(op, vectors, gates),
        **state_arguments(state, op.layer),
        **head_constants(op),
        VALUE_COLUMNS=_VALUE_COLUMNS,
        LEAST_CHUNKED_ROWS=LEAST_CHUNKED_ROWS,
        **launch_order.options(),
        num_warps=_WARPS,
        num_stages=1,
        enable_fp_fusion=True,
    )
    return output


@triton.jit(do_not_specialize=UNSPECIALIZED)  # type: ignore[untyped-decorator]
def _scan_tokens(
    qkv: tl.tensor,
    output: tl.tensor,
    skip: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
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
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    LEAST_CHUNKED_ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # All that describes the sequence is asked for before the branch, so it arrives together.
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    first_save, commit = tl.load(save_starts + sequence), tl.load(save_starts + sequence + 1)
    commit_stop = tl.load(commit_stops + sequence)
    stored_keys = KEY_DIM * (1 - tl.load(is_fresh + sequence))
    unit, table = first_unit + head, tables + sequence * table_pages
    own = unit_offsets(table, unit, units_per_page, page_stride, KEY_DIM * VALUE_DIM)
    launch_order.follow(EARLY)
    if (end == start) | (end - start >= LEAST_CHUNKED_ROWS):
        return

    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    key_index = tl.arange(0, KEY_COLUMNS)
    value_index = tl.program_id(0) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)
    is_key, is_value = key_index < KEY_DIM, value_index < VALUE_DIM
    query_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_index
    value_columns = head * VALUE_DIM + value_index
    cells = memory + key_index[:, None] * VALUE_DIM + value_index[None, :]
    is_stored = (key_index < stored_keys)[:, None] & is_value[None, :]
    matrix = tl.load(cells + own, mask=is_stored, other=0.0)

    for run in dynamic_range(first_save, commit + 2, 1):
        stop = run_stop(run, commit, save_stops, commit_stop, end)
        for token in dynamic_range(start, stop, 1):
            row = token.to(tl.int64)
            given = qkv + row * (2 * key_width + HEADS * VALUE_DIM)
            query = tl.load(given + query_columns, mask=is_key, other=0.0).to(tl.float32)
            key = tl.load(given + key_width + query_columns, mask=is_key, other=0.0).to(tl.float32)
            value = tl.load(given + 2 * key_width + value_columns, mask=is_value, other=0.0)
            value = value.to(tl.float32)
            log_decay, strength = gate_terms(
                gates, a_log, dt_bias, least_dt, most_dt, row, head, IS_DELTA_RULE, HEADS
            )
            matrix *= tl.exp(log_decay)
            if IS_DELTA_RULE:
                query *= tl.rsqrt((tl.sum(query * query) + NORM_EPS) * KEY_DIM)
                key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
                value -= tl.sum(matrix * key[:, None], 0)
            matrix += key[:, None] * (strength * value)[None, :]
            result = tl.sum(matrix * query[:, None], 0)
            if skip is not None:
                result += tl.load(skip + head) * value
            results = output + row * (HEADS * VALUE_DIM) + value_columns
            tl.store(results, result.to(output.dtype.element_ty), mask=is_value)
        start = stop
        if run <= commit:
            target = own
            if run < commit:
                saved = save_tables + run * table_pages
                target = unit_offsets(saved, unit, units_per_page, page_stride, KEY_DIM * VALUE_DIM)
            tl.store(cells + target, matrix, mask=is_key[:, None] & is_value[None, :])
