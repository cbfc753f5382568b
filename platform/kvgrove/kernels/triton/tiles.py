"""Cuts a step's attention into tiles that keep a GPU busy. Integers only.

A sequence's context is covered by paths: those that it shares with others, then its own. A path too
long for one program is split. Each split is a *part* of its tokens' results, and a token with
several parts has them merged by log-sum-exp.

A tile is some rows against one split. Rows are (member, query head of the group) pairs, so that the
heads and the sequences on a path share one read of its KV and make a matmul:

    group of 3:  row  0    1    2    3    4    5    6   ...
                      m0h0 m0h1 m0h2 m1h0 m1h1 m1h2 m2h0

The members are the step's tokens, in an order that makes those of every path neighbours.

A sliding window cuts off the front of each path, and drops the paths that lie wholly before it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.kernels.shared_paths import find_sharing

MIN_SHARED_TOKENS = 128
MAX_SHARED_DEPTH = 4  # bounds the memory for parts; deeper paths are read by each sequence
TILE_FIELDS = 8
_FIRST_ROW, _CLEAR, _STOP = 1, 4, 5  # of those

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Tiling:
    """One compiled form of the attention kernel."""

    rows: int
    keys: int
    warps: int
    stages: int
    min_split_tokens: int  # no fewer than `keys`
    busy_tiles: int  # that fill the GPU, with a program for each KV head


@dataclass(frozen=True)
class Work:
    """A tile's fields are: where its page table starts in `page_tables`; its first row and its end
    row; the positions start, clear and stop, where no row comes before a key of start:clear and
    none sees past stop; which of its tokens' parts it computes; and whether they have others.
    """

    members: Integers  # [T]
    tiles: list[Integers]  # for each tiling [tiles, TILE_FIELDS], longest first
    merged_tokens: Integers  # those with several parts
    part_starts: Integers  # [T + 1], where each such token's parts are kept
    page_tables: NDArray[np.int32]  # those of a store, or the step's as far as a context reaches


class Cutter:
    """Paths whose rows fit one small tile take the small tiling, and the rest the large one."""

    def __init__(self, shape: KVShape, small: Tiling, large: Tiling) -> None:
        self.tilings = small, large
        self.max_shared_depth = MAX_SHARED_DEPTH
        self._group = shape.heads // shape.kv_heads
        self.page_tokens = shape.page_tokens
        self.window = shape.window

    def cut(self, batch: Batch) -> Work:
        group, (small, large) = self._group, self.tilings
        sharing = find_sharing(
            batch,
            self.page_tokens,
            MIN_SHARED_TOKENS,
            max(small.rows // group, 1),
            self.max_shared_depth,
        )
        order = np.array(sharing.order)
        tokens = (batch.query_starts[1:] - batch.query_starts[:-1])[order]
        owner, ordinal = _spread(tokens)
        members = batch.query_starts[order][owner] + ordinal
        seen = batch.positions[members] + 1  # keys, by member
        window_starts = np.zeros_like(seen) if self.window is None else seen - self.window
        member_starts = np.concatenate(([0], tokens.cumsum()))

        # By path: the shared ones, then each sequence's own.
        places = np.arange(len(order))
        own = np.array((places, places + 1, sharing.shared_tokens, batch.context_tokens[order]))
        shared = np.array(sharing.paths, np.int64).reshape(-1, 4).T
        first, end, start, stop = np.concatenate((shared, own), axis=1)
        if self.window is not None:
            by_sequence = window_starts[member_starts[:-1]]
            by_shared_path = [by_sequence[low:high].min() for low, high, _, _ in sharing.paths]
            start = np.clip(np.array([*by_shared_path, *by_sequence.tolist()]), start, stop)
        first_row, end_row = member_starts[first] * group, member_starts[end] * group
        is_large = end_row - first_row > small.rows
        tile_rows = np.where(is_large, large.rows, small.rows)
        row_tiles = -((first_row - end_row) // tile_rows)

        # Only keys that come before all rows are split, so that the splits are equal work.
        past = np.minimum(stop, seen[member_starts[first]]) - start
        cost = row_tiles * (stop - start)
        fair_tokens = np.where(
            is_large, _fair_tokens(large, cost[is_large]), _fair_tokens(small, cost[~is_large])
        )
        splits = np.where(start < stop, np.maximum(past // fair_tokens, 1), 0)
        first_part, parts = _number_parts(sharing.paths, splits.tolist())

        # By tile.
        path, ordinal = _spread(row_tiles * splits)
        split, row_tile = np.divmod(ordinal, row_tiles[path])
        tile_first = first_row[path] + row_tile * tile_rows[path]
        tile_end = np.minimum(tile_first + tile_rows[path], end_row[path])
        keys = np.where(is_large, large.keys, small.keys)[path]
        edges = past[path] * np.array((split, split + 1)) // splits[path]
        tile_start, tile_stop = start[path] + edges // keys * keys
        tile_stop = np.where(split + 1 == splits[path], stop[path], tile_stop)
        tile_stop = np.minimum(tile_stop, seen[(tile_end - 1) // group])
        # On a sequence's own path, a tile's first row has the earliest window.
        is_own = path >= len(sharing.paths)
        own_start = np.clip(window_starts[tile_first // group], tile_start, tile_stop)
        tile_start = np.where(is_own, own_start, tile_start)
        page_tables = batch.tables.pages
        if batch.tables.store is None:
            page_tables = page_tables[:, : -(-int(batch.context_tokens.max()) // self.page_tokens)]
        fields = (
            (batch.tables.rows[order[first]] * page_tables.shape[1])[path],
            tile_first,
            tile_end,
            tile_start,
            np.minimum(tile_stop, seen[tile_first // group]),
            tile_stop,
            first_part[path] + split,
            (parts[first] > 1)[path],
        )
        # A stable order keeps the tiles of one split together, for the GPU's cache.
        longest_first = np.argsort(tile_start - tile_stop, kind="stable")
        tiles, large_tiles = np.array(fields).T[longest_first], is_large[path[longest_first]]

        kept_parts = np.zeros(len(members) + 1, np.int64)
        kept_parts[members + 1] = np.where(parts > 1, parts, 0)[owner]
        return Work(
            members,
            [tiles[~large_tiles], tiles[large_tiles]],
            np.flatnonzero(kept_parts[1:]),
            kept_parts.cumsum(),
            page_tables,
        )

    def context_ends(self, batch: Batch, work: Work, tiles: Integers) -> tuple[Integers, Integers]:
        """The flat places in `tiles` that hold the end of a context, and the sequence of each.

        It is for one token of each sequence and no window. Setting them serves longer contexts.
        """
        sequences = work.members[tiles[:, _FIRST_ROW] // self._group]
        last_tiles = np.flatnonzero(tiles[:, _STOP] == batch.context_tokens[sequences])
        places = last_tiles[:, None] * TILE_FIELDS + (_CLEAR, _STOP)
        return places.ravel(), sequences[last_tiles].repeat(2)

    # Limits for any batch of so many tokens, in at most so many sequences. They rest on two facts:
    # a sequence lies on few paths, and splitting the paths adds at most `busy_tiles` tiles.
    # A window bounds a path's length, and so its splits.

    def most_tiles(self, tiling: Tiling, tokens: int, sequences: int) -> int:
        paths = 2 * sequences - 1  # they form a tree
        unsplit = paths + (MAX_SHARED_DEPTH + 1) * tokens * self._group // tiling.rows
        return unsplit + self._added_by_splits(tiling, unsplit, tiling.busy_tiles)

    def most_parts(self, tokens: int) -> int:
        unsplit = tokens * (MAX_SHARED_DEPTH + 1)
        added = 0
        for tiling in self.tilings:
            tile_tokens = min(tokens, -(-tiling.rows // self._group))
            added += self._added_by_splits(tiling, unsplit, tiling.busy_tiles * tile_tokens)
        return unsplit + added

    def usual_tiles(self, tokens: int, sequences: int) -> list[int]:
        """For each tiling, a grid for such batches; 0 where none of them can have a tile."""
        small, large = self.tilings
        small_grid = sequences + self._added_by_splits(small, sequences, small.busy_tiles)
        if tokens * self._group <= small.rows:
            return [small_grid, 0]
        unsplit = self._row_tiles(large, tokens, sequences)
        large_grid = unsplit + self._added_by_splits(large, unsplit, large.busy_tiles)
        if self._group > small.rows:
            return [0, large_grid]
        full_tiles = tokens * self._group // large.rows
        return [small_grid, min(large_grid, large.busy_tiles + full_tiles)]

    def _row_tiles(self, tiling: Tiling, tokens: int, sequences: int) -> int:
        """The most tiles that paths with no token in common have before they are split."""
        return sequences + (tokens * self._group - sequences) // tiling.rows

    def _added_by_splits(self, tiling: Tiling, unsplit: int, limit: int) -> int:
        """The most that splits add to `unsplit` tiles or parts: `limit`, or less in a window."""
        if self.window is None:
            return limit
        most_splits = max(self.window // tiling.min_split_tokens, 1)
        return min(limit, unsplit * (most_splits - 1))


def _spread(counts: Integers | NDArray[np.int32]) -> tuple[Integers, Integers]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the ordinals [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _fair_tokens(tiling: Tiling, costs: Integers) -> int:
    return max(-(-int(costs.sum()) // tiling.busy_tiles), tiling.min_split_tokens)


def _number_parts(
    shared: list[tuple[int, int, int, int]], splits: list[int]
) -> tuple[Integers, Integers]:
    """Each path's first part, and each sequence's number of parts.

    The sequences on a path have come along the same paths, so they number its parts alike.
    """
    own_splits = splits[len(shared) :]
    first_parts, counted = [], [0] * len(own_splits)
    for (first, end, _, _), count in zip(shared, splits, strict=False):
        first_parts.append(counted[first])
        counted[first:end] = [counted[first] + count] * (end - first)
    return np.array(first_parts + counted), np.add(counted, own_splits)
