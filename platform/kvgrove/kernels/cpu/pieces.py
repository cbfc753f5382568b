"""Cuts a step's attention into pieces that keep every thread busy. See native/attention.h."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvgrove.kernels.cpu.library import PANEL_COLUMNS
from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.kernels.shared_paths import cover_with_paths

TILE_TOKENS = PANEL_COLUMNS
PIECE_ROWS = 96  # query heads that pass over one stretch of KV while it is in the core's cache
MIN_SHARED_TOKENS = 64
SPAN_TOKENS = 256  # the kernel's own stride, and so the finest cut along a context
TASKS_PER_THREAD = 12


@dataclass(frozen=True)
class Pieces:
    """An entry is one query token in one piece."""

    pieces: NDArray[np.int32]  # [pieces, 5]: first entry, entries, sequence, start, stop
    entry_tokens: NDArray[np.int32]
    token_entries: NDArray[np.int32]
    token_starts: NDArray[np.int32]


def cut_into_pieces(batch: Batch, shape: KVShape, threads: int) -> Pieces:
    piece_tokens = max(PIECE_ROWS * shape.kv_heads // shape.heads, 1)
    query_starts, positions = batch.query_starts.tolist(), batch.positions.tolist()

    blocks = []  # (cost, query tokens, sequence, start, stop)
    for path in cover_with_paths(batch, shape.page_tokens, MIN_SHARED_TOKENS, piece_tokens):
        tokens = [t for s in path.sequences for t in range(query_starts[s], query_starts[s + 1])]
        for first in range(0, len(tokens), piece_tokens):
            block = tokens[first : first + piece_tokens]
            stop = min(path.stop, positions[block[-1]] + 1)
            start = path.start
            if shape.window is not None:
                first_visible = min(positions[token] for token in block) + 1 - shape.window
                start = max(start, first_visible - first_visible % TILE_TOKENS)
            if start < stop:
                blocks.append((len(block) * (stop - start), block, path.sequences[0], start, stop))

    # Long blocks are cut along the context, and go first so that the threads finish together.
    fair_cost = sum(block[0] for block in blocks) * shape.kv_heads / (threads * TASKS_PER_THREAD)
    pieces: list[tuple[int, ...]] = []
    entries: list[int] = []
    for _, block, sequence, start, stop in sorted(blocks, reverse=True):
        stride = max(round(fair_cost / len(block) / SPAN_TOKENS), 1) * SPAN_TOKENS
        for cut in range(start, stop, stride):
            pieces.append((len(entries), len(block), sequence, cut, min(cut + stride, stop)))
            entries += block

    entry_tokens = np.array(entries, np.int32)
    token_starts = np.zeros(len(positions) + 1, np.int32)
    np.cumsum(np.bincount(entry_tokens), out=token_starts[1:])
    token_entries = np.argsort(entry_tokens, kind="stable").astype(np.int32)
    return Pieces(np.array(pieces, np.int32), entry_tokens, token_entries, token_starts)
