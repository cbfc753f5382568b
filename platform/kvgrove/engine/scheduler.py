"""Which tokens run in the next step. Integers only: no tensors, text or clocks.

One token budget covers the step. Decodes go first. Of what is left, the oldest prompt gets half,
which bounds every wait, and the rest goes to the prompts with the least to compute.

A sequence is admitted with pages for all the tokens it has, so only a decode can run out of
memory. It then preempts the youngest sequence that stands in its way, whose KV stays cached for
as long as it can. A tenant inside its reserve preempts borrowers, at admission too.
When all sequence slots are taken, a tenant with few preempts the tenant with the most.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from msgspec import Struct

from kvgrove.engine.blending import moves_ahead, offer_segments
from kvgrove.engine.draft import Draft
from kvgrove.engine.plan import Chunk, Plan
from kvgrove.engine.sequence import Sequence
from kvgrove_radix.accounts import Account, Shortage
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.claims import Handle
from kvgrove_radix.node import OPERATOR

# How far into the queue a step looks, so that planning does not slow down with the backlog.
LOOKAHEAD_SEQUENCES = 128
LOOKAHEAD_PER_TENANT = 64

_by_arrival = attrgetter("arrival")


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_sequences: int
    chunked_prefill: bool = True


class Flight(Struct, gc=False):
    """A chunk that has been planned and not yet committed."""

    sequence: Sequence
    handle: Handle
    chunk: Chunk

    @property
    def counts(self) -> bool:
        """False once its sequence has ended or been preempted: the result is then dropped."""
        return self.sequence.handle is self.handle


class Scheduler:
    """Each plan that has chunks is committed, in order. `add` and `end` may come at any time.

    A step may be planned while the one before it runs. Steps run in the order of their plans, so a
    page that one in flight names can be freed: only a later step will write to it.
    """

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []  # both oldest first
        self.running: list[Sequence] = []
        # Those that the last plan found to have no room even if nothing ran. The caller ends them.
        self.stranded: list[Sequence] = []
        self.preemptions = 0
        self.in_flight: deque[list[Flight]] = deque()  # by step, oldest first
        self._arrivals = count()

    def open(self, sequence: Sequence) -> None:
        """One has arrived that, at its longest, is within its tenant's limit. Purges reach it."""
        sequence.arrival = next(self._arrivals)
        sequence.claim = self.cache.open(
            sequence.namespace,
            sequence.prompt_tokens + sequence.max_output_tokens,
            sequence.caching.session_id,
            stores=sequence.caching.store,
        )

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, and open it unless that has been done."""
        if sequence.arrival is None:
            self.open(sequence)
        insort(self.waiting, sequence, key=_by_arrival)

    def end(self, sequence: Sequence) -> None:
        """Drop a sequence, finished or not."""
        sequence.ended = True
        if sequence.handle is None:
            for queue in (self.stranded, self.waiting):
                if sequence in queue:
                    queue.remove(sequence)
            self.cache.close(sequence.claim)
        else:
            self._release(sequence)

    def plan(self) -> Plan:
        draft = Draft(self.limits.step_tokens)
        self._plan_decodes(draft)
        self._plan_prompts(draft)
        flights = [self._flight(sequence, tokens) for sequence, tokens in draft.grants.items()]
        if flights:
            self.in_flight.append(flights)
            for row, flight in enumerate([each for each in flights if each.chunk.samples]):
                flight.sequence.awaited_row = row
        return Plan(draft.copies, [flight.chunk for flight in flights])

    def commit(self, new_tokens: Mapping[int, list[int]]) -> None:
        """Record that the oldest step in flight has run, and what it sampled by sequence id.

        A sequence that has been postponed gets none.
        """
        page_tokens = self.cache.page_tokens
        for flight in self.in_flight.popleft():
            sequence, handle = flight.sequence, flight.handle
            if sequence.handle is not handle:
                continue
            was_in_prompt = sequence.computed_tokens < sequence.prompt_tokens
            sequence.commit(flight.chunk, new_tokens.get(sequence.id))
            if was_in_prompt or sequence.computed_tokens % page_tokens == 0:
                settled_pages = handle.tree_tokens // page_tokens
                self.cache.publish(handle, sequence.tokens, sequence.computed_tokens)
                sequence.note_pages(handle.pages, settled_pages)
                if was_in_prompt and sequence.computed_tokens >= sequence.prompt_tokens:
                    offer_segments(self.cache.segments, sequence, handle)

    def postpone(self, sequence: Sequence) -> None:
        """The step in flight gives it no token. It sits out until one is added to its tokens."""
        sequence.awaited_row = None

    def _flight(self, sequence: Sequence, granted_tokens: int) -> Flight:
        """It begins after a move that is due, and ends where the next one would begin."""
        handle = _handle(sequence)
        if sequence.awaited_row is not None:
            return Flight(sequence, handle, sequence.schedule_awaited())
        move, stop = None, len(sequence.tokens)
        if sequence.caching.segments and sequence.scheduled_tokens < sequence.prompt_tokens:
            for ahead in moves_ahead(self.cache.segments, sequence, handle):
                if move is None and ahead.start == sequence.scheduled_tokens:
                    move = ahead
                    sequence.scheduled_tokens += move.tokens
                elif ahead.start > sequence.scheduled_tokens:
                    stop = ahead.start
                    break
        start = sequence.scheduled_tokens
        stop = min(start + granted_tokens, stop)
        samples = stop == len(sequence.tokens) and sequence.max_output_tokens > 0
        token_ids = sequence.tokens[start:stop].tolist()
        chunk = Chunk(sequence.id, start, token_ids, sequence.page_table, samples, move)
        sequence.schedule(chunk)
        return Flight(sequence, handle, chunk)

    def _plan_decodes(self, draft: Draft) -> None:
        page_tokens = self.cache.page_tokens
        for sequence in list(self.running):
            if not draft.budget_tokens:
                break
            has_slot = sequence.scheduled_tokens % page_tokens
            if sequence.decodes and (has_slot or self._make_room(draft, sequence)):
                draft.grants[sequence] = 1
                draft.budget_tokens -= 1

    def _make_room(self, draft: Draft, sequence: Sequence) -> bool:
        """Get a slot for the newest token. Returns False if the sequence sits out or yields."""
        handle = _handle(sequence)
        held_pages = len(handle.pages)
        while shortage := self.cache.grow(handle, sequence.scheduled_tokens + 1):
            if sequence.awaited_row is not None:
                return False  # the token in flight may be its last, and must not be lost
            victim = self._in_the_way(draft, sequence.claim.account, shortage) or sequence
            self._preempt(draft, victim)
            if victim is sequence:
                return False
        sequence.note_pages(handle.pages, held_pages)
        return True

    def _in_the_way(self, draft: Draft, needy: Account, shortage: Shortage) -> Sequence | None:
        """The youngest running sequence whose pages would relieve the shortage."""
        for sequence in reversed(self.running):
            account = sequence.claim.account
            match shortage:
                case Shortage.OWN:
                    helps = account is needy
                case Shortage.REMAINDER:
                    helps = account.in_remainder
                case Shortage.OWED:
                    helps = account.is_debtor
                case Shortage.POOL:
                    helps = account.is_debtor or account is needy
            if helps and sequence not in draft.admitted:
                return sequence
        return None

    def _plan_prompts(self, draft: Draft) -> None:
        if not draft.budget_tokens:
            return
        prefilling = [each for each in self.running if len(each.tokens) > each.scheduled_tokens + 1]
        prompts = sorted(prefilling + self._candidates(), key=_by_arrival)

        for sequence in prompts:
            if runner := self._runner_for(draft, sequence):
                half = -(-draft.budget_tokens // 2)
                draft.grant(runner, half if self.limits.chunked_prefill else runner.pending_tokens)
                break

        uncached_tokens = {
            sequence: sequence.pending_tokens if sequence.handle else self._uncached(sequence)
            for sequence in prompts
            if sequence.handle or self._may_admit(draft, sequence)
        }
        for sequence in sorted(uncached_tokens, key=uncached_tokens.__getitem__):
            if draft.budget_tokens <= 0:
                break
            fits = self.limits.chunked_prefill or uncached_tokens[sequence] <= draft.budget_tokens
            if fits and (runner := self._runner_for(draft, sequence)):
                draft.grant(runner, draft.budget_tokens)

    def _candidates(self) -> list[Sequence]:
        """The waiting sequences that this step considers: the oldest few of each tenant."""
        if not self.waiting:
            return []
        slots = self._slots_by_tenant()
        is_full = len(self.running) >= self.limits.running_sequences
        most_slots = max(slots.values(), default=0)
        tenants = len({sequence.namespace.tenant_id for sequence in self.waiting}) or 1
        # Tenants that wait at their caps must not hide the others.
        most_taken = min(max(LOOKAHEAD_SEQUENCES // tenants, 1), LOOKAHEAD_PER_TENANT)
        taken: Counter[str] = Counter()
        candidates = []
        for sequence in self.waiting:
            tenant_id = sequence.namespace.tenant_id
            has_claim = not is_full or slots[tenant_id] + 1 < most_slots
            if has_claim and taken[tenant_id] < most_taken:
                taken[tenant_id] += 1
                candidates.append(sequence)
                if len(candidates) == LOOKAHEAD_SEQUENCES:
                    break
        return candidates

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.cache.lookup(sequence.namespace, sequence.tokens)

    def _runner_for(self, draft: Draft, sequence: Sequence) -> Sequence | None:
        """Who gets this sequence's turn: itself, admitted if need be, or the one it waits for."""
        if sequence.handle is not None:
            return sequence
        if not self._may_admit(draft, sequence):
            return None
        return self._leader_of(sequence) or (sequence if self._admit(draft, sequence) else None)

    def _may_admit(self, draft: Draft, sequence: Sequence) -> bool:
        return draft.may_admit(sequence.claim.account) and sequence not in self.stranded

    def _admit(self, draft: Draft, sequence: Sequence) -> bool:
        displaced = None
        if len(self.running) >= self.limits.running_sequences:
            displaced = self._slot_owed_to(draft, sequence.namespace.tenant_id)
            if displaced is None:
                return False
        if (handle := self._acquire(draft, sequence)) is None:
            return False
        if displaced is not None and len(self.running) >= self.limits.running_sequences:
            self._preempt(draft, displaced)
        if handle.copy is not None:
            draft.copies.append(handle.copy)
        draft.admitted.add(sequence)
        sequence.handle = handle
        sequence.note_pages(handle.pages, 0)
        sequence.computed_tokens = sequence.scheduled_tokens = handle.matched_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = handle.matched_tokens
            published = (node for node in handle.node.path() if node.namespace == OPERATOR)
            sequence.published_tokens = sum(len(node.tokens) for node in published)
            sequence.loss = self.cache.loss(handle, sequence.tokens)
            if sequence.counts_hits:
                sequence.claim.account.prompt_tokens += sequence.prompt_tokens
                sequence.claim.account.hit_tokens += handle.matched_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_arrival)
        return True

    def _acquire(self, draft: Draft, sequence: Sequence) -> Handle | None:
        claim, tokens = sequence.claim, sequence.tokens
        while True:
            # Leave each running sequence a page to decode into, or the newcomer is soon preempted.
            got = self.cache.acquire(claim, tokens, leaves_room=True, borrows=draft.may_borrow)
            if isinstance(got, Handle):
                return got
            if got is not Shortage.OWED or not (
                borrower := self._in_the_way(draft, claim.account, got)
            ):
                break
            self._preempt(draft, borrower)
        room_tokens = self.cache.room_tokens(sequence.namespace, tokens, claim.limit_pages)
        if room_tokens < len(tokens) or not self.running:
            self.waiting.remove(sequence)
            self.stranded.append(sequence)
        else:
            draft.blocked.add(claim.account)
            draft.shortages.add(got)
        return None

    def _slot_owed_to(self, draft: Draft, tenant_id: str) -> Sequence | None:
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
            and leader.claim.stores
        ]
        if not leaders:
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

    def _preempt(self, draft: Draft, sequence: Sequence) -> None:
        draft.budget_tokens += draft.grants.pop(sequence, 0)
        self._release(sequence)
        sequence.computed_tokens = sequence.scheduled_tokens = 0
        sequence.awaited_row = None
        insort(self.waiting, sequence, key=_by_arrival)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """The one way out of `running`. What was computed stays cached."""
        handle = _handle(sequence)
        self.cache.publish(handle, sequence.tokens, sequence.computed_tokens)
        offer_segments(self.cache.segments, sequence, handle)
        if sequence.ended:
            self._lease(sequence, handle)
        self.cache.release(handle)
        if sequence.ended:
            self.cache.close(sequence.claim)
        sequence.handle = None
        self.running.remove(sequence)

    def _lease(self, sequence: Sequence, handle: Handle) -> None:
        leases, tokens, stop = self.cache.leases, sequence.tokens, sequence.computed_tokens
        leases.add_branch(handle, tokens, stop, sequence.prompt_tokens)
        for lease in sequence.caching.leases:
            leases.protect(handle, tokens, min(lease.tokens, stop), lease.seconds)
        if (name := sequence.caching.pin) and sequence.stores and stop >= sequence.prompt_tokens:
            sequence.pin_refusal = leases.pin(handle, tokens, sequence.prompt_tokens, name)


def _handle(sequence: Sequence) -> Handle:
    if sequence.handle is None:
        raise ValueError(f"sequence {sequence.id} is not running")
    return sequence.handle
