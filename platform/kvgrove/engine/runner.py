"""Runs a plan on the model: the only part of a step that touches tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.engine.plan import Move, Plan
from kvgrove.engine.sampler import Draw, Samples
from kvgrove.kernels.interface import Batch, KVPool
from kvgrove.models.decoder import Decoder

# A move reads all layers of these at once, in float32.
_MOVED_TOKENS_AT_ONCE = 32


class Runner:
    def __init__(self, decoder: Decoder, pool: KVPool, page_tokens: int) -> None:
        self._decoder = decoder
        self._pool = pool
        self._page_tokens = page_tokens
        self._logits = self._sampled_ids = torch.empty(0)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        """Launch the plan's work. Every rank calls it with the same plan."""
        for copy in plan.copies:
            self._pool.copy_page(copy.source, copy.target, copy.tokens)
        chunks = plan.chunks
        for chunk in chunks:
            if chunk.move is not None:
                self._move(chunk.move, chunk.pages)
        batch = Batch.pack(
            [(chunk.start, len(chunk.token_ids), chunk.pages) for chunk in chunks],
            self._page_tokens,
        )
        token_ids = torch.tensor([token for chunk in chunks for token in chunk.token_ids])
        last_rows = batch.query_starts[1:] - 1
        sample_rows = torch.from_numpy(last_rows[[chunk.samples for chunk in chunks]]).long()
        awaited = {
            int(row): chunk.awaited_row
            for row, chunk in zip(last_rows, chunks, strict=True)
            if chunk.awaited_row is not None
        }
        if awaited:
            group, device = self._decoder.group, self._decoder.backend.device
            token_ids = token_ids.to(device)
            if group.rank == 0:
                token_ids[list(awaited)] = self._sampled_ids[list(awaited.values())]
            token_ids = group.share(token_ids)
        self._logits = self._decoder.forward(token_ids, batch, self._pool, sample_rows)

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> Samples:
        """On the leader, once after each `forward`, with a draw for each chunk that samples."""
        samples = Samples(self._logits, draws)
        self._logits, self._sampled_ids = torch.empty(0), samples.token_ids
        return samples

    def _move(self, move: Move, pages: list[int]) -> None:
        source = move.source
        turn = self._decoder.turn(move.start - move.skipped_tokens - source.position)
        first = source.position % self._page_tokens + move.skipped_tokens
        for done in range(0, move.tokens, _MOVED_TOKENS_AT_ONCE):
            offsets = np.arange(done, min(done + _MOVED_TOKENS_AT_ONCE, move.tokens))
            sources = self._slots(source.pages, first + offsets)
            self._pool.move(sources, self._slots(pages, move.start + offsets), turn)

    def _slots(self, pages: list[int], places: NDArray[np.int64]) -> NDArray[np.int64]:
        rows, offsets = np.divmod(places, self._page_tokens)
        slots: NDArray[np.int64] = np.array(pages, np.int64)[rows] * self._page_tokens + offsets
        return slots
