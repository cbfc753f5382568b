"""Runs a plan on the model: the only part of a step that touches tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.engine.cuda_graphs import StepGraphs
from kvgrove.engine.packing import Packed, pack
from kvgrove.engine.plan import Chunk, Move, Plan
from kvgrove.engine.sampling.inputs import SamplingRow
from kvgrove.engine.sampling.sampler import Sampler, Samples, sample_with_torch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.page_tables import TableStore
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
        graphs: StepGraphs | None = None,
        tables: TableStore | None = None,
        *,
        sampler: Sampler = sample_with_torch,
    ) -> None:
        self._decoder = decoder.over(pool.layout)
        self.pool = pool
        self._page_tokens = page_tokens
        self._state = pool.layout.state_size()
        self.graphs = graphs
        self.sampler = sampler
        self._tables = tables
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
        graphs, device = self.graphs, self._decoder.backend.device
        if graphs and (bucket := graphs.bucket_for(chunks)):
            step = self._begin(graphs.padded(chunks, bucket))
            uploaded = graphs.load(bucket, step)
            if len(step.awaited_rows):
                self._fill_awaited(*uploaded)
            self._logits = graphs.replay(bucket)[: len(step.sample_rows)]
            return
        step = self._begin(chunks)
        token_ids = upload(step.token_ids, device)
        if len(step.awaited_rows):
            rows = upload(np.array([step.awaiting_rows, step.awaited_rows]), device)
            self._fill_awaited(token_ids, *rows)
        self._logits = self._decoder.run(
            token_ids,
            upload(step.batch.positions, device),
            self.pool.attention(step.batch),
            upload(step.sample_rows, device),
            self.pool.recurrent_state(step.batch),
        )

    def _begin(self, chunks: list[Chunk]) -> Packed:
        step = pack(chunks, self._page_tokens, self._state, self._tables)
        self.pool.begin(step.batch)
        return step

    def _fill_awaited(self, token_ids: Tensor, rows: Tensor, awaited_rows: Tensor) -> None:
        """Put in the tokens that the host has yet to see. The tensors are those of `Packed`."""
        group = self._decoder.group
        if group.rank == 0:
            token_ids.index_copy_(0, rows, self._sampled_ids.index_select(0, awaited_rows))
        group.share(token_ids)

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
