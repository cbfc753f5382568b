"""The memory of the page pool, as bytes: what is done to whole pages, whatever they hold."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.transfers import upload

Pages = Sequence[int] | NDArray[np.int32] | NDArray[np.int64]


class PageMemory:
    """Nothing here waits for the device."""

    def __init__(self, pages: Tensor) -> None:
        self.pages = pages  # uint8 [pages, page_bytes]. Its stride(0) may be more than its width
        self._words = pages.view(torch.int32)  # torch indexes element by element

    def gather(self, pages: Pages) -> Tensor:
        """A copy: uint8 [len(pages), page_bytes]."""
        return self._words.index_select(0, self._index(pages)).view(torch.uint8)

    def scatter(self, pages: Pages, values: Tensor) -> None:
        self._words.index_copy_(0, self._index(pages), values.view(torch.int32))

    def copy(self, sources: Pages, targets: Pages) -> None:
        """All at once: a page may be both a source and a target."""
        self.scatter(targets, self.gather(sources))

    def clear(self, pages: Pages, start_word: int = 0, stop_word: int | None = None) -> None:
        """Zero these 4-byte words of each page."""
        self._words[:, start_word:stop_word].index_fill_(0, self._index(pages), 0)

    def prepare(self, pages: int) -> bool:
        """Do a few milliseconds of what would slow the first use of so many leading pages.

        False if there is nothing to do.
        """
        return False

    def _index(self, pages: Pages) -> Tensor:
        return upload(np.array(pages, np.int64), self.pages.device)
