"""A graph's work list, as the same sequences go on decoding."""

from itertools import count
from random import Random

import torch

from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Chunk, page_table
from kvgrove.kernels.interface import FixedStep, KVShape
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Cutter, Tiling
from kvgrove.kernels.triton.work_list import FixedWorkList

CPU = torch.device("cpu")
PAGE, GROUP, SEQUENCES, WIDTH, STEPS = 16, 4, 8, 200, 300


def assert_each_token_reads_its_context(work, tables, positions):
    spans = [[] for _ in tables]
    for section in work.tiles:
        tiles = section[1 : 1 + section[0] * TILE_FIELDS].view(-1, TILE_FIELDS).tolist()
        for table, first, end, start, clear, stop, *_ in tiles:
            assert clear == stop
            pages = work.page_tables[table : table - (-stop // PAGE)].tolist()
            for token in work.members[first // GROUP : end // GROUP].tolist():
                assert pages == tables[token][: len(pages)]
                spans[token].append((start, stop))
    for own, position in zip(spans, positions, strict=True):
        starts, stops = zip(*sorted(own), strict=True)
        assert (*starts, position + 1) == (0, *stops)
    assert work.positions.tolist() == positions
    slots = [
        table[at // PAGE] * PAGE + at % PAGE for table, at in zip(tables, positions, strict=True)
    ]
    assert work.slots.tolist() == slots


def test_tiles_are_kept_only_while_they_hold(monkeypatch):
    tilings = Tiling(16, 64, 4, 3, 128, 30), Tiling(128, 64, 8, 3, 256, 10)
    cutter, cuts = Cutter(KVShape(1, 2 * GROUP, 2, 128, PAGE), *tilings), []
    monkeypatch.setattr(cutter, "cut", lambda batch: cuts.append(1) or Cutter.cut(cutter, batch))
    store, buffer = TableStore(SEQUENCES, WIDTH, CPU), StepBuffer(CPU)
    work = FixedWorkList(cutter, FixedStep(SEQUENCES, SEQUENCES, 1, WIDTH, buffer, store))
    rng, pages, ids = Random(0), count(100), list(range(SEQUENCES))
    tables = [list(range(rng.choice([0, 20, 60, 60]))) for _ in ids]
    positions = [len(table) * PAGE + rng.randrange(1000) for table in tables]
    for _ in range(STEPS):
        place, event = rng.randrange(SEQUENCES), rng.randrange(60)
        if event == 0:  # a page that may be shared is replaced
            tables[place][rng.randrange(len(tables[place]) or 1) :] = []
        elif event == 1:  # a preemption goes back into the shared pages
            positions[place] //= 2
        elif event == 2:
            ids[place] += SEQUENCES
        positions = [position + 1 for position in positions]
        for table, position in zip(tables, positions, strict=True):
            table += [next(pages) for _ in range(len(table), position // PAGE + 1)]
        steps = zip(ids, positions, tables, strict=True)
        chunks = [Chunk(key, start, [0], page_table(table), True) for key, start, table in steps]
        work.load(pack(chunks, PAGE, store=store).batch)
        buffer.upload()
        assert_each_token_reads_its_context(work, tables, positions)
    assert 5 < len(cuts) < STEPS / 8
