"""The integers that a step's attention kernels read."""

import torch
from torch import Tensor

from kvgrove.kernels.interface import Batch, FixedStep
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Cutter, Work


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


class FixedWorkList(WorkList):
    """It has room for any batch of a `FixedStep`."""

    def __init__(self, cutter: Cutter, step: FixedStep) -> None:
        room = [cutter.most_tiles(each, step.tokens, step.sequences) for each in cutter.tilings]
        tables = step.store or step.sequences * step.table_pages
        super().__init__(step.buffer, step.tokens, room, tables)
        self._cutter = cutter
        self._step = step

    def load(self, batch: Batch) -> None:
        self._step.check(batch, self._cutter.page_tokens)
        self.fill(batch, self._cutter.cut(batch))
