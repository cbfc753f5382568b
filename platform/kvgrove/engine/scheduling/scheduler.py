"""The scheduler: which tokens run in the next step. It has no tensors, text or clock.

One token budget covers the step. Decodes go first. Prompts get what is left of the tokens, and of
the time that `pacing` allows, in the order that `order` gives them.

A sequence is admitted with pages for all the tokens it has. One that lacks pages, at admission or
for a decode, may preempt another, whose KV stays cached for as long as it can. `pages` chooses
that victim, and `slots` chooses one when --max-num-seqs sequences are running.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from kvgrove.engine.plan import Plan
from kvgrove.engine.scheduling.blending import offer_segments
from kvgrove.engine.scheduling.chunks import ScheduledChunk, schedule_chunks
from kvgrove.engine.scheduling.following import leader_of
from kvgrove.engine.scheduling.order import FairOrder, FcfsOrder
from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.pages import FairPageRules, PageRules
from kvgrove.engine.scheduling.plan_builder import PlanBuilder
from kvgrove.engine.scheduling.remote_prefill import RemotePrefills
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.slots import FullSlots
from kvgrove.engine.scheduling.states import add_state
from kvgrove.engine.scheduling.waiting import WaitingQueue, by_arrival
from kvgrove.engine.sessions.admission import SessionAdmission
from kvgrove.engine.sessions.returns import UNKNOWN_END, ReplyEnd
from kvgrove.engine.speculation.drafts import LONGEST_DRAFT_TOKENS, Drafter
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove.protocol import SchedulingPolicy, Urgency
from kvgrove_radix.accounting.accounts import PageAccount, Shortage
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.node import OPERATOR, Namespace

# How much of the queue a forecast looks at, and how much of what it finds it believes.
_FORECAST_SEQUENCES = 256
_FORECAST_TRUST = 0.75


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_sequences: int
    chunked_prefill: bool = True
    target_itl_seconds: float = math.inf
    policy: SchedulingPolicy = "fair"
    speculates: bool = False
    expert_share: float = 0.0  # of a layer's routed experts, the part that one token chooses
    session_wait_seconds: float = 300.0  # the longest that a request is parked. 0 turns that off
    overlaps: bool = False  # a step may be planned while the one before it runs
    drafted_step_tokens: int = 0  # how far drafts may fill a step, if that is past the slots

    @property
    def sampled_rows(self) -> int:
        """The most rows that sample in a step: one for each slot, or more with drafts."""
        if not self.speculates:
            return self.running_sequences
        sequence_rows = LONGEST_DRAFT_TOKENS + 1
        drafted_rows = min(self.drafted_step_tokens, self.running_sequences * sequence_rows)
        return max(self.running_sequences, sequence_rows, drafted_rows)


class Scheduler:
    """Holds the waiting and the running sequences, and plans each step.

    Each plan that has chunks must be committed, in order. `add` and `end` may come at any time.
    A step may be planned while the one before it runs. Steps run in the order of their plans, so a
    page that one in flight names can be freed: only a later step will write to it.
    """

    def __init__(self, cache: PrefixCache, limits: Limits, tiers: NoTiers | None = None) -> None:
        self.cache = cache
        self.tiers = tiers or NoTiers()
        self.remote_prefills = RemotePrefills(cache)
        self.limits = limits
        self.waiting = WaitingQueue(cache.filled_pages)
        self.running: list[Sequence] = []  # oldest first
        # Those that the last plan found to have no room even if nothing ran. The caller ends them.
        self.stranded: list[Sequence] = []
        self.preemptions = 0
        self.must_commit = False  # the last plan's drafts pay only if the next plan waits for it
        # A draft leaves a recurrent state as it was, so its accepted tokens must be fed again.
        self.refeeds_drafts = isinstance(cache, StatefulCache) and cache.size.recurrent_pages > 0
        self.in_flight: deque[list[ScheduledChunk]] = deque()  # by step, oldest first
        self.pacer = Pacer(limits.target_itl_seconds, limits.step_tokens, limits.expert_share)
        self.drafter = Drafter(
            self.pacer, cache.page_tokens, refeeds=self.refeeds_drafts, overlaps=limits.overlaps
        )
        self._order = FcfsOrder(self.waiting)
        self.page_rules = PageRules(cache)
        wait_seconds = limits.session_wait_seconds if limits.policy == "fair" else 0.0
        self.sessions = SessionAdmission(cache, self.pacer, self.tiers, wait_seconds)
        if limits.policy == "fair":
            self._order = FairOrder(self.waiting, cache, limits.step_tokens)
            self.page_rules = FairPageRules(cache, self.waiting, limits.step_tokens)
        # Since the last plan. A request's choices and prompts, which may be a thousand, share one.
        self._forecasts: dict[tuple[Namespace, Urgency], float] = {}
        self._lacks_pages = False  # for a prompt, in the last plan
        self._arrivals = count()

    def open(self, sequence: Sequence) -> None:
        """Register a new sequence with the cache, so that purges reach it. It is not queued."""
        sequence.arrival = next(self._arrivals)
        sequence.cache_request = self.cache.open(
            sequence.namespace,
            sequence.prompt_tokens + sequence.max_output_tokens,
            sequence.caching.session_id,
            stores=sequence.caching.store,
            group_id=sequence.caching.group,
            snapshots=sequence.named_positions,
            counts_in_session=not sequence.urgency.is_background,
        )
        sequence.account = sequence.cache_request.account

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, and open it unless that has been done."""
        if sequence.arrival is None:
            self.open(sequence)
        sequence.count_uncached(self.cache)
        self._order.queued(sequence)
        self.page_rules.queued(sequence)
        self.sessions.arrived(sequence)
        self.waiting.add(sequence)
        self.pacer.arrived(sequence.namespace.tenant_id, self.cache.pool.clock.seconds)

    def least_wait_seconds(self, newcomer: Sequence) -> float:
        """A low estimate of the time to the first token of a sequence that was just added."""
        if (key := (newcomer.namespace, newcomer.urgency)) not in self._forecasts:
            self._forecasts[key] = _FORECAST_TRUST * self._tokens_ahead(newcomer)
        tokens = self._forecasts[key] + newcomer.least_uncached_tokens
        return tokens * self.pacer.least_token_seconds(self.cache.pool.clock.seconds)

    def _tokens_ahead(self, newcomer: Sequence) -> float:
        start = len(newcomer.tokens) - newcomer.uncached_tokens
        own = slice(start, start + self.cache.page_tokens)
        prompts = self._prefilling()
        for each in prompts:
            each.count_uncached(self.cache)
        others = (
            each
            for each in (*prompts, *islice(self.waiting, _FORECAST_SEQUENCES))
            if each.namespace != newcomer.namespace or each.tokens[own] != newcomer.tokens[own]
        )
        return self._order.tokens_ahead(newcomer, others)

    def end(self, sequence: Sequence, how: ReplyEnd = UNKNOWN_END) -> None:
        """Drop a sequence, finished or not."""
        sequence.ended = True
        sequence.is_owed_token = False
        if sequence.handle is None:
            for queue in (self.stranded, self.waiting):
                if sequence in queue:
                    queue.remove(sequence)
                    self._order.ended(sequence)
            if self.sessions.is_parked(sequence):
                self._order.ended(sequence)
            self.cache.close(sequence.cache_request)
        else:
            self._release(sequence)
            self._order.ended(sequence)
        self.sessions.ended(sequence, how)

    def advance_sessions(self) -> None:
        """Queue the parked sequences whose wait is over, and prefetch if none waits."""
        for sequence in self.sessions.release():
            self.waiting.add(sequence)
        self.sessions.prefetcher.work(bool(self.waiting or self.sessions.parked_sequences))

    def plan(self) -> Plan:
        self._forecasts.clear()
        self.must_commit = False
        builder = PlanBuilder(self.limits.step_tokens, self.page_rules)
        self.advance_sessions()
        for sequence in self.tiers.failed_restores() + self.remote_prefills.take_failures():
            self._preempt(builder, sequence)
        self._plan_decodes(builder)
        self._order.decoded(builder.grants)
        self._plan_prompts(builder)
        self.page_rules.planned(self.limits.step_tokens - builder.budget_tokens)
        step = schedule_chunks(builder.grants, self.cache.segments)
        plan = Plan(builder.copies, [scheduled.chunk for scheduled in step], builder.loads, [])
        if self.limits.speculates and step and not builder.has_prompt:
            self._add_drafts(builder, step)
        if step:
            self.in_flight.append(step)
            for row, scheduled in enumerate([each for each in step if each.chunk.samples]):
                scheduled.sequence.awaited_row = row
        if isinstance(self.cache, StatefulCache):
            for scheduled in step:
                add_state(self.cache, scheduled.handle, scheduled.chunk, plan)
        return plan

    def commit(self, new_tokens: Mapping[int, list[int]]) -> None:
        """Record that the oldest step in flight has run, and what it sampled by sequence id.

        A sequence that has been deferred gets none.
        """
        page_tokens = self.cache.page_tokens
        for scheduled in self.in_flight.popleft():
            sequence, handle = scheduled.sequence, scheduled.handle
            if sequence.is_owed_token:
                self._add_owed_token(sequence, new_tokens[sequence.id])
            if sequence.handle is not handle:
                continue
            was_in_prompt = sequence.computed_tokens < sequence.prompt_tokens
            sequence.commit(scheduled.chunk, new_tokens.get(sequence.id))
            if was_in_prompt or sequence.computed_tokens % page_tokens == 0:
                self._publish(sequence, handle)
                if was_in_prompt and sequence.computed_tokens >= sequence.prompt_tokens:
                    offer_segments(self.cache.segments, sequence, handle)

    def accept_draft_token(self, sequence: Sequence, token_id: int) -> None:
        """Add the token sampled behind a draft token that was right. Call it after `commit`."""
        sequence.accept_draft_token(token_id)
        if self.refeeds_drafts:
            sequence.refed_tokens += 1
        if sequence.computed_tokens % self.cache.page_tokens == 0:
            self._publish(sequence, _handle(sequence))

    def defer(self, sequence: Sequence) -> None:
        """Note that the step in flight gives it no token. It sits out until it has one more."""
        sequence.awaited_row = None

    def _add_owed_token(self, sequence: Sequence, token_ids: list[int]) -> None:
        self.waiting.remove(sequence)
        sequence.is_owed_token = False
        sequence.reached_tokens = len(sequence.tokens)
        sequence.tokens.fromlist(token_ids)
        sequence.count_uncached(self.cache)
        self.waiting.add(sequence)

    def _publish(self, sequence: Sequence, handle: Handle) -> None:
        settled_pages = handle.tree_tokens // self.cache.page_tokens
        self.cache.publish(handle, sequence.tokens, sequence.computed_tokens)
        sequence.update_page_table(handle.pages, settled_pages)

    def _add_drafts(self, builder: PlanBuilder, step: list[ScheduledChunk]) -> None:
        most_tokens = min(builder.budget_tokens, self.limits.sampled_rows - len(step))
        if not (drafts := self.drafter.choose(builder.grants, most_tokens)):
            return
        self.must_commit = self.drafter.waits
        chunks = {scheduled.sequence: scheduled.chunk for scheduled in step}
        for sequence, draft in drafts.items():
            chunks[sequence].draft = draft
            sequence.awaits_draft = True
            sequence.forward_tokens += len(draft)
            self._order.drafted(sequence, len(draft))

    def _plan_decodes(self, builder: PlanBuilder) -> None:
        """Grant a position to each sequence that wants one, whose token may still be in flight."""
        page_tokens, grants = self.cache.page_tokens, builder.grants
        for sequence in list(self.running):
            position = sequence.scheduled_tokens
            if sequence.awaited_row is None:
                decodes = sequence.handle is not None and len(sequence.tokens) == position + 1
            else:
                has_room = position + 1 < sequence.prompt_tokens + sequence.max_output_tokens
                decodes = has_room and not sequence.awaits_draft
            tokens = 1 + sequence.refed_tokens
            fits = decodes and tokens <= builder.budget_tokens
            if fits and (position % page_tokens or self._make_room(builder, sequence)):
                grants[sequence] = tokens
                builder.budget_tokens -= tokens

    def _make_room(self, builder: PlanBuilder, sequence: Sequence) -> bool:
        """Get a page for the newest token. Returns false if it sits out or is preempted."""
        handle = _handle(sequence)
        held_pages = len(handle.pages)
        total_tokens = sequence.scheduled_tokens + 1
        overrides = self.page_rules.overrides_shares(sequence)
        while shortage := self.cache.grow(handle, total_tokens, overrides_shares=overrides):
            if self.sessions.prefetcher.stop():
                continue
            if sequence.awaited_row is not None:
                return False  # the token in flight may be its last, and must not be lost
            victim = self._victim_to_relieve(builder, sequence.account, shortage) or sequence
            self._preempt(builder, victim)
            if victim is sequence:
                return False
        sequence.update_page_table(handle.pages, held_pages)
        return True

    def _victim_to_relieve(
        self, builder: PlanBuilder, requester: PageAccount, shortage: Shortage
    ) -> Sequence | None:
        running = (each for each in self.running if each not in builder.admitted)
        return self.page_rules.victim_to_relieve(requester, shortage, running)

    def _prefilling(self) -> list[Sequence]:
        return [
            each
            for each in self.running
            if len(each.tokens) > each.scheduled_tokens + 1 and not each.restoring
        ]

    def _plan_prompts(self, builder: PlanBuilder) -> None:
        prefilling = self._prefilling()
        chunked = self.limits.chunked_prefill
        if builder.is_full or not (prefilling or self.waiting):
            return
        if chunked:
            now = self.cache.pool.clock.seconds
            builder.prompt_seconds = self.pacer.prompt_seconds(
                builder.grants, len(self.waiting), now
            )
        lacks_slots = len(self.running) + len(self.waiting) > self.limits.running_sequences
        is_crowded = lacks_slots or self._lacks_pages
        may_admit = partial(self._may_admit, builder)
        for sequence in self._order.candidates(prefilling, is_crowded, may_admit):
            if not chunked and builder.has_prompt:
                sequence.count_uncached(self.cache)
                if sequence.uncached_tokens > builder.budget_tokens:
                    break
            chosen = self._sequence_to_run(builder, sequence)
            if chosen is None or chosen.restoring or self.remote_prefills.begin(chosen):
                continue
            if chosen in builder.grants or chosen.pending_tokens <= 0:
                continue
            if chunked:
                self._grant_chunk(builder, chosen)
            else:
                self._order.granted(chosen, builder.grant(chosen, chosen.pending_tokens))
            if builder.is_full:
                break
        self._lacks_pages = builder.pool_rank is not None

    def _grant_chunk(self, builder: PlanBuilder, prompt: Sequence) -> None:
        """A light tenant's prompt shares its steps with no other prompt, and with few decodes."""
        is_light = False
        if not builder.has_prompt and builder.prompt_seconds < math.inf:
            has_deferred = builder.defer_streams(prompt, self._order, self.pacer)
            is_light = has_deferred or self._order.is_light(prompt)
        self._order.granted(prompt, builder.grant_chunk(prompt, self.pacer))
        if is_light:
            builder.prompt_seconds = 0.0

    def _sequence_to_run(self, builder: PlanBuilder, sequence: Sequence) -> Sequence | None:
        """The candidate itself, admitted if need be, or the running prompt that it waits for."""
        if sequence.handle is not None:
            return sequence
        if not self._may_admit(builder, sequence):
            return None
        if not self.sessions.admits(sequence):
            self.waiting.remove(sequence)
            return None
        if (leader := leader_of(self.cache, sequence, self.running)) is not None:
            return leader
        return sequence if self._admit(builder, sequence) else None

    def _may_admit(self, builder: PlanBuilder, sequence: Sequence) -> bool:
        return (
            builder.may_admit(sequence)
            and sequence in self.waiting
            and not sequence.is_owed_token
            and (self._has_free_slot or self._displaced_by(builder, sequence) is not None)
        )

    @property
    def _has_free_slot(self) -> bool:
        return len(self.running) < self.limits.running_sequences

    def _displaced_by(self, builder: PlanBuilder, sequence: Sequence) -> Sequence | None:
        if builder.full_slots is None:
            builder.full_slots = FullSlots(self.running, builder.admitted)
        return self._order.displaced_by(sequence, builder.full_slots)

    def _admit(self, builder: PlanBuilder, sequence: Sequence) -> bool:
        displaced = None if self._has_free_slot else self._displaced_by(builder, sequence)
        if (handle := self._acquire(builder, sequence)) is None:
            return False
        if displaced is not None and not self._has_free_slot:
            self._preempt(builder, displaced)
        builder.admitted.add(sequence)
        builder.full_slots = None
        sequence.handle = handle
        sequence.update_page_table(handle.pages, 0)
        sequence.computed_tokens = sequence.scheduled_tokens = handle.matched_tokens
        lost_tokens = max(sequence.preempted_at_tokens - handle.matched_tokens, 0)
        sequence.recomputed_tokens += lost_tokens
        sequence.all_recomputed_tokens += lost_tokens
        self.page_rules.admitted(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = handle.matched_tokens
            published = (node for node in handle.node.path() if node.namespace == OPERATOR)
            sequence.published_tokens = sum(len(node.tokens) for node in published)
            sequence.loss = self.cache.loss(handle, sequence.tokens)
            sequence.snapshot_miss = handle.state.miss if handle.state else None
            if sequence.counts_hits:
                sequence.account.prompt_tokens += sequence.prompt_tokens
                sequence.account.hit_tokens += handle.matched_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=by_arrival)
        is_restoring = self.tiers.begin_restore(sequence, self.pacer.chunk_seconds)
        if handle.copy is not None and not is_restoring:
            builder.copies.append(handle.copy)
        if handle.state is not None and handle.state.load is not None:
            builder.loads.append(handle.state.load)
        return True

    def _acquire(self, builder: PlanBuilder, sequence: Sequence) -> Handle | None:
        """Get a waiting sequence's pages, and preempt the sequences that must give them up."""
        request, tokens, rules = sequence.cache_request, sequence.tokens, self.page_rules
        if rules.must_wait(sequence, self.running):
            shortage = Shortage.REMAINDER if request.account.in_remainder else Shortage.POOL
            rules.lacked_pages(sequence, shortage)
            builder.block(sequence, shortage)
            return None
        while True:
            borrows = builder.may_borrow(sequence)
            if borrows and (victim := rules.victim_for(sequence, self.running, builder.admitted)):
                self._preempt(builder, victim)
                rules.took_pages(sequence)
                continue
            self.tiers.protect(sequence)
            # Leave each running sequence a page to decode into, or the newcomer is soon preempted.
            got = self.cache.acquire(
                request,
                tokens,
                leaves_room=True,
                borrows=borrows,
                overrides_shares=rules.overrides_shares(sequence),
            )
            if isinstance(got, Handle):
                return got
            if got is not Shortage.OWED:
                break
            if (borrower := self._victim_to_relieve(builder, request.account, got)) is None:
                break
            self._preempt(builder, borrower)
        room_tokens = self.cache.room_tokens(sequence.namespace, tokens, request.limit_pages)
        if room_tokens < len(tokens) or not self.running:
            self.waiting.remove(sequence)
            self.stranded.append(sequence)
        else:
            rules.lacked_pages(sequence, got)
            builder.block(sequence, got)
        return None

    def _preempt(self, builder: PlanBuilder, sequence: Sequence) -> None:
        builder.budget_tokens += builder.grants.pop(sequence, 0)
        builder.full_slots = None
        self.sessions.prefetcher.stop()
        # The step in flight takes a state past the last token, and only the next token can use it.
        has_state = isinstance(self.cache, StatefulCache)
        sequence.is_owed_token = has_state and sequence.awaited_row is not None
        self._release(sequence)
        sequence.count_uncached(self.cache)
        sequence.preempted_at_tokens = sequence.scheduled_tokens
        sequence.computed_tokens = sequence.scheduled_tokens = sequence.refed_tokens = 0
        sequence.awaited_row = None
        sequence.awaits_draft = False
        self.waiting.add(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """The one way out of `running`. What was computed stays cached."""
        handle = _handle(sequence)
        if sequence.ended:
            self.cache.seal(handle, sequence.tokens, sequence.computed_tokens)
        else:
            self.cache.set_aside(handle, sequence.tokens, sequence.computed_tokens)
        offer_segments(self.cache.segments, sequence, handle)
        if sequence.ended:
            self._lease(sequence, handle)
        self.cache.release(handle)
        if sequence.ended:
            self.cache.close(sequence.cache_request)
        sequence.handle = None
        sequence.restoring = False
        self.running.remove(sequence)
        self.page_rules.released(sequence)

    def _lease(self, sequence: Sequence, handle: Handle) -> None:
        leases, tokens, stop = self.cache.leases, sequence.tokens, sequence.computed_tokens
        # A last snapshot includes the step in flight.
        end = len(tokens) if handle.state else stop
        leases.add_branch(handle, tokens, end, sequence.prompt_tokens)
        if stop >= sequence.prompt_tokens:
            leases.keep_prompt(handle, tokens, sequence.prompt_tokens)
        for lease in sequence.caching.leases:
            leases.protect(handle, tokens, min(lease.tokens, stop), lease.seconds)
        if (name := sequence.caching.pin) and sequence.stores and stop >= sequence.prompt_tokens:
            sequence.pin_refusal = leases.pin(handle, tokens, sequence.prompt_tokens, name)


def _handle(sequence: Sequence) -> Handle:
    if sequence.handle is None:
        raise ValueError(f"sequence {sequence.id} is not running")
    return sequence.handle
