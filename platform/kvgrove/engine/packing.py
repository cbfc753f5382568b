"""A step's chunks as the arrays that the model takes. All of it happens on the host."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress, count
from operator import iadd
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kvgrove.engine.plan import PAGE_NUMBER_BYTES, Chunk, ChunkState
from kvgrove.kernels.interface import Batch
from kvgrove.kernels.page_tables import ListedTables, TableStore
from kvgrove.kernels.state import HostStateBatch, StateBatch
from kvgrove_radix.tree.state import StateSize


class Packed(NamedTuple):
    batch: Batch
    token_ids: NDArray[np.int64]  # [T]
    # The rows whose logits pick a token: one for each chunk that samples, then the drafts' rows.
    sample_rows: NDArray[np.int64]
    # The rows whose token is a placeholder, and where the step before samples the real ones.
    awaiting_rows: NDArray[np.int64]
    awaited_rows: NDArray[np.int64]


def pack(
    chunks: Sequence[Chunk],
    page_tokens: int,
    state: StateSize | None = None,
    store: TableStore | None = None,
) -> Packed:
    """With a `state`, each chunk has its `ChunkState`. A `store` takes in the page tables."""
    tables = [chunk.page_table for chunk in chunks]
    sequence_ids = [chunk.sequence_id for chunk in chunks]
    token_ids = [chunk.token_ids for chunk in chunks]
    drafting = compress(count(), [chunk.draft for chunk in chunks])
    drafts = {index: chunks[index].draft for index in drafting}
    for index, draft in drafts.items():
        token_ids[index] = [*token_ids[index], *draft]
    batch = Batch.from_tables(
        np.frombuffer(array("i", [chunk.start for chunk in chunks]), np.int32),
        np.fromiter(map(len, token_ids), np.int32, len(chunks)),
        store.update(sequence_ids, tables) if store else ListedTables(_padded(tables)),
        page_tokens,
    )
    if state is not None and state.block_pages:
        batch = replace(batch, windows=_windows(chunks, batch, state))
    if state is not None and state.recurrent_pages:
        batch = replace(batch, state=_recurrent(chunks, batch, state.recurrent_pages))
    last_rows = batch.query_starts[1:].astype(np.int64) - 1
    draft_rows: list[int] = []
    for index, draft in drafts.items():
        stop = last_rows.item(index) + 1
        draft_rows += range(stop - len(draft), stop)
        last_rows[index] -= len(draft)
    sample_rows = last_rows[_flags([chunk.samples for chunk in chunks])]
    if draft_rows:
        sample_rows = np.concatenate((sample_rows, _int64s(draft_rows)))
    awaited = [chunk.awaited_row for chunk in chunks if chunk.awaited_row is not None]
    awaiting_rows = last_rows
    if len(awaited) < len(chunks):
        awaiting_rows = last_rows[_flags([chunk.awaited_row is not None for chunk in chunks])]
    flat_ids: list[int] = reduce(iadd, token_ids, [])
    return Packed(batch, _int64s(flat_ids), sample_rows, awaiting_rows, _int64s(awaited))


def _windows(chunks: Sequence[Chunk], batch: Batch, size: StateSize) -> tuple[Batch, ...]:
    """The step as each page of a window block sees it: from the first block that a chunk reads."""
    block_bytes = size.block_pages * PAGE_NUMBER_BYTES
    tables, starts = [], []
    for chunk, context_tokens in zip(chunks, batch.context_tokens.tolist(), strict=True):
        state = cast(ChunkState, chunk.state)
        first_block = size.first_block(chunk.start)
        first = first_block - state.first_block
        stop = -(-context_tokens // size.page_tokens) - state.first_block
        if first < 0 or stop * block_bytes > len(state.window_table):
            raise ValueError(f"sequence {chunk.sequence_id} lacks a block of its window")
        tables.append(state.window_table[first * block_bytes : stop * block_bytes])
        starts.append(chunk.start - first_block * size.page_tokens)
    by_column = _padded(tables).reshape(len(chunks), -1, size.block_pages).transpose(2, 0, 1)
    shifted, counts = np.array(starts, np.int32), np.diff(batch.query_starts)
    return tuple(
        Batch.from_tables(shifted, counts, ListedTables(column), size.page_tokens)
        for column in by_column.copy()
    )


def _recurrent(chunks: Sequence[Chunk], batch: Batch, pages: int) -> HostStateBatch:
    tables, commit_stops, save_starts, save_stops, save_tables = [], [], [0], [], []
    for chunk, first_row in zip(chunks, batch.query_starts.tolist(), strict=False):
        state = cast(ChunkState, chunk.state)
        tables.append(state.recurrent_table)
        commit_stops.append(first_row + len(chunk.token_ids))
        for position, table in state.saves:
            save_stops.append(first_row + position - chunk.start)
            save_tables.append(table)
        save_starts.append(len(save_stops))

    def stacked(rows: list[bytes]) -> NDArray[np.int32]:
        return np.frombuffer(bytearray().join(rows), np.int32).reshape(len(rows), pages)

    return StateBatch(
        query_starts=batch.query_starts,
        is_fresh=np.array([chunk.start == 0 for chunk in chunks], np.int32),
        commit_stops=np.array(commit_stops, np.int32),
        tables=stacked(tables),
        save_starts=np.array(save_starts, np.int32),
        save_stops=np.array(save_stops, np.int32),
        save_tables=stacked(save_tables),
    )


def _padded(tables: list[bytes]) -> NDArray[np.int32]:
    padded = np.array(tables, f"S{max(map(len, tables))}")  # numpy fills up bytes with zeros
    return padded.view(np.int32).reshape(len(tables), -1)


def _int64s(values: list[int]) -> NDArray[np.int64]:
    return np.frombuffer(array("q", values), np.int64)


def _flags(values: list[bool]) -> NDArray[np.bool_]:
    return np.frombuffer(bytes(values), np.bool_)
