"""A model's cache memory: one array of equal pages, which hold its KV and its recurrent state."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.interface import (
    Attention,
    Backend,
    Batch,
    FixedAttention,
    FixedStep,
    KVShape,
    Rotary,
)
from kvgrove.kernels.ops import StateUnits
from kvgrove.kernels.page_layout import GroupSize, PageLayout, PoolPlace, lay_out
from kvgrove.kernels.page_transfers import PageTransfers, StreamedTransfers
from kvgrove.kernels.state import FixedRecurrentState, RecurrentState, StateRoom

_READY_TOKENS = 16_384  # an idle cache is prepared this far beyond what has been used


def layout_on(
    backend: Backend,
    shapes: Sequence[KVShape],
    states: Sequence[StateUnits] = (),
    context_tokens: int = 0,
) -> PageLayout:
    """`lay_out`, for the groups as this back end stores them."""
    groups = [
        GroupSize(shape.layers, backend.page_bytes(shape) // shape.layers, shape.window)
        for shape in shapes
    ]
    return lay_out(shapes[0].page_tokens, groups, states, context_tokens)


class KVCache:
    """It has a pool for each of the layout's places. By default that is one for each group."""

    def __init__(
        self,
        backend: Backend,
        shapes: Sequence[KVShape],
        pages: int,
        layout: PageLayout | None = None,
    ) -> None:
        self.layout = layout = layout or layout_on(backend, shapes)
        self.memory = backend.page_memory(pages, layout.page_bytes)
        self.pools = [
            backend.kv_pool(
                shapes[place.group].of_layers(place.layers),
                self.memory.pages[:, place.start_byte : place.stop_byte],
            )
            for place in layout.pools
        ]
        self._state_gaps = layout.state_gaps()
        self._used_pages = 0
        self._transfers = PageTransfers(self.memory, torch.empty(0))

    @property
    def page_format(self) -> str:
        """Caches can take each other's pages only if this is equal."""
        described = repr([(pool.shape, pool.arrangement()) for pool in self.pools])
        if self.layout.has_state:
            described += repr(self.layout)
        return blake2b(described.encode(), digest_size=16).hexdigest()

    @property
    def page_bytes(self) -> int:
        return self.layout.page_bytes

    def open_transfers(self, host: Tensor) -> PageTransfers:
        """Copies to and from uint8 [slots, page_bytes]. Call it once. Raises StartError."""
        kind = StreamedTransfers if self.memory.pages.is_cuda else PageTransfers
        self._transfers = kind(self.memory, host)
        return self._transfers

    @torch.inference_mode()
    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Whole pages, all at once: a page may be both a source and a target."""
        moved = [pair for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]
        if moved:
            self._transfers.before_writing(targets)
            self.memory.copy(*zip(*moved, strict=True))

    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotations: Sequence[Rotary]
    ) -> None:
        """`KVPool.move`, with a rotation for each group. Not for a model that has state."""
        self._transfers.before_writing((targets // self.layout.page_tokens).tolist())
        for pool, rotation in zip(self.pools, rotations, strict=True):
            pool.move(sources, targets, rotation)

    def begin(self, batch: Batch) -> None:
        """Call before each step.

        A snapshot goes to the tiers with bytes that its sequence never wrote. Those are cleared
        here when the sequence first uses a page, so that they are not another tenant's leftovers.
        """
        page_tokens = self.layout.page_tokens
        self._used_pages = max(self._used_pages, int(batch.slots.max()) // page_tokens + 1)
        if self._transfers.is_busy:
            self._transfers.before_writing(_written_pages(batch, page_tokens))
        if not self.layout.has_state:
            return
        begins_page = batch.positions % page_tokens == 0
        if begins_page.any():
            slots = np.concatenate([each.slots[begins_page] for each in (batch, *batch.windows)])
            self.memory.clear(np.unique(slots // page_tokens))
        if (state := batch.state) is not None:
            tables = np.concatenate((state.tables[state.is_fresh != 0], state.save_tables))
            for (start, stop), columns in self._state_gaps.items() if len(tables) else ():
                self.memory.clear(np.unique(tables[:, columns]), start, stop)

    def attention(self, batch: Batch) -> list[Attention]:
        """One for each pool."""
        places = zip(self.pools, self.layout.pools, strict=True)
        return [pool.attention(_batch_at(place, batch)) for pool, place in places]

    def recurrent_state(self, batch: Batch) -> RecurrentState | None:
        if batch.state is None:
            return None
        floats = self.memory.pages.view(torch.float32)
        return RecurrentState(floats, self.layout.states, batch.state)

    def fixed_state(
        self, step: FixedStep, saves: int, scratch_page: int
    ) -> FixedRecurrentState | None:
        """For steps that write at most so many snapshots."""
        layout = self.layout
        if not layout.recurrent_pages:
            return None
        floats = self.memory.pages.view(torch.float32)
        room = StateRoom(step.sequences, step.most_rows, saves, layout.recurrent_pages)
        return FixedRecurrentState(floats, layout.states, step.buffer, room, scratch_page)

    def fixed_attention(self, step: FixedStep) -> list[FixedAttention] | None:
        """One for each pool, to be filled by `load`."""
        read_tokens = self.layout.window_tokens - 1 + step.most_rows
        window_pages = -(-read_tokens // self.layout.page_tokens) + 1
        in_window = replace(step, table_pages=window_pages, store=None)
        groups = [
            pool.fixed_attention(step if place.column is None else in_window)
            for pool, place in zip(self.pools, self.layout.pools, strict=True)
        ]
        fixed = [each for each in groups if each is not None]
        return fixed if len(fixed) == len(groups) else None

    def load(self, attention: Sequence[FixedAttention], batch: Batch) -> None:
        for fixed, place in zip(attention, self.layout.pools, strict=True):
            fixed.load(_batch_at(place, batch))

    def prepare(self) -> bool:
        """Do a few milliseconds of what would slow a later step. False if there is nothing."""
        return self.memory.prepare(self._used_pages + _READY_TOKENS // self.layout.page_tokens)


def _written_pages(batch: Batch, page_tokens: int) -> list[int]:
    written: list[NDArray[np.integer]] = [
        each.slots // page_tokens for each in (batch, *batch.windows)
    ]
    if batch.state is not None:
        written += [batch.state.tables.ravel(), batch.state.save_tables.ravel()]
    pages: list[int] = np.unique(np.concatenate(written)).tolist()
    return pages


def _batch_at(place: PoolPlace, batch: Batch) -> Batch:
    return batch if place.column is None else batch.windows[place.column]
