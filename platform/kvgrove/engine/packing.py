"""A step's chunks as the arrays that the model takes. All of it happens on the host."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.engine.plan import Chunk
from kvgrove.kernels.interface import Batch


class Packed(NamedTuple):
    batch: Batch
    token_ids: NDArray[np.int64]  # [T]
    # The rows whose logits pick a token: one for each chunk that samples, then the drafts' rows.
    sample_rows: NDArray[np.int64]
    # [2, n]: the rows whose token is a placeholder, and where the step before samples the real one.
    awaited: NDArray[np.int64]


def pack(chunks: Sequence[Chunk], page_tokens: int) -> Packed:
    tables = [chunk.page_table for chunk in chunks]
    padded = np.array(tables, f"S{max(map(len, tables))}")  # numpy fills up bytes with zeros
    token_ids = [chunk.token_ids for chunk in chunks]
    drafts = {index: chunk.draft for index, chunk in enumerate(chunks) if chunk.draft}
    for index, draft in drafts.items():
        token_ids[index] = [*token_ids[index], *draft]
    batch = Batch.from_tables(
        np.array([chunk.start for chunk in chunks], np.int32),
        np.fromiter(map(len, token_ids), np.int32),
        padded.view(np.int32).reshape(len(chunks), -1),
        page_tokens,
    )
    last_rows = batch.query_starts[1:].astype(np.int64) - 1
    draft_rows = []
    for index, draft in drafts.items():
        last_rows[index] -= len(draft)
        draft_rows.append(last_rows[index] + np.arange(1, len(draft) + 1))
    sources = [chunk.awaited_row for chunk in chunks]
    awaiting = last_rows[_flags([source is not None for source in sources])]
    return Packed(
        batch,
        np.fromiter(chain.from_iterable(token_ids), np.int64),
        np.concatenate([last_rows[_flags([chunk.samples for chunk in chunks])], *draft_rows]),
        np.array([awaiting, [source for source in sources if source is not None]], np.int64),
    )


def _flags(values: list[bool]) -> NDArray[np.bool_]:
    return np.frombuffer(bytes(values), np.bool_)
