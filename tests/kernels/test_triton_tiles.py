"""How the Triton back end cuts attention, at sizes that the interpreter could not run."""

from collections import defaultdict
from itertools import count
from random import Random

import numpy as np
import pytest

from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.kernels.triton.tiles import Cutter, Tiling

PAGE = 16


def cutter(group, busy_tiles=66, window=None):
    small, large = Tiling(16, 64, 4, 3, 128, busy_tiles), Tiling(128, 64, 8, 3, 256, busy_tiles)
    return Cutter(KVShape(1, 8 * group, 8, 128, PAGE, window=window), small, large)


def forest(rng, sequences, token_counts):
    """Each sequence continues a random part of an earlier one's past."""
    pages, chunks = count(1), []
    for _ in range(sequences):
        table = []
        if chunks and rng.random() < 0.8:
            past, _, pages_of_past = rng.choice(chunks[-3:])
            table = pages_of_past[: rng.choice([past // PAGE, rng.randint(0, past // PAGE)])]
        start = len(table) * PAGE + rng.choice([0, 1, 15, 130, 300, rng.randrange(9000)])
        tokens = rng.choice(token_counts)
        table += [next(pages) for _ in range(len(table), -(-(start + tokens) // PAGE))]
        chunks.append((start, tokens, table))
    rng.shuffle(chunks)
    return Batch.pack(chunks, PAGE)


def keys_read(work):
    return sum(int((tiles[:, 5] - tiles[:, 3]).sum()) for tiles in work.tiles)


@pytest.mark.parametrize(
    ("group", "window"), [(1, None), (3, None), (8, None), (20, None), (3, 5), (8, 200), (20, 1024)]
)
def test_every_row_meets_each_of_its_keys_once_and_in_a_part_of_its_own(group, window):
    rng, cutting = Random(group), cutter(group, window=window)
    for _ in range(12):
        batch = forest(rng, rng.randint(1, 12), [1, 1, 1, 2, 5, 70])
        work = cutting.cut(batch)
        owners = batch.query_starts.searchsorted(work.members, "right") - 1
        met = defaultdict(list)
        for tiling, tiles in zip(cutting.tilings, work.tiles, strict=True):
            for table, first, end, start, clear, stop, part, merged in tiles.tolist():
                assert 0 < end - first <= tiling.rows
                pages = work.page_tables.ravel()[table:][: -(-stop // PAGE)]
                for owner in set(owners[first // group : (end - 1) // group + 1]):
                    assert (batch.page_tables[owner, : len(pages)] == pages).all()
                for row in range(first, end):
                    token = work.members.item(row // group)
                    seen = min(batch.positions.item(token) + 1, stop)
                    assert clear <= seen
                    assert window or start < clear
                    met[token, row % group].append((part, start, seen, merged))

        assert len(met) == len(batch.positions) * group
        for (token, _), spans in met.items():
            parts, starts, stops, merged = zip(*sorted(spans), strict=True)
            assert parts == tuple(range(len(spans)))
            end = batch.positions.item(token) + 1
            first = max(end - (window or end), 0)
            edges = np.maximum([(*starts, end), (first, *stops)], first)
            assert edges[0].tolist() == edges[1].tolist()
            assert set(merged) == {len(spans) > 1} == {token in work.merged_tokens}
            kept = work.part_starts[token + 1] - work.part_starts[token]
            assert kept == len(spans) * merged[0]


@pytest.mark.parametrize("window", [None, 128, 600])
@pytest.mark.parametrize("group", [1, 3, 8, 20])
def test_any_batch_fits_the_room_and_the_launches_of_its_size(group, window):
    rng = Random(group)
    for token_counts in ([1], [1, 1, 1, 2, 4, 5, 33, 200]) * 25:
        cutting = cutter(group, rng.choice([1, 66, 528]), window)
        sequences = rng.choice([1, 2, 5, 17, 64])
        work = cutting.cut(forest(rng, sequences, token_counts))
        tokens = len(work.members)
        assert work.part_starts[-1] <= cutting.most_parts(tokens)
        grids = cutting.usual_tiles(tokens, sequences)
        for tiling, tiles, grid in zip(cutting.tilings, work.tiles, grids, strict=True):
            assert len(tiles) <= (cutting.most_tiles(tiling, tokens, sequences) if grid else 0)


def test_a_shared_prefix_is_read_once_for_each_tile_of_rows():
    batch = Batch.pack([(4096, 1, [*range(256), 300 + n]) for n in range(64)], PAGE)
    cutting = cutter(4)
    assert keys_read(cutting.cut(batch)) == 2 * 4096 + 64
    cutting.max_shared_depth = 0
    assert keys_read(cutting.cut(batch)) == 64 * 4097


def test_long_contexts_are_split_until_the_gpu_is_busy_and_no_further():
    def tiles(sequences, start, tokens):
        chunks = [(start, tokens, range(n * 4096, (n + 1) * 4096)) for n in range(sequences)]
        return sum(map(len, cutter(4).cut(Batch.pack(chunks, PAGE)).tiles))

    assert 60 <= tiles(1, 30_000, 1) <= 66
    assert 60 <= tiles(1, 30_000, 50) <= 66
    assert tiles(1, 200, 1) == 1
    assert tiles(100, 30_000, 1) == 100
    assert tiles(1, 30_000, 8192) == 8192 * 4 // 128


def test_only_the_window_is_read_and_a_long_one_is_split():
    cutting, table = cutter(4, window=1024), range(4096)
    decode = cutting.cut(Batch.pack([(30_000, 1, table)], PAGE))
    assert (keys_read(decode), len(decode.tiles[0])) == (1024, 8)
    # A tile has 32 tokens.
    prefill = cutting.cut(Batch.pack([(30_000, 8192, table)], PAGE))
    assert keys_read(prefill) == 8192 // 32 * (1024 + 31)
    shared = Batch.pack([(4096, 1, [*range(256), 300 + n]) for n in range(32)], PAGE)
    assert keys_read(cutting.cut(shared)) == 1023 + 32
