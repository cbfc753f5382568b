"""A model's KV memory: a pool for each group of like layers, all with the same page numbers."""

from collections.abc import Callable, Sequence
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.kernels.interface import Attention, Backend, Batch, FixedAttention, KVShape, Rotary
from kvgrove.kernels.transfers import Download, upload


class KVCache:
    """Each method does for all the pools what `KVPool` describes."""

    def __init__(self, backend: Backend, shapes: Sequence[KVShape], pages: int) -> None:
        self.pools = [backend.kv_pool(shape, pages) for shape in shapes]

    @property
    def page_format(self) -> str:
        """Caches can take each other's pages only if this is equal."""
        described = repr([(pool.shape, pool.arrangement()) for pool in self.pools])
        return blake2b(described.encode(), digest_size=16).hexdigest()

    @property
    def page_bytes(self) -> int:
        return sum(pool.paged()[:, 0].numel() for pool in self.pools)

    @torch.inference_mode()
    def export_pages(self, pages: list[int]) -> Callable[[], memoryview]:
        """Launch a copy of whole pages, which work that is launched later cannot change.

        What it returns waits for the copy, in any thread, and gives the pages one after another.
        """
        paged = [pool.paged() for pool in self.pools]
        stacks = [torch.stack([each[:, page] for page in pages]).flatten(1) for each in paged]
        exported = stacks[0] if len(stacks) == 1 else torch.cat(stacks, dim=1)
        download, is_cuda = Download(exported.flatten()), exported.is_cuda
        # Pinned memory is scarce, and comes in powers of two.
        return lambda: (download.result().copy() if is_cuda else download.result()).data

    @torch.inference_mode()
    def import_pages(self, pages: list[int], data: memoryview) -> None:
        """Launch the filling of pages with what `export_pages` gave for as many."""
        paged = [pool.paged() for pool in self.pools]
        values = upload(np.frombuffer(data, np.uint8), paged[0].device).view(len(pages), -1)
        parts = values.split_with_sizes([each[:, 0].numel() for each in paged], dim=1)
        for each, part in zip(paged, parts, strict=True):
            for page, value in zip(pages, part, strict=True):
                each[:, page] = value.view(len(each), -1)

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        for pool in self.pools:
            pool.copy_page(source, target, tokens)

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotations: Sequence[Rotary]
    ) -> None:
        for pool, rotation in zip(self.pools, rotations, strict=True):
            pool.move(sources, targets, rotation)

    def attention(self, batch: Batch) -> list[Attention]:
        return [pool.attention(batch) for pool in self.pools]

    def fixed_attention(self, rows: int, table_pages: int) -> list[FixedAttention] | None:
        groups = [pool.fixed_attention(rows, table_pages) for pool in self.pools]
        fixed = [each for each in groups if each is not None]
        return fixed if len(fixed) == len(groups) else None

    def prepare(self) -> bool:
        return any(pool.prepare() for pool in self.pools)
