"""Runs a plan on the model: the only part of a step that touches tensors."""

from collections.abc import Sequence

import torch

from kvgrove.engine.plan import Plan
from kvgrove.engine.sampler import Draw, Sampled, sample
from kvgrove.kernels.interface import Batch, KVPool
from kvgrove.models.decoder import Decoder


class Runner:
    def __init__(self, decoder: Decoder, pool: KVPool, page_tokens: int) -> None:
        self._decoder = decoder
        self._pool = pool
        self._page_tokens = page_tokens

    @torch.inference_mode()
    def run(self, plan: Plan, draws: Sequence[Draw]) -> list[Sampled]:
        """Compute the plan's chunks. `draws` has one entry for each chunk that samples."""
        for copy in plan.copies:
            self._pool.copy_page(copy.source, copy.target, copy.tokens)
        chunks = plan.chunks
        batch = Batch.pack(
            [(chunk.start, len(chunk.token_ids), chunk.pages) for chunk in chunks],
            self._page_tokens,
        )
        token_ids = torch.tensor([token for chunk in chunks for token in chunk.token_ids])
        last_rows = batch.query_starts[1:] - 1
        sample_rows = torch.from_numpy(last_rows[[chunk.samples for chunk in chunks]]).long()
        logits = self._decoder.forward(token_ids, batch, self._pool, sample_rows)
        return sample(logits, draws) if draws else []
