"""A step's integers on the device, in one buffer that one copy fills."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.kernels.interface import Batch
from kvgrove.kernels.transfers import upload_into
from kvgrove.kernels.triton.tiles import TILE_FIELDS, Work


class WorkList:
    """Kernels take these views unspecialised, since their alignment varies.

    `tiles` and `merges` begin with their count, so a grid need not fit the batch. Until it is
    filled, the list has nothing to attend to and writes every token to slot 0.
    """

    def __init__(
        self, device: torch.device, tokens: int, tiles: list[int], table_entries: int
    ) -> None:
        # The page tables come last, so that their unused room is not copied.
        sizes = [2 * tokens, tokens, tokens, tokens + 1, 1 + tokens]
        sizes += [*(1 + count * TILE_FIELDS for count in tiles), table_entries]
        self._sizes = sizes
        self._starts = [0, *accumulate(sizes[:-1])]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        views = self._buffer.split_with_sizes(sizes)
        self.slots = views[0].view(torch.int64)
        self.positions, self.members, self.part_starts, self.merges = views[1:5]
        self.tiles, self.page_tables = views[5:-1], views[-1]

    @torch.inference_mode()
    def fill(self, batch: Batch, work: Work) -> None:
        """Queues the copy behind the steps that still read the buffer, and does not wait."""
        sections: list[NDArray[Any]] = [
            batch.slots.view(np.int32),
            batch.positions,
            work.members,
            work.part_starts,
            *map(_counted, (work.merged_tokens, *work.tiles)),
            work.page_tables,
        ]
        host = np.empty(self._starts[-1] + work.page_tables.size, np.int32)
        for start, size, section in zip(self._starts, self._sizes, sections, strict=True):
            if section.size > size:
                raise ValueError(f"a work list has room for {size} integers, not {section.size}")
            host[start : start + section.size].reshape(section.shape)[...] = section
        upload_into(self._buffer[: len(host)], host)


def _counted(rows: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(([len(rows)], rows.ravel()))
