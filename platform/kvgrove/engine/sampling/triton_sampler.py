"""The host's side of the Triton sampler: one upload for a step, then the kernels' launches.

The upload is a table with a row for each row of logits (`kernels.sampling.Column`), followed by the
lists that the table names. It holds only those tokens of a sequence that its slot has yet to count.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.engine.sampling.inputs import Rows, SamplingRow, wanted_logprobs
from kvgrove.engine.sampling.penalties import Penalties
from kvgrove.engine.sampling.sampler import Samples
from kvgrove.engine.sampling.slots import PenaltySlots
from kvgrove.kernels.page_tables import Integers
from kvgrove.kernels.sampling import ROW_WORDS, Column
from kvgrove.kernels.transfers import upload_joined
from kvgrove.kernels.triton.sampling.launch import SamplingKernels

# So that a few sequences and their drafts fit one launch, and a second launch's rows are aligned.
_SLOT_MULTIPLE = 32
_MOST_LAUNCH_ROWS = 256  # bounds the kernels' scratch memory


class TritonSampler:
    """A `Sampler` that keeps the token counts and biases of `sequences` sequences on the device."""

    def __init__(self, device: torch.device, vocab: int, sequences: int) -> None:
        slots = -(-sequences // _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        self._launch_rows = min(slots, _MOST_LAUNCH_ROWS)
        self._slots = PenaltySlots(slots)
        self._kernels = SamplingKernels(device, vocab, slots, self._launch_rows)

    def __call__(self, logits: Tensor, requests: Sequence[SamplingRow]) -> Samples:
        token_ids = logits.new_empty(len(requests), dtype=torch.int64)
        table = np.frombuffer(bytearray().join([each.packed for each in requests]), np.int32)
        table = table.reshape(-1, ROW_WORDS)
        wanted, records = {}, None
        if logprob_rows := table[:, Column.LOGPROBS].nonzero()[0].tolist():
            wanted = wanted_logprobs({row: requests[row] for row in logprob_rows})
            alternatives = min(max(wanted.values()), logits.shape[1])
            records = logits.new_zeros((len(wanted), 1 + 2 * alternatives), dtype=torch.float64)
            table[logprob_rows, Column.RECORD] = range(len(wanted))
        for start in range(0, len(requests), self._launch_rows):
            rows = slice(start, start + self._launch_rows)
            step = _StepTable(table[rows], requests[rows], self._slots)
            uploaded = upload_joined(step.parts, logits.device).view(torch.int32)
            self._kernels.launch(logits[rows], table[rows], uploaded, token_ids[rows], records)
        return Samples(token_ids, wanted, records)


class _StepTable:
    """Sets the columns of `table` that change at each step, and collects the lists they name."""

    def __init__(
        self, table: NDArray[np.int32], requests: Sequence[SamplingRow], slots: PenaltySlots
    ) -> None:
        self.parts: list[bytes | memoryview] = [table.data.cast("B")]  # of the upload
        self._table = table
        self._words = table.size
        lengths = array("i", [len(each.tokens) for each in requests])
        table[:, Column.POSITION] = lengths
        if any([each.draft or each.allowed for each in requests]):  # noqa: C419 (a list is faster)
            self._add_drafts({row: each.draft for row, each in enumerate(requests) if each.draft})
            self._add_masks({row: x.allowed for row, x in enumerate(requests) if x.allowed})
        if len(rows := table[:, Column.EDITS].nonzero()[0]):
            all_penalties = [each.penalties for each in requests if each.penalties is not None]
            self._add_penalties(rows, all_penalties, np.frombuffer(lengths, np.int32)[rows], slots)

    def _add_masks(self, masks: dict[int, bytes]) -> None:
        if not masks:
            return
        words = [each + bytes(-len(each) % 4) for each in masks.values()]
        self._name_lists(Column.MASK, list(masks), [len(each) // 4 for each in words])
        self.parts += words

    def _add_drafts(self, drafts: dict[int, tuple[int, ...]]) -> None:
        if not drafts:
            return
        self._name_lists(Column.DRAFT, list(drafts), list(map(len, drafts.values())))
        self.parts.append(array("I", chain.from_iterable(drafts.values())).tobytes())
        self._table[:, Column.POSITION] += self._table[:, Column.DRAFT + 1]

    def _add_penalties(
        self, rows: Rows, all_penalties: list[Penalties], lengths: Integers, slots: PenaltySlots
    ) -> None:
        row_slots, changed = slots.assign(all_penalties)
        for place in changed:
            self._clear_slot(rows[place], all_penalties[place])
        self._table[rows, Column.SLOT] = row_slots

        # Of the rows that share a slot, the first takes the new tokens. It is the one that clears.
        counts = slots.take_new_tokens(row_slots, lengths)
        self._name_lists(Column.NEW_OUTPUT, rows, counts)
        if (counts == 1).all():
            self.parts.append(array("I", [each.tokens[-1] for each in all_penalties]).tobytes())
            return
        pairs = zip(all_penalties, (lengths - counts).tolist(), strict=True)
        self.parts.append(b"".join([each.tokens[start:] for each, start in pairs]))

    def _clear_slot(self, row: int, penalties: Penalties) -> None:
        self._table[row, Column.CLEARS_SLOT] = 1
        if penalties.sampling.repetition_penalty != 1:
            prompt = penalties.tokens[: penalties.prompt_tokens]
            self._add_list(Column.PROMPT, row, prompt.tobytes())
        if penalties.sampling.logit_bias:
            token_ids, values = penalties.biases
            words = token_ids.astype(np.int32).tobytes() + values.tobytes()
            self._add_list(Column.BIASES, row, words)

    def _add_list(self, column: Column, row: int, words: bytes) -> None:
        self._table[row, column : column + 2] = self._words, len(words) // 4
        self._words += len(words) // 4
        self.parts.append(words)

    def _name_lists(
        self, column: Column, rows: Rows | list[int], lengths: Integers | list[int]
    ) -> None:
        """Name a list for each of `rows`. The caller then adds them to `parts`, in that order."""
        counts = np.asarray(lengths)
        ends = counts.cumsum() + self._words
        self._table[rows, column] = ends - counts
        self._table[rows, column + 1] = counts
        self._words = int(ends[-1])
