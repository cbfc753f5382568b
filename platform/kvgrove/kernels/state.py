"""How a step's recurrent operations find each sequence's state in the pool's pages.

Shapes: S sequences, N saves, P recurrent pages of one sequence.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.page_layout import StatePlace
from kvgrove.kernels.step_buffer import StepBuffer

Array = TypeVar("Array")


class StateBatch(NamedTuple, Generic[Array]):
    """Contiguous int32 arrays. Sequence s has the step's rows query_starts[s]:query_starts[s + 1].

    An operation starts from the state in tables[s], or from zeros if is_fresh[s]: those pages then
    hold anything, NaN included. It leaves in tables[s] the state after the rows before
    commit_stops[s]. The rows from there on are a draft, which has outputs and is stored nowhere.
    For each i in save_starts[s]:save_starts[s + 1], it also writes the state after the rows before
    save_stops[i] to save_tables[i]. Those stops rise, within (query_starts[s], commit_stops[s]].

    Only the sequences that pad a CUDA graph share a page or have no rows. Nobody reads their
    results.
    """

    query_starts: Array  # [S + 1]
    is_fresh: Array  # [S]
    commit_stops: Array  # [S]
    tables: Array  # [S, P]
    save_starts: Array  # [S + 1]
    save_stops: Array  # [N]
    save_tables: Array  # [N, P]


HostStateBatch = StateBatch[NDArray[np.int32]]
# Takes the state [units, unit_floats] before some of the step's rows, which it may overwrite, and
# those rows. Returns the state after them.
Advance = Callable[[Tensor, slice], Tensor]


class RecurrentState:
    """One step's view of the recurrent state, shared by all its layers."""

    def __init__(
        self,
        memory: Tensor,
        places: Sequence[StatePlace],
        batch: HostStateBatch,
        most_rows: int | None = None,
    ) -> None:
        self.memory = memory  # float32 [pages, floats]. Its stride(0) may be more than its width
        self.places = places  # by `Recurrence.layer`
        self.batch = batch
        # No sequence has more rows. In a CUDA graph, that holds for every step that it runs.
        self.most_rows = most_rows or int(np.diff(batch.query_starts).max())

    @cached_property
    def on_device(self) -> StateBatch[Tensor]:
        """The batch beside `memory`. A kernel that a CUDA graph holds reads nothing of `batch`."""
        buffer = StepBuffer(self.memory.device)
        sections = [buffer.reserve(each.size) for each in self.batch]
        for section, values in zip(sections, self.batch, strict=True):
            section.write(values)
        buffer.upload()
        shapes = (each.shape for each in self.batch)
        return StateBatch(
            *(x.on_device.view(shape) for x, shape in zip(sections, shapes, strict=True))
        )

    def scan(self, index: int, advance: Advance) -> None:
        """Take each sequence through its rows in runs, and store what `StateBatch` asks for."""
        batch, place = self.batch, self.places[index]
        starts, save_starts = batch.query_starts.tolist(), batch.save_starts.tolist()
        for sequence, table in enumerate(batch.tables):
            saves = range(save_starts[sequence], save_starts[sequence + 1])
            stores = [(int(batch.save_stops[each]), batch.save_tables[each]) for each in saves]
            stores.append((int(batch.commit_stops[sequence]), table))
            if batch.is_fresh[sequence]:
                state = self.memory.new_zeros(place.units, place.unit_floats)
            else:
                state = self.read(index, table)
            row = starts[sequence]
            for stop, target in stores:
                if row < stop:
                    state = advance(state, slice(row, stop))
                self.write(index, target, state)
                row = stop
            if row < starts[sequence + 1]:
                advance(state, slice(row, starts[sequence + 1]))

    def read(self, index: int, table: NDArray[np.int32]) -> Tensor:
        """A copy of one operation's state: [units, unit_floats]."""
        return torch.cat(self._runs(index, table))

    def write(self, index: int, table: NDArray[np.int32], state: Tensor) -> None:
        runs = self._runs(index, table)
        units = state.reshape(self.places[index].units, -1)
        parts = units.split_with_sizes([len(run) for run in runs])
        for run, values in zip(runs, parts, strict=True):
            run.copy_(values)

    def _runs(self, index: int, table: NDArray[np.int32]) -> list[Tensor]:
        """Views of the units, page by page."""
        place = self.places[index]
        return [
            self.memory[int(table[column]), start:stop].view(-1, place.unit_floats)
            for column, start, stop in place.runs()
        ]


class StateRoom(NamedTuple):
    """The most that a `StateBatch` may have."""

    sequences: int
    rows: int  # of one sequence
    saves: int
    table_pages: int  # exactly


class FixedRecurrentState(RecurrentState):
    """For a CUDA graph: `on_device` never moves, and is filled up with sequences of no rows."""

    def __init__(
        self,
        memory: Tensor,
        places: Sequence[StatePlace],
        buffer: StepBuffer,
        room: StateRoom,
        scratch_page: int,
    ) -> None:
        self.memory = memory
        self.places = places
        self.most_rows = room.rows
        self._scratch_page = scratch_page
        sequences, _, saves, pages = room
        self._shapes = StateBatch[tuple[int, ...]](
            query_starts=(sequences + 1,),
            is_fresh=(sequences,),
            commit_stops=(sequences,),
            tables=(sequences, pages),
            save_starts=(sequences + 1,),
            save_stops=(saves,),
            save_tables=(saves, pages),
        )
        self._sections = [buffer.reserve(math.prod(shape)) for shape in self._shapes]

    @cached_property
    def on_device(self) -> StateBatch[Tensor]:
        pairs = zip(self._sections, self._shapes, strict=True)
        return StateBatch(*(section.on_device.view(shape) for section, shape in pairs))

    def load(self, batch: HostStateBatch) -> None:
        """Write the batch to the buffer, for the caller to upload."""
        rows = int(batch.query_starts[-1])
        padding = StateBatch(
            query_starts=rows,
            is_fresh=1,
            commit_stops=rows,
            tables=self._scratch_page,
            save_starts=len(batch.save_stops),
            save_stops=rows,
            save_tables=self._scratch_page,
        )
        for section, values, rest in zip(self._sections, batch, padding, strict=True):
            section.write(values, then=rest)
        self.batch = batch
