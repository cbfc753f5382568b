"""A scan over long sequences, in chunks of tokens and on the tensor cores.

`_prepare_chunks` computes all that does not depend on the state, for every chunk at once.
`_scan_chunks` then carries each head's matrix S along a sequence, in float32. With a chunk's raw
queries Q, keys K and values V as rows, it does:

    U = inverse (V - key_factors K S)       for the delta rule. For Mamba-2, U = V
    output = query_factors Q S + scores U
    S = decay S + K^T (update_factors U)

A save or a commit cuts a chunk into runs. The scan goes over such a chunk once for each run, with
zeros in the other rows. Only the factors depend on the cuts: a diagonal block of a triangular
matrix's inverse is the inverse of that block.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.state import RecurrentState
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.device import count_processors, dynamic_range, has_ample_shared_memory
from kvgrove.kernels.triton.scan_terms import (
    NORM_EPS,
    gate_arguments,
    gate_terms,
    head_constants,
    skip_weight,
)
from kvgrove.kernels.triton.state import (
    UNSPECIALIZED,
    find_tile,
    run_stop,
    state_arguments,
    unit_offsets,
)

_WHOLE_SEQUENCE = tl.constexpr(2**30)  # rows of a tile
# A stronger decay leaves as little of the matrix, and would cost a running sum its last digits.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)
_SCANNING_PROGRAMS = 2  # for each multiprocessor


class _Tiling(NamedTuple):
    operands: torch.dtype  # of the matmuls
    levels: int  # a chunk is 2 ** levels tokens
    value_columns: int
    warps: int
    stages: int
    preparing_registers: int = 168  # so that three programs fit a multiprocessor


def _tiling(op: ops.Scan, dtype: torch.dtype) -> _Tiling:
    """A state can overflow float16, so that type multiplies as TF32."""
    if dtype != torch.bfloat16 or op.key_dim > 128:
        return _Tiling(
            torch.float32, 4, value_columns=32, warps=8, stages=1, preparing_registers=255
        )
    stages = 3 if has_ample_shared_memory() else 1
    return _Tiling(dtype, levels=6, value_columns=64, warps=4, stages=stages)


def scan_in_chunks(
    op: ops.Scan,
    vectors: Mapping[str, Tensor],
    state: RecurrentState,
    qkv: Tensor,
    gates: Tensor,
    output: Tensor,
    least_rows: int,
) -> None:
    """Writes the output and the state of each sequence that has at least `least_rows`."""
    batch, tiling = state.on_device, _tiling(op, qkv.dtype)
    tokens, heads, sequences = len(qkv), op.value_heads, len(batch.is_fresh)
    chunk_rows = 1 << tiling.levels
    scores = qkv.new_empty((heads, tokens, chunk_rows), dtype=tiling.operands)
    shared = head_constants(op) | {
        "qkv": qkv,
        "scores": scores,
        "inverses": torch.empty_like(scores) if isinstance(op, ops.DeltaRule) else None,
        "factors": gates.new_empty((tokens // chunk_rows + sequences, heads, 4, chunk_rows)),
        "tokens": tokens,
        "sequences": sequences,
        "LEAST_ROWS": least_rows,
        "LEVELS": tiling.levels,
        "PRECISION": "ieee" if qkv.dtype == torch.float32 else "tf32",
        "enable_fp_fusion": True,
    }
    # The grids follow from shapes alone, as a CUDA graph needs.
    most_sequences = min(sequences, -(-tokens // least_rows))
    _prepare_chunks[heads, tokens // chunk_rows + most_sequences](
        **gate_arguments(op, vectors, gates),
        query_starts=batch.query_starts,
        commit_stops=batch.commit_stops,
        save_starts=batch.save_starts,
        save_stops=batch.save_stops,
        **shared,
        **launch_order.options(),
        num_warps=4,
        maxnreg=tiling.preparing_registers,
        num_stages=1,
    )
    parts = -(-op.value_dim // tiling.value_columns)
    lanes = -(-_SCANNING_PROGRAMS * count_processors(qkv.device) // (parts * heads))
    _scan_chunks[parts, heads, min(most_sequences, lanes)](
        output=output,
        skip=skip_weight(op, vectors),
        **state_arguments(state, op.layer),
        **shared,
        VALUE_COLUMNS=tiling.value_columns,
        STAGES=tiling.stages,
        **launch_order.options(),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=[*UNSPECIALIZED, "tokens", "sequences"]
)
def _prepare_chunks(
    qkv: tl.tensor,
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    least_dt: tl.tensor,
    most_dt: tl.tensor,
    query_starts: tl.tensor,
    commit_stops: tl.tensor,
    save_starts: tl.tensor,
    save_stops: tl.tensor,
    IS_DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    LEAST_ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """In its matrices, [i, j] is how the chunk's token j acts on its token i."""
    chunk_rows: tl.constexpr = 1 << LEVELS
    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    operands: tl.constexpr = scores.dtype.element_ty
    head = tl.program_id(0)
    sequence, chunk = find_tile(query_starts, sequences, tl.program_id(1), LEAST_ROWS, chunk_rows)
    launch_order.follow(EARLY)
    if sequence == sequences:
        return
    first = tl.load(query_starts + sequence) + chunk * chunk_rows
    end = tl.load(query_starts + sequence + 1)
    first_save, commit = tl.load(save_starts + sequence), tl.load(save_starts + sequence + 1)
    commit_stop = tl.load(commit_stops + sequence)
    offsets, key_index = tl.arange(0, chunk_rows), tl.arange(0, KEY_COLUMNS)[None, :]
    i, j = offsets[:, None], offsets[None, :]
    rows = first + offsets
    is_row = rows < end
    given = qkv + rows[:, None].to(tl.int64) * (2 * key_width + HEADS * VALUE_DIM)
    given += head // (HEADS // KEY_HEADS) * KEY_DIM + key_index
    is_key = is_row[:, None] & (key_index < KEY_DIM)
    queries = tl.load(given, mask=is_key, other=0.0).to(operands)
    keys = tl.load(given + key_width, mask=is_key, other=0.0).to(operands)
    gate_rows = tl.minimum(rows, end - 1).to(tl.int64)
    log_decays, strengths = gate_terms(
        gates, a_log, dt_bias, least_dt, most_dt, gate_rows, head, IS_DELTA_RULE, HEADS
    )

    # The logarithm of the decay from the chunk's start: to each row, and to its run's two ends.
    log_decays = tl.where(is_row, tl.maximum(log_decays, _LEAST_LOG_DECAY), 0.0)
    at_row = tl.cumsum(log_decays, 0)
    at_start = tl.full([chunk_rows], 0.0, tl.float32)
    at_stop = at_start + tl.sum(log_decays)
    for run in dynamic_range(first_save, commit + 1, 1):
        stop = run_stop(run, commit, save_stops, commit_stop, end)
        if (first < stop) & (stop < first + chunk_rows):
            at_cut = tl.sum(tl.where(rows < stop, log_decays, 0.0))
            at_start = tl.where(rows >= stop, at_cut, at_start)
            at_stop = tl.where(rows < stop, tl.maximum(at_stop, at_cut), at_stop)

    own_factors = _factors_of(factors, first, sequence, head, HEADS, chunk_rows) + offsets
    query_factors = tl.exp(at_row - at_start)
    products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    if IS_DELTA_RULE:
        query_squares = tl.dot(queries, tl.trans(queries), input_precision=PRECISION)
        query_scales = tl.sum(tl.where(i == j, query_squares, 0.0), 1)
        query_scales = tl.rsqrt((query_scales + NORM_EPS) * KEY_DIM)
        overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
        update_scales = tl.rsqrt(tl.sum(tl.where(i == j, overlaps, 0.0), 1) + NORM_EPS)
        tl.store(own_factors + chunk_rows, query_factors * update_scales)
        query_factors *= query_scales
        products *= query_scales[:, None]
    else:
        update_scales = strengths
    tl.store(own_factors, query_factors)
    tl.store(own_factors + 2 * chunk_rows, tl.exp(at_stop - at_row) * update_scales)
    tl.store(own_factors + 3 * chunk_rows, tl.exp(at_stop - at_start))

    decays = tl.exp(tl.where(j <= i, at_row[:, None] - at_row[None, :], -float("inf")))
    decays *= update_scales[None, :]
    cells = (head.to(tl.int64) * tokens + rows[:, None]) * chunk_rows + j
    tl.store(scores + cells, (products * decays).to(operands), mask=is_row[:, None])
    if IS_DELTA_RULE:
        overlaps = overlaps * decays * (strengths * update_scales)[:, None]
        inverse = _invert(tl.where(j < i, overlaps, 0.0), LEVELS, PRECISION)
        inverse *= strengths[None, :]
        tl.store(inverses + cells, inverse.to(operands), mask=is_row[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def _factors_of(
    factors: tl.tensor,
    first_row: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
) -> tl.tensor:
    """A chunk's [4, rows]: the factors of queries, keys and updates, and the decay of each run."""
    return factors + ((first_row // CHUNK_ROWS + sequence) * HEADS + head) * (4 * CHUNK_ROWS)


@triton.jit  # type: ignore[untyped-decorator]
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + a strictly lower triangular matrix.

    Each level joins the inverses of neighbouring diagonal blocks. A power series would need as
    many matmuls, and its terms grow huge where a prompt repeats a token. These stay near 1 or
    below, so float16 holds them as well as TF32 does.
    """
    operands: tl.constexpr = tl.float32 if PRECISION == "ieee" else tl.float16
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    negated = (-lower).to(operands)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks = inverse.to(operands)
        left = tl.dot(blocks, negated, input_precision=PRECISION)
        left = tl.where((i ^ j) >> level == 1, left, 0.0)
        inverse = tl.dot(left.to(operands), blocks, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=[*UNSPECIALIZED, "tokens", "sequences"]
)
def _scan_chunks(
    qkv: tl.tensor,
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    output: tl.tensor,
    skip: tl.tensor,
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
    LEAST_ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It holds S, U and the output transposed: a left operand can stay in registers."""
    chunk_rows: tl.constexpr = 1 << LEVELS
    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    operands: tl.constexpr = scores.dtype.element_ty
    head, index = tl.program_id(1), tl.program_id(2)
    offsets, key_index = tl.arange(0, chunk_rows), tl.arange(0, KEY_COLUMNS)[None, :]
    value_index = tl.program_id(0) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)
    query_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_index
    value_columns = head * VALUE_DIM + value_index[None, :]
    is_value = value_index[:, None] < VALUE_DIM
    head_rows, unit = head.to(tl.int64) * tokens, first_unit + head

    sequence, _ = find_tile(query_starts, sequences, index, LEAST_ROWS, _WHOLE_SEQUENCE)
    launch_order.follow(EARLY)
    while sequence < sequences:
        origin, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        first_save, commit = tl.load(save_starts + sequence), tl.load(save_starts + sequence + 1)
        commit_stop = tl.load(commit_stops + sequence)
        table = tables + sequence * table_pages
        own = unit_offsets(table, unit, units_per_page, page_stride, KEY_DIM * VALUE_DIM)
        is_stored = (key_index < KEY_DIM * (1 - tl.load(is_fresh + sequence))) & is_value
        cells = key_index * VALUE_DIM + value_index[:, None]
        matrix = tl.load(memory + own + cells, mask=is_stored, other=0.0)

        start = origin
        for run in dynamic_range(first_save, commit + 2, 1):
            stop = run_stop(run, commit, save_stops, commit_stop, end)
            first_chunk = tl.where(start < stop, start - (start - origin) % chunk_rows, stop)
            for first in dynamic_range(first_chunk, stop, chunk_rows, num_stages=STAGES):
                is_row = (first + offsets >= start) & (first + offsets < stop)
                width: tl.constexpr = 2 * key_width + HEADS * VALUE_DIM
                given = qkv + first.to(tl.int64) * width
                is_key = is_row[:, None] & (key_index < KEY_DIM)
                key_cells = offsets[:, None] * width + query_columns
                queries = tl.load(given + key_cells, mask=is_key, other=0.0).to(operands)
                keys = tl.load(given + key_width + key_cells, mask=is_key, other=0.0).to(operands)
                value_cells = offsets[:, None] * width + value_columns
                has_value = is_row[:, None] & (value_index[None, :] < VALUE_DIM)
                values = tl.load(given + 2 * key_width + value_cells, mask=has_value, other=0.0)
                first_pair = (head_rows + first) * chunk_rows
                pairs = offsets[:, None] * chunk_rows + offsets[None, :]
                own_scores = tl.load(scores + first_pair + pairs, mask=is_row[:, None], other=0.0)
                own_factors = _factors_of(factors, first, sequence, head, HEADS, chunk_rows)
                query_factors = tl.load(own_factors + offsets)
                update_factors = tl.load(own_factors + 2 * chunk_rows + offsets)
                decay = tl.load(own_factors + 3 * chunk_rows + tl.maximum(start - first, 0))

                before = matrix.to(operands)
                updates = tl.trans(values).to(tl.float32)
                if IS_DELTA_RULE:
                    key_factors = tl.load(own_factors + chunk_rows + offsets)
                    inverse = tl.load(inverses + first_pair + pairs, is_row[:, None], other=0.0)
                    recalled = tl.dot(before, tl.trans(keys), input_precision=PRECISION)
                    errors = (updates - key_factors[None, :] * recalled).to(operands)
                    updates = tl.dot(errors, tl.trans(inverse), input_precision=PRECISION)
                result = tl.dot(before, tl.trans(queries), input_precision=PRECISION)
                result *= query_factors[None, :]
                if skip is not None:
                    result += tl.load(skip + head) * updates
                result = tl.dot(
                    updates.to(operands), tl.trans(own_scores), result, input_precision=PRECISION
                )
                kept = (updates * update_factors[None, :]).to(operands)
                matrix = tl.dot(kept, keys, matrix * decay, input_precision=PRECISION)
                results = output + first.to(tl.int64) * (HEADS * VALUE_DIM)
                results += offsets[:, None] * (HEADS * VALUE_DIM) + value_columns
                tl.store(results, tl.trans(result.to(output.dtype.element_ty)), mask=has_value)
            start = stop
            if run <= commit:
                target = own
                if run < commit:
                    saved = save_tables + run * table_pages
                    unit_values: tl.constexpr = KEY_DIM * VALUE_DIM
                    target = unit_offsets(saved, unit, units_per_page, page_stride, unit_values)
                tl.store(memory + target + cells, matrix, mask=(key_index < KEY_DIM) & is_value)

        index += tl.num_programs(2)
        sequence, _ = find_tile(query_starts, sequences, index, LEAST_ROWS, _WHOLE_SEQUENCE)
