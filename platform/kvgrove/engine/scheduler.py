"""Which tokens run in the next step. Integers only: no tensors, text or clocks.

One token budget covers the step. Decodes go first. Of what is left, the oldest prompt gets half,
which bounds every wait, and the rest goes to the prompts with the least to compute.

A sequence is admitted with pages for all the tokens it has, so only a decode can run out of
memory. It then preempts the youngest sequence, whose KV stays cached for as long as it can.
When all sequence slots are taken, a tenant with few preempts the tenant with the most.
"""

from bisect import insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from kvgrove.engine.plan import Chunk, Plan
from kvgrove.engine.sequence import Sequence
from kvgrove_radix.cache import Handle, PageCopy, PrefixCache

# How far into the queue a step looks, so that planning does not slow down with the backlog.
LOOKAHEAD_SEQUENCES = 128
LOOKAHEAD_PER_TENANT = 64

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
    admitted: set[Sequence] = field(default_factory=set)
    admitting: bool = True

    def grant(self, sequence: Sequence, most_tokens: int) -> None:
        granted = self.grants.get(sequence, 0)
        if tokens := min(most_tokens, sequence.pending_tokens - granted):
            self.grants[sequence] = granted + tokens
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
            self._preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _plan_prompts(self, draft: _Draft) -> None:
        if not draft.budget_tokens:
            return
        prefilling = [sequence for sequence in self.running if sequence.pending_tokens > 1]
        prompts = sorted(prefilling + self._candidates(), key=_by_arrival)

        for sequence in prompts:
            if runner := self._runner_for(draft, sequence):
                half = -(-draft.budget_tokens // 2)
                draft.grant(runner, half if self.limits.chunked_prefill else runner.pending_tokens)
                break

        uncached_tokens = {
            sequence: sequence.pending_tokens if sequence.handle else self._uncached(sequence)
            for sequence in prompts
            if sequence.handle or draft.admitting
        }
        for sequence in sorted(uncached_tokens, key=uncached_tokens.__getitem__):
            if draft.budget_tokens <= 0:
                break
            fits = self.limits.chunked_prefill or uncached_tokens[sequence] <= draft.budget_tokens
            if fits and (runner := self._runner_for(draft, sequence)):
                draft.grant(runner, draft.budget_tokens)

    def _candidates(self) -> list[Sequence]:
        """The waiting sequences that this step considers: the oldest few of each tenant."""
        slots = self._slots_by_tenant()
        is_full = len(self.running) >= self.limits.running_sequences
        most_slots = max(slots.values(), default=0)
        taken: Counter[str] = Counter()
        candidates = []
        for sequence in self.waiting:
            tenant_id = sequence.namespace.tenant_id
            has_claim = not is_full or slots[tenant_id] + 1 < most_slots
            if has_claim and taken[tenant_id] < LOOKAHEAD_PER_TENANT:
                taken[tenant_id] += 1
                candidates.append(sequence)
                if len(candidates) == LOOKAHEAD_SEQUENCES:
                    break
        return candidates

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.cache.lookup(sequence.namespace, sequence.tokens)

    def _runner_for(self, draft: _Draft, sequence: Sequence) -> Sequence | None:
        """Who gets this sequence's turn: itself, admitted if need be, or the one it waits for."""
        if sequence.handle is not None:
            return sequence
        if not draft.admitting:
            return None
        return self._leader_of(sequence) or (sequence if self._admit(draft, sequence) else None)

    def _admit(self, draft: _Draft, sequence: Sequence) -> bool:
        displaced = None
        if len(self.running) >= self.limits.running_sequences:
            displaced = self._slot_owed_to(draft, sequence.namespace.tenant_id)
            if displaced is None:
                return False
        # Leave each running sequence a page to decode into, or the newcomer is soon preempted.
        handle = self.cache.acquire(sequence.namespace, sequence.tokens, len(self.running))
        if handle is None:
            draft.admitting = False  # smaller requests would take the pages it is waiting for
            return False
        if displaced is not None:
            draft.budget_tokens += draft.grants.pop(displaced, 0)
            self._preempt(displaced)
        if handle.copy is not None:
            draft.copies.append(handle.copy)
        draft.admitted.add(sequence)
        sequence.handle = handle
        sequence.computed_tokens = sequence.scheduled_tokens = handle.matched_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = handle.matched_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_arrival)
        return True

    def _slot_owed_to(self, draft: _Draft, tenant_id: str) -> Sequence | None:
        """The youngest sequence of the tenant with the most slots, if that is two or more ahead."""
        slots = self._slots_by_tenant()
        ((largest, most_slots),) = slots.most_common(1)
        if slots[tenant_id] + 1 < most_slots:
            for sequence in reversed(self.running):
                if sequence.namespace.tenant_id == largest and sequence not in draft.admitted:
                    return sequence
        return None

    def _slots_by_tenant(self) -> Counter[str]:
        return Counter(sequence.namespace.tenant_id for sequence in self.running)

    def _leader_of(self, sequence: Sequence) -> Sequence | None:
        """A running prompt that is computing this one's next tokens, and is worth waiting for.

        The two must share a page beyond what the leader found cached. Otherwise a burst of
        requests that merely open with the same word would be admitted one step after another.
        """
        leaders = [
            leader
            for leader in self.running
            if leader.computed_tokens < leader.prompt_tokens
            and leader.namespace == sequence.namespace
        ]
        if not leaders or not self.cache.shares_prefixes:
            return None
        cached_tokens = self.cache.lookup(sequence.namespace, sequence.tokens)
        for leader in leaders:
            stop = max(cached_tokens + 1, _handle(leader).matched_tokens + self.cache.page_tokens)
            if (
                leader.computed_tokens < stop <= min(leader.prompt_tokens, len(sequence.tokens) - 1)
                and leader.tokens[:stop] == sequence.tokens[:stop]
            ):
                return leader
        return None

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.computed_tokens = sequence.scheduled_tokens = 0
        insort(self.waiting, sequence, key=_by_arrival)
        self.preemptions += 1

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
