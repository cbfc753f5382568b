"""Which tokens run in the next step. Integers only: no tensors, text or clocks.

One token budget covers the step. Decodes go first. Of what is left, the oldest prompt gets half,
which bounds every wait, and the rest goes to the prompts with the least to compute.

A sequence is admitted with pages for all the tokens it has, so only a decode can run out of
memory. It then preempts the youngest sequence, whose KV stays cached for as long as it can.
"""

from bisect import insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from kvgrove.engine.plan import Chunk, Plan
from kvgrove.engine.sequence import Sequence
from kvgrove_radix.cache import Handle, PageCopy, PrefixCache

# How far into the queue a step looks, so that planning does not slow down with the backlog.
LOOKAHEAD_SEQUENCES = 128

_by_arrival = attrgetter("arrival")


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_sequences: int
    chunked_prefill: bool = True


@dataclass
class _Draft:
    """A plan in the making."""

    budget_tokens: int
    grants: dict[Sequence, int] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    admitting: bool = True

    def grant(self, sequence: Sequence, tokens: int) -> None:
        if tokens > 0:
            self.grants[sequence] = self.grants.get(sequence, 0) + tokens
            self.budget_tokens -= tokens


class Scheduler:
    """Call `plan` and `commit` in turn. `add` and `end` may come at any time."""

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []  # both oldest first
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._in_flight: dict[int, Sequence] = {}
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. At its longest it must fit in the pool, or it would never finish."""
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Drop a sequence, finished or not. Pages that a step in flight names go at its commit."""
        sequence.ended = True
        if sequence.handle is None:
            self.waiting.remove(sequence)
        elif sequence.id not in self._in_flight:
            self._release(sequence)

    def plan(self) -> Plan:
        draft = _Draft(self.limits.step_tokens)
        self._plan_decodes(draft)
        self._plan_prompts(draft)
        chunks = []
        for sequence, tokens in draft.grants.items():
            start = sequence.scheduled_tokens
            sequence.scheduled_tokens += tokens
            self._in_flight[sequence.id] = sequence
            token_ids = sequence.tokens[start : start + tokens].tolist()
            pages = _handle(sequence).pages
            chunks.append(Chunk(sequence.id, start, token_ids, pages, not sequence.pending_tokens))
        return Plan(draft.copies, chunks)

    def commit(self, new_tokens: Mapping[int, list[int]]) -> None:
        """Record that the planned step has run, and what it sampled by sequence id."""
        for sequence in self._in_flight.values():
            was_in_prompt = sequence.computed_tokens < sequence.prompt_tokens
            sequence.forward_tokens += sequence.scheduled_tokens - sequence.computed_tokens
            sequence.computed_tokens = sequence.scheduled_tokens
            sequence.reached_tokens = max(sequence.reached_tokens, sequence.computed_tokens)
            sequence.tokens.extend(new_tokens.get(sequence.id, ()))
            if sequence.ended:
                self._release(sequence)
            elif was_in_prompt or sequence.computed_tokens % self.cache.page_tokens == 0:
                self.cache.publish(_handle(sequence), sequence.tokens, sequence.computed_tokens)
        self._in_flight.clear()

    def _plan_decodes(self, draft: _Draft) -> None:
        # Preemption pops from the end of the list, so it never takes a sequence already planned.
        for sequence in self.running:
            if sequence.pending_tokens == 1 and draft.budget_tokens and self._make_room(sequence):
                draft.grant(sequence, 1)

    def _make_room(self, sequence: Sequence) -> bool:
        """Get a slot for the newest token. Returns False if the sequence itself had to yield."""
        while not self.cache.grow(_handle(sequence), len(sequence.tokens)):
            youngest = self.running[-1]
            self._release(youngest)
            youngest.computed_tokens = youngest.scheduled_tokens = 0
            insort(self.waiting, youngest, key=_by_arrival)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _plan_prompts(self, draft: _Draft) -> None:
        if not draft.budget_tokens:
            return
        prompts = [sequence for sequence in self.running if sequence.pending_tokens > 1]
        if len(self.running) < self.limits.running_sequences:
            prompts = sorted(prompts + self.waiting[:LOOKAHEAD_SEQUENCES], key=_by_arrival)

        for sequence in prompts:
            if self._start(draft, sequence):
                half = -(-draft.budget_tokens // 2)
                pending = sequence.pending_tokens
                draft.grant(
                    sequence, min(pending, half) if self.limits.chunked_prefill else pending
                )
                break

        for sequence in sorted(prompts, key=self._uncached_tokens):
            if draft.budget_tokens <= 0:
                break
            fits = self.limits.chunked_prefill or (
                self._uncached_tokens(sequence) <= draft.budget_tokens
            )
            if fits and self._start(draft, sequence):
                pending = sequence.pending_tokens - draft.grants.get(sequence, 0)
                draft.grant(sequence, min(pending, draft.budget_tokens))

    def _uncached_tokens(self, sequence: Sequence) -> int:
        if sequence.handle is not None:
            return sequence.pending_tokens
        return len(sequence.tokens) - self.cache.lookup(sequence.namespace, sequence.tokens)

    def _start(self, draft: _Draft, sequence: Sequence) -> bool:
        """Whether the sequence can run in this step, admitting it if it is waiting."""
        if sequence.handle is not None:
            return True
        if not draft.admitting or len(self.running) >= self.limits.running_sequences:
            return False
        if self._follows(sequence):
            return False
        # Leave each running sequence a page to decode into, or the newcomer is soon preempted.
        handle = self.cache.acquire(sequence.namespace, sequence.tokens, len(self.running))
        if handle is None:
            draft.admitting = False  # smaller requests would take the pages it is waiting for
            return False
        if handle.copy is not None:
            draft.copies.append(handle.copy)
        sequence.handle = handle
        sequence.computed_tokens = sequence.scheduled_tokens = handle.matched_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = handle.matched_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_arrival)
        return True

    def _follows(self, sequence: Sequence) -> bool:
        """Whether to wait for a running prompt that is computing this one's next tokens.

        The two must share a page beyond what the leader found cached. Otherwise a burst of
        requests that merely open with the same word would be admitted one step after another.
        """
        if not self.cache.shares_prefixes:
            return False
        cached_tokens = self.cache.lookup(sequence.namespace, sequence.tokens)
        for leader in self.running:
            stop = max(cached_tokens + 1, _handle(leader).matched_tokens + self.cache.page_tokens)
            if (
                leader.computed_tokens < stop <= min(leader.prompt_tokens, len(sequence.tokens) - 1)
                and leader.namespace == sequence.namespace
                and leader.tokens[:stop] == sequence.tokens[:stop]
            ):
                return True
        return False

    def _release(self, sequence: Sequence) -> None:
        """The one way out of `running`. What was computed stays cached."""
        handle = _handle(sequence)
        self.cache.publish(handle, sequence.tokens, sequence.computed_tokens)
        self.cache.release(handle)
        sequence.handle = None
        self.running.remove(sequence)


def _handle(sequence: Sequence) -> Handle:
    if sequence.handle is None:
        raise ValueError(f"sequence {sequence.id} is not running")
    return sequence.handle
