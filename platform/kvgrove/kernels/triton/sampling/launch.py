"""The sampler's memory on the device, and the launches of a step.

    update_slots          if a row has a penalty or a bias
    score_blocks
    total_over_pivots     if a row has top-k or top-p
    collect_candidates    likewise
    choose_tokens
    record_logprobs       if a row wants logprobs

Rows of any kind share a launch, since each program branches on its row of the table. So each kernel
has one compiled form.
"""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.sampling import ROW_WORDS, Column
from kvgrove.kernels.triton.layer import padded
from kvgrove.kernels.triton.sampling import choice, cutoffs, scores
from kvgrove.kernels.triton.sampling.rows import BLOCK_GROUPS, BLOCK_TOKENS, SUMMARIES


class SamplingKernels:
    """Holds `slots` sequences' counts and biases, and samples up to `most_rows` rows at once."""

    def __init__(self, device: torch.device, vocab: int, slots: int, most_rows: int) -> None:
        self._vocab = vocab
        self._blocks = -(-vocab // BLOCK_TOKENS.value)
        self._groups = padded(self._blocks) * BLOCK_GROUPS.value
        self._counts = torch.empty((slots, vocab), dtype=torch.int32, device=device)
        self._biases = torch.empty((slots, vocab), dtype=torch.float32, device=device)
        self._summaries = self._biases.new_empty((most_rows, SUMMARIES.value, self._groups))
        self._brackets = self._biases.new_empty((most_rows, cutoffs.bracket_values(self._groups)))
        if not triton.knobs.runtime.interpret:
            self._warm_up()

    def launch(
        self,
        logits: Tensor,
        host_table: NDArray[np.int32],
        table: Tensor,
        token_ids: Tensor,
        records: Tensor | None,
    ) -> None:
        """Fill `token_ids`, and the `records` that the table names.

        `table` is `host_table` on the device, followed by its lists.
        """
        if logits.dtype != torch.float32 or logits.shape != (len(host_table), self._vocab):
            raise ValueError(
                f"expected float32 logits of shape {(len(host_table), self._vocab)}, "
                f"not {logits.dtype} of shape {tuple(logits.shape)}"
            )
        greatest = host_table.max(axis=0).tolist()
        least_top_p = host_table[:, Column.TOP_P].view(np.float32).min()
        self._launch(
            logits.contiguous(),
            table,
            token_ids,
            records,
            has_slots=greatest[Column.EDITS] > 0,
            has_masks=greatest[Column.MASK + 1] > 0,
            has_cutoffs=greatest[Column.TOP_K] > 0 or least_top_p < 1,
        )

    def _warm_up(self) -> None:
        """Compile every kernel. A table of zeros is one greedy row."""
        logits = self._biases.new_zeros((1, self._vocab))
        token_ids = logits.new_empty(1, dtype=torch.int64)
        records = logits.new_empty((1, 1), dtype=torch.float64)
        table = self._counts.new_zeros(ROW_WORDS)
        self._launch(
            logits, table, token_ids, records, has_slots=True, has_masks=True, has_cutoffs=True
        )

    def _launch(
        self,
        logits: Tensor,
        table: Tensor,
        token_ids: Tensor,
        records: Tensor | None,
        *,
        has_slots: bool,
        has_masks: bool,
        has_cutoffs: bool,
    ) -> None:
        rows, vocab = logits.shape
        counts, biases = self._counts, self._biases
        summaries, brackets = self._summaries, self._brackets
        # The logits stand in for scratch memory that no row will touch.
        edited = torch.empty_like(logits) if has_slots or has_masks else logits
        candidates = logits.new_empty((rows, 2, vocab)) if has_cutoffs else logits
        by_row, by_block = (rows,), (self._blocks, rows)
        # A fused multiply-add would round a penalty otherwise than torch does.
        shared = {"vocab": vocab, "GROUPS": self._groups, "enable_fp_fusion": False}
        summarised = (logits, table, edited, summaries, brackets)

        if has_slots:
            scores.update_slots[by_row](table, counts, biases, vocab, num_warps=8)
        scores.score_blocks[by_block](
            logits, table, counts, biases, edited, summaries, **shared, num_warps=8
        )
        if has_cutoffs:
            cutoffs.total_over_pivots[by_block](*summarised, **shared, num_warps=4)
            cutoffs.collect_candidates[by_block](*summarised, candidates, **shared, num_warps=4)
        # With this many registers, two rows fit a multiprocessor.
        choice.choose_tokens[by_row](
            *summarised, candidates, token_ids, **shared, num_warps=16, maxnreg=64
        )
        if records is not None:
            alternatives = records.shape[1] // 2
            choice.record_logprobs[by_row](
                logits,
                table,
                summaries,
                token_ids,
                records,
                alternatives,
                **shared,
                num_warps=4,
            )
