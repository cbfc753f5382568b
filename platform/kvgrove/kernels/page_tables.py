"""The page tables of a step's sequences, either listed for that step or kept from step to step."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, count
from operator import is_not
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.transfers import upload

_PAGE_BYTES = 4  # of a page's number

Integers = NDArray[np.integer[Any]]


class PageTables(ABC):
    """Sequence s has the table pages[rows[s]]. Entries past its context are valid page numbers."""

    pages: NDArray[np.int32]  # contiguous
    rows: Integers  # [S]
    store: "TableStore | None" = None  # where `pages` are on the device already

    @property
    @abstractmethod
    def by_sequence(self) -> NDArray[np.int32]:
        """[S, pages], contiguous. Its size is that of the longest table for every sequence."""

    @abstractmethod
    def sort_by_prefix(self, past_pages: Integers) -> tuple[Integers, Integers]:
        """An order of the sequences that makes neighbours of those whose tables begin alike.

        Also how many pages each in that order has in common with the next, among the first
        `past_pages` of both.
        """


class ListedTables(PageTables):
    """Tables that serve one step."""

    def __init__(self, pages: NDArray[np.int32]) -> None:
        self.pages = pages
        self.rows = np.arange(len(pages))

    @property
    def by_sequence(self) -> NDArray[np.int32]:
        return self.pages

    def sort_by_prefix(self, past_pages: Integers) -> tuple[Integers, Integers]:
        # Each table's past is followed by a number that is no page and that no other table has.
        width = int(past_pages.max()) + 1
        tables = self.pages[:, :width].copy()
        tables[self.rows, past_pages] = ~self.rows
        order = tables.view(f"V{tables.itemsize * width}")[:, 0].argsort()
        tables = tables[order]
        return order, (tables[:-1] != tables[1:]).argmax(axis=1)


class StoredTables(PageTables):
    """Rows of a `TableStore`. They are valid until its next `update`.

    `rows` is the same object for as long as the steps have the same sequences.
    """

    store: "TableStore"

    def __init__(self, store: "TableStore", rows: Integers, tables: Sequence[bytes]) -> None:
        self.pages = store.on_host
        self.rows = rows
        self.store = store
        self._tables = tables

    @cached_property
    def by_sequence(self) -> NDArray[np.int32]:
        return self.pages[self.rows, : max(map(len, self._tables)) // _PAGE_BYTES]

    def sort_by_prefix(self, past_pages: Integers) -> tuple[Integers, Integers]:
        sorted_rows = self.store.sorted_rows
        place_of_row = np.argsort(sorted_rows.rows)
        # Those without a past go last, where they part no neighbours.
        places = np.where(past_pages > 0, place_of_row[self.rows], len(place_of_row))
        order = places.argsort(kind="stable")
        # Two tables have in common the least of what the neighbours between them have.
        with_next = np.array([*sorted_rows.common_pages[1:], 0])
        common_pages = np.minimum.reduceat(with_next, places[order])[:-1]
        past_pages = past_pages[order]
        return order, np.minimum(common_pages, np.minimum(past_pages[:-1], past_pages[1:]))


class TableStore:
    """The page tables of the running sequences, on the host and on the device.

    A step costs time for each sequence and for each entry that has changed, and none for the rest.
    """

    def __init__(self, sequences: int, table_pages: int, device: torch.device) -> None:
        """For steps of at most so many sequences, whose contexts fit in `table_pages`."""
        self.on_host = np.zeros((sequences, table_pages), np.int32)
        # It is flat, and lacks the changes that have yet to be taken. The last entry is spare.
        self.on_device: Tensor = torch.zeros(
            self.on_host.size + 1, dtype=torch.int32, device=device
        )
        self._host_bytes = self.on_host.data.cast("B")
        self._row_bytes = table_pages * _PAGE_BYTES
        self._tables = [b""] * sequences  # by row
        self.sorted_rows = _SortedRows(self._tables)
        self._rows: dict[int, int] = {}  # by sequence id
        self._free_rows = list(range(sequences))
        self._step_ids: list[int] = []  # of the last step
        self._step_rows = np.zeros(0, np.int64)
        self._step_tables: list[bytes] = []
        self._repeats_a_sequence = False
        self._stale: dict[
            int, range
        ] = {}  # by row: the entries of `on_device` that are out of date

    def update(self, sequence_ids: list[int], tables: list[bytes]) -> StoredTables:
        """Take in a step's tables, each of int32 pages. One that is the same object is not read."""
        if sequence_ids != self._step_ids:
            self._change_sequences(sequence_ids)
        rows, stored = self._step_rows, self._tables
        for index in compress(count(), map(is_not, tables, self._step_tables)):
            self._replace(rows.item(index), tables[index])
        self._step_tables = tables
        if self._repeats_a_sequence and [stored[row] for row in rows.tolist()] != tables:
            self._step_ids = []
            raise ValueError("a step gives one sequence two page tables")
        return StoredTables(self, rows, tables)

    @property
    def changed_entries(self) -> int:
        return sum(map(len, self._stale.values()))

    def take_changes(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Entries of `on_device` and their new pages, which the caller must store there."""
        entries = np.fromiter(chain.from_iterable(self._stale.values()), np.int64)
        self._stale.clear()
        return entries, self.on_host.take(entries)

    def upload(self) -> None:
        """Queue the changes behind the steps that still read the tables. It does not wait."""
        if not self._stale:
            return
        entries, pages = self.take_changes()
        changes = np.concatenate((entries.view(np.int32), pages))
        uploaded = upload(changes, self.on_device.device)
        index, values = uploaded.split_with_sizes([2 * len(entries), len(entries)])
        self.on_device.index_copy_(0, index.view(torch.int64), values)

    def _change_sequences(self, sequence_ids: list[int]) -> None:
        present = set(sequence_ids)
        if not self._rows.keys() >= present:
            self._assign_rows(present)
        rows = list(map(self._rows.__getitem__, sequence_ids))
        self._step_ids = sequence_ids
        self._step_rows = np.frombuffer(array("q", rows), np.int64)
        self._step_tables = list(map(self._tables.__getitem__, rows))
        self._repeats_a_sequence = len(present) < len(rows)

    def _assign_rows(self, sequence_ids: set[int]) -> None:
        """Give each a row. A sequence that is not in the step keeps its own until rows run out."""
        if len(sequence_ids) > len(self._tables):
            raise ValueError(f"{len(sequence_ids)} sequences have {len(self._tables)} page tables")
        newcomers = sequence_ids - self._rows.keys()
        if len(newcomers) > len(self._free_rows):
            self._free_rows += map(self._rows.pop, self._rows.keys() - sequence_ids)
        for sequence_id in newcomers:
            self._rows[sequence_id] = self._free_rows.pop()

    def _replace(self, row: int, table: bytes) -> None:
        old, self._tables[row] = self._tables[row], table
        if table == old:
            return
        kept_pages = count_common_pages(old, table)
        self.sorted_rows.follow(row, kept_pages)
        # A table may reach past the longest context, where nothing reads it.
        if changed := table[kept_pages * _PAGE_BYTES : self._row_bytes]:
            start = row * self._row_bytes + kept_pages * _PAGE_BYTES
            stop = start + len(changed)
            self._host_bytes[start:stop] = changed
            first = start // _PAGE_BYTES
            if row in self._stale:
                first = min(first, self._stale[row].start)
            self._stale[row] = range(first, stop // _PAGE_BYTES)


class _SortedRows:
    """The rows in the order of their tables' bytes, with the prefixes that neighbours share."""

    def __init__(self, tables: list[bytes]) -> None:
        self._tables = tables  # by row. They are all empty, and their owner changes them
        self.moves = 0  # while this stays the same, so do the prefixes that any rows share
        self.rows = list(range(len(tables)))
        self.common_pages = [0] * (len(tables) + 1)  # [i] is that of rows[i - 1] and rows[i]

    def follow(self, row: int, kept_pages: int) -> None:
        """Call after a row's table has changed behind its first `kept_pages`."""
        place = self.rows.index(row)
        around = self.common_pages[place : place + 2]
        if kept_pages > max(around):
            return  # it parts from both neighbours before the change
        self.moves += 1
        del self.rows[place]
        self.common_pages[place : place + 2] = [min(around)]

        tables, table = self._tables, self._tables[row]
        place = bisect_left(self.rows, table, key=tables.__getitem__)
        before = tables[self.rows[place - 1]] if place else b""
        after = tables[self.rows[place]] if place < len(self.rows) else b""
        self.rows.insert(place, row)
        self.common_pages[place : place + 1] = [
            count_common_pages(each, table) for each in (before, after)
        ]


def count_common_pages(first: bytes, second: bytes) -> int:
    """How many pages two tables begin with alike."""
    if second.startswith(first):
        return len(first) // _PAGE_BYTES
    if first.startswith(second):
        return len(second) // _PAGE_BYTES
    pages = min(len(first), len(second)) // _PAGE_BYTES
    differs = np.frombuffer(first, np.int32, pages) != np.frombuffer(second, np.int32, pages)
    return int(differs.argmax())
