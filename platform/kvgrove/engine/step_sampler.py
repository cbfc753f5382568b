"""Samples a step's tokens, with its grammar masks and its speculative drafts.

If a sequence's mask is late, its row is *deferred*: the logits are kept, and the sequence sits out
until the mask has come.

A draft is verified by sampling each of its rows just as a step of its own would. Randomness depends
on seed and position alone, so the tokens are those that the sequence would have had anyway.

    rows:     t  d1  d2  d3      t is the sequence's last token, and d its draft
    samples:  x1 x2  x3  x4      x2 holds if x1 = d1, and x3 if x2 = d2 as well
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.output_processor import RequestState
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling.inputs import IGNORED, Sampled, SamplingRow
from kvgrove.engine.sampling.sampler import Samples
from kvgrove.engine.scheduling.chunks import ScheduledChunk
from kvgrove.engine.scheduling.scheduler import Scheduler
from kvgrove.engine.scheduling.sequence import Sequence

# How long all the sequences of a step wait for the masks of some.
MASK_SECONDS = 0.02
# How much of that no other tenant notices, without overlap and with it, when the device is busy.
_FREE_MASK_SECONDS = 0.001
_FREE_OVERLAPPED_MASK_SECONDS = 0.005

# Sees the rows of each step before they are sampled, and returns those to sample in their place.
RowProcessor = Callable[[list[SamplingRow]], list[SamplingRow]]


class StepResult(NamedTuple):
    new_tokens: dict[int, list[int]]  # by sequence id
    sampled: list[Sampled]  # in the same order
    # Take these after adding the others, and add each before taking the next.
    accepted_drafts: Iterator[tuple[Sequence, Sampled]]
    prefilled: list[int]  # the sequences that generate nothing, and whose prompts are now computed


class _DeferredRow(NamedTuple):
    scheduled: ScheduledChunk
    logits: Tensor


@dataclass(slots=True)
class _DraftedRows:
    scheduled: ScheduledChunk
    usable_rows: int = 0  # under a grammar, a row that has no mask is wasted


class StepSampler:
    """For each step, call `prepare`, `launch` and `result`, once the step before is committed.

    The forward pass is launched at any time before `launch`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        requests: Mapping[int, RequestState],
        grammars: GrammarClient,
        *,
        overlaps: bool = False,
        process_rows: RowProcessor | None = None,
    ) -> None:
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._scheduler = scheduler
        self._runner = runner
        self._requests = requests
        self._grammars = grammars
        self._free_mask_seconds = _FREE_OVERLAPPED_MASK_SECONDS if overlaps else _FREE_MASK_SECONDS
        self._process_rows = process_rows or (lambda rows: rows)
        self._samples: Samples | None = None  # launched, and yet to be read
        self._deferred: dict[int, _DeferredRow] = {}  # by sequence id
        self._drafts: list[_DraftedRows] = []

    def prepare(self) -> None:
        """Note the step's drafts, so that their masks are computed during the forward pass."""
        (step,) = self._scheduler.in_flight
        self._drafts = [_DraftedRows(scheduled) for scheduled in step if scheduled.chunk.draft]
        for draft in self._drafts:
            chunk = draft.scheduled.chunk
            self.drafted_tokens += len(chunk.draft)
            if (request := self._verifier(draft)) and request.has_grammar:
                self._grammars.request_draft_masks(chunk.sequence_id, chunk.draft)

    def launch(self) -> None:
        """Launch the sampling of the one step that is in flight."""
        (step,) = self._scheduler.in_flight
        rows: list[SamplingRow] = []
        guided: dict[int, ScheduledChunk] = {}  # by row
        for scheduled in step:
            if not scheduled.chunk.samples:
                continue
            if not scheduled.is_live:
                rows.append(IGNORED)
                continue
            request = self._requests[scheduled.chunk.sequence_id]
            if request.has_grammar:
                guided[len(rows)] = scheduled
            rows.append(request.sampling_row())
        if guided:
            self._apply_masks(rows, guided)
        self._samples = self._runner.sample(self._process_rows(rows + self._draft_rows()))

    def result(self) -> StepResult:
        """Wait for the sampling that was launched."""
        assert self._samples is not None
        samples = iter(self._samples.result())
        self._samples = None
        new_tokens, taken, prefilled = {}, [], []
        deferred = {id(row.scheduled) for row in self._deferred.values()}
        for scheduled in self._scheduler.in_flight[0]:
            chunk = scheduled.chunk
            if chunk.samples:
                sampled = next(samples)
                if scheduled.is_live and not (deferred and id(scheduled) in deferred):
                    new_tokens[chunk.sequence_id] = [sampled.token_id]
                    taken.append(sampled)
            elif scheduled.is_live and chunk.stop == len(scheduled.sequence.tokens):
                prefilled.append(chunk.sequence_id)
        return StepResult(new_tokens, taken, self._accepted_drafts(samples), prefilled)

    # GrammarClient

    def count_deferred(self) -> int:
        """Drop the deferred rows of sequences that ended or were preempted, and count the rest."""
        self._deferred = {key: row for key, row in self._deferred.items() if row.scheduled.is_live}
        return len(self._deferred)

    def sample_deferred(self) -> list[tuple[Sequence, Sampled]]:
        """Sample the deferred rows whose masks have come. It waits for the device."""
        sequences, rows, logits = [], [], []
        for sequence_id, deferred in list(self._deferred.items()):
            sequence = deferred.scheduled.sequence
            is_committed = sequence.computed_tokens == len(sequence.tokens)
            if is_committed and (mask := self._grammars.mask(sequence_id)) is not None:
                del self._deferred[sequence_id]
                sequences.append(sequence)
                rows.append(self._requests[sequence_id].sampling_row(mask.bits))
                logits.append(deferred.logits)
        if not rows:
            return []
        samples = self._runner.sample_deferred(logits, self._process_rows(rows))
        return list(zip(sequences, samples.result(), strict=True))

    def _apply_masks(self, rows: list[SamplingRow], guided: dict[int, ScheduledChunk]) -> None:
        """Give each guided row its mask, or defer it."""
        tenant_ids = {each.sequence.namespace.tenant_id for each in self._requests.values()}
        free_seconds = MASK_SECONDS if len(tenant_ids) == 1 else self._free_mask_seconds
        sequence_ids = [scheduled.sequence.id for scheduled in guided.values()]
        self._grammars.wait_for(sequence_ids, MASK_SECONDS, free_seconds)
        for index, scheduled in guided.items():
            sequence_id = scheduled.sequence.id
            if (mask := self._grammars.mask(sequence_id)) is not None:
                rows[index] = self._requests[sequence_id].sampling_row(mask.bits)
            else:
                rows[index] = IGNORED
                logits = self._runner.copy_logits(index)
                self._deferred[sequence_id] = _DeferredRow(scheduled, logits)
                self._scheduler.defer(scheduled.sequence)

    # Speculation

    def _verifier(self, draft: _DraftedRows) -> RequestState | None:
        """Its request, unless an end or a preemption has taken the pages with the draft's KV."""
        sequence = draft.scheduled.sequence
        return self._requests[sequence.id] if sequence.handle is draft.scheduled.handle else None

    def _draft_rows(self) -> list[SamplingRow]:
        """One row for each drafted token."""
        rows = []
        for draft in self._drafts:
            token_ids = draft.scheduled.chunk.draft
            if request := self._verifier(draft):
                masks = [b""] * len(token_ids)
                if request.has_grammar:
                    masks = self._grammars.draft_masks(request.sequence.id, token_ids)
                draft.usable_rows = len(masks)
                for count, mask in enumerate(masks, 1):
                    rows.append(request.sampling_row(mask, token_ids[:count]))
            rows += [IGNORED] * (len(token_ids) - draft.usable_rows)
        return rows

    def _accepted_drafts(self, samples: Iterator[Sampled]) -> Iterator[tuple[Sequence, Sampled]]:
        """The samples of the draft rows, as far as each draft was right."""
        for draft in self._drafts:
            sequence, token_ids = draft.scheduled.sequence, draft.scheduled.chunk.draft
            usable = list(islice(samples, len(token_ids)))[: draft.usable_rows]
            if (request := self._verifier(draft)) is None:
                continue
            for token_id, sampled in zip(token_ids, usable, strict=False):
                if sequence.ended or sequence.tokens[-1] != token_id:
                    break
                if request.next_token_is_forced:
                    break
                self.accepted_tokens += 1
                yield sequence, sampled
