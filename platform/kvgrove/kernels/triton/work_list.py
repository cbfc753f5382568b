"""The integers that a step's attention kernels read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.interface import Batch, FixedStep
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Cutter, Work

# So far may decodes grow before they are cut again, which evens out their splits.
_MOST_GROWTH_TOKENS = 64


class WorkList:
    """Sections of a `StepBuffer`, and the page tables. Kernels take these views unspecialised.

    `tiles` and `merges` begin with their count, so a grid need not fit the batch. Until it is
    filled, the list has nothing to attend to and writes every token to slot 0.
    """

    def __init__(
        self, buffer: StepBuffer, tokens: int, tiles: list[int], tables: TableStore | int
    ) -> None:
        """`tables` is the store that has the batches' page tables, or how many entries to list."""
        self._slots = buffer.reserve(tokens, torch.int64)
        self._positions = buffer.reserve(tokens)
        self._members = buffer.reserve(tokens)
        self._part_starts = buffer.reserve(tokens + 1)
        self._merges = buffer.reserve(1 + tokens)
        self._tiles = [buffer.reserve(1 + count * TILE_FIELDS) for count in tiles]
        self._tables = buffer.reserve(tables) if isinstance(tables, int) else tables

    def fill(self, batch: Batch, work: Work) -> None:
        """Write the sections on the host, and upload what has changed in a store."""
        self._slots.write(batch.slots)
        self._positions.write(batch.positions)
        self._members.write(work.members)
        self._part_starts.write(work.part_starts)
        self._merges.write_counted(work.merged_tokens)
        for section, tiles in zip(self._tiles, work.tiles, strict=True):
            section.write_counted(tiles)
        if not isinstance(self._tables, TableStore):
            self._tables.write(work.page_tables)
        elif self._tables is batch.tables.store:
            self._tables.upload()
        else:
            raise ValueError("the batch's page tables are not in the work list's store")

    @property
    def slots(self) -> Tensor:
        return self._slots.on_device

    @property
    def positions(self) -> Tensor:
        return self._positions.on_device

    @property
    def members(self) -> Tensor:
        return self._members.on_device

    @property
    def part_starts(self) -> Tensor:
        return self._part_starts.on_device

    @property
    def merges(self) -> Tensor:
        return self._merges.on_device

    @property
    def tiles(self) -> list[Tensor]:
        return [section.on_device for section in self._tiles]

    @property
    def page_tables(self) -> Tensor:
        return self._tables.on_device


@dataclass
class _Decodes:
    """A batch of one token for each sequence, as it was cut."""

    cutter: Cutter
    batch: Batch
    work: Work
    moves: int  # of the store's sorted rows

    @cached_property
    def ends(self) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """For each tiling: the places in its section that hold a context's end, and whose it is."""
        ends = (self.cutter.context_ends(self.batch, self.work, each) for each in self.work.tiles)
        return [(1 + places, sequences) for places, sequences in ends]  # behind the count


class FixedWorkList(WorkList):
    """It has room for any batch of a `FixedStep`.

    While the same sequences go on decoding, it keeps their tiles and lengthens the last of each.
    """

    def __init__(self, cutter: Cutter, step: FixedStep) -> None:
        room = [cutter.most_tiles(each, step.tokens, step.sequences) for each in cutter.tilings]
        tables = step.store or step.sequences * step.table_pages
        super().__init__(step.buffer, step.tokens, room, tables)
        self._cutter = cutter
        self._step = step
        self._decodes: _Decodes | None = None

    def load(self, batch: Batch) -> None:
        if self._lengthen(batch):
            return
        self._decodes = None
        self._step.check(batch, self._cutter.page_tokens)
        work = self._cutter.cut(batch)
        self.fill(batch, work)
        store, rows = self._step.store, batch.tables.rows
        if store and self._cutter.window is None and len(rows) == len(batch.positions):
            self._decodes = _Decodes(self._cutter, batch, work, store.sorted_rows.moves)

    def _lengthen(self, batch: Batch) -> bool:
        """Load a batch that continues the decodes that were cut last. False if it does not."""
        cut, store = self._decodes, self._step.store
        if cut is None or store is None or batch.tables.rows is not cut.batch.tables.rows:
            return False
        if store.sorted_rows.moves != cut.moves or len(batch.positions) != len(cut.batch.positions):
            return False
        growth = (batch.positions - cut.batch.positions).view(np.uint32)  # a loss wraps around
        if growth.max() > _MOST_GROWTH_TOKENS:
            return False
        self._slots.write(batch.slots)
        self._positions.write(batch.positions)
        for section, (places, sequences) in zip(self._tiles, cut.ends, strict=True):
            if len(places):
                section.on_host[places] = batch.context_tokens[sequences]
        store.upload()
        return True
