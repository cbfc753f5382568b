"""Runs a plan on the model: the only part of a step that touches tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.engine.cuda_graphs import DecodeGraphs
from kvgrove.engine.packing import Packed, pack
from kvgrove.engine.plan import Chunk, Move, Plan
from kvgrove.engine.sampling.inputs import SamplingRow
from kvgrove.engine.sampling.sampler import Sampler, Samples, sample_with_torch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.transfers import upload
from kvgrove.models.decoder import Decoder

# A move reads all layers of these at once, in float32.
_MOVED_TOKENS_AT_ONCE = 32


class Runner:
    """It only launches work. Nothing waits for the device before `Samples.result`."""

    def __init__(
        self,
        decoder: Decoder,
        pool: KVCache,
        page_tokens: int,
        graphs: DecodeGraphs | None = None,
        *,
        sampler: Sampler = sample_with_torch,
    ) -> None:
        self._decoder = decoder.over(pool.layout)
        self.pool = pool
        self._page_tokens = page_tokens
        self._state = pool.layout.state_size()
        self.graphs = graphs
        self.sampler = sampler
        self._logits = self._sampled_ids = torch.empty(0)

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        """Launch the plan's work. Every rank calls it with the same plan."""
        for copy in plan.copies:
            # Attention ignores the slots past the tokens that are wanted.
            self.pool.copy_pages([copy.source], [copy.target])
        for load in plan.loads:
            self.pool.copy_pages(load.sources, load.targets)
        self._compute(plan.chunks)
        for save in plan.saves:
            self.pool.copy_pages(save.sources, save.targets)

    @torch.inference_mode()
    def sample(self, requests: Sequence[SamplingRow]) -> Samples:
        """On the leader, once after each `forward`, for the rows that sample."""
        samples = self.sampler(self._logits, requests)
        self._logits, self._sampled_ids = torch.empty(0), samples.token_ids
        return samples

    @torch.inference_mode()
    def copy_logits(self, row: int) -> Tensor:
        """Before `sample`: the logits of a row that cannot be sampled yet."""
        return self._logits[row].clone()

    @torch.inference_mode()
    def sample_deferred(self, logits: list[Tensor], requests: Sequence[SamplingRow]) -> Samples:
        return self.sampler(torch.stack(logits), requests)

    def _compute(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.move is not None:
                self._move(chunk.move, np.frombuffer(chunk.page_table, np.int32))
        padded = self.graphs and self.graphs.padded(chunks)
        step = pack(padded or chunks, self._page_tokens, self._state)
        self.pool.begin(step.batch)
        if self.graphs and padded:
            self._logits = self.graphs.replay(self._token_ids(step), step.batch)[: len(chunks)]
            return
        device = self._decoder.backend.device
        self._logits = self._decoder.run(
            self._token_ids(step),
            upload(step.batch.positions, device),
            self.pool.attention(step.batch),
            upload(step.sample_rows, device),
            self.pool.recurrent_state(step.batch),
        )

    def _token_ids(self, step: Packed) -> Tensor:
        """On the device, where the tokens that the host has yet to see are filled in."""
        group, device = self._decoder.group, self._decoder.backend.device
        token_ids = upload(step.token_ids, device)
        if not step.awaited.size:
            return token_ids
        if group.rank == 0:
            rows, sources = upload(step.awaited, device)
            token_ids.index_copy_(0, rows, self._sampled_ids.index_select(0, sources))
        return group.share(token_ids)

    def _move(self, move: Move, pages: NDArray[np.int32]) -> None:
        source = move.source
        rotations = self._decoder.key_rotations(move.start - move.skipped_tokens - source.position)
        first = source.position % self._page_tokens + move.skipped_tokens
        for done in range(0, move.tokens, _MOVED_TOKENS_AT_ONCE):
            offsets = np.arange(done, min(done + _MOVED_TOKENS_AT_ONCE, move.tokens))
            sources = self._slots(source.pages, first + offsets)
            self.pool.move(sources, self._slots(pages, move.start + offsets), rotations)

    def _slots(
        self, pages: list[int] | NDArray[np.int32], places: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        rows, offsets = np.divmod(places, self._page_tokens)
        slots: NDArray[np.int64] = np.array(pages, np.int64)[rows] * self._page_tokens + offsets
        return slots
