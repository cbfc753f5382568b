"""The order in which prompts get tokens. See docs/design/scheduling.md.

Age is counted in tokens that the engine has computed, so it means the same on any device.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain

from msgspec.structs import replace

from kvgrove.engine.scheduling.fair_share import FairShare
from kvgrove.engine.scheduling.sequence import SHORT_OUTPUT_TOKENS, Sequence
from kvgrove.engine.scheduling.slots import FullSlots
from kvgrove.engine.scheduling.waiting import LaneQueue, MayAdmit, WaitingQueue, by_arrival
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.cache import PrefixCache

SHORT_INPUT_TOKENS = 512
# These count full steps, of --max-num-batched-tokens each.
_CREDIT_STEPS = 4
_DEBT_STEPS = 16
_OVERLOAD_STEPS = 8  # of waiting prompts
_OVERDUE_STEPS = 16  # then no later request of its lane and priority overtakes it
_STARVED_STEPS = 64  # then other tenants' priority no longer holds it back
_SHORT_BURST_STEPS = 4
_GRACE_STEPS = 1  # of short prompts, before a tenant that has borrowed turns must repay them
_LIGHT_STEPS = 3  # the longest prompt that streams may sit out for
_SMALL_STEPS_PER_STEP = 16  # however few tokens they have
_SHORT_PER_LONG_TOKEN = 3
_REMEMBERED_TENANTS = 4096
_FIRST_GUESS_TOKENS = 4 * SHORT_OUTPUT_TOKENS


class FcfsOrder:
    """First come, first served: no shares, lanes or priorities. FairOrder has the same methods."""

    def __init__(self, waiting: WaitingQueue) -> None:
        self._waiting = waiting

    def candidates(
        self, prefilling: list[Sequence], is_crowded: bool, may_admit: MayAdmit
    ) -> Iterator[Sequence]:
        """The prompts to try, in order. The scheduler calls `granted` before it takes the next.

        `prefilling` is oldest first. `is_crowded` says that slots or pages do not go round.
        """
        lanes = (lane for own in self._waiting.lanes.values() for lane in own.values())
        waiting = [each for lane in lanes for each in lane.candidates(may_admit)]
        return iter(sorted(prefilling + waiting, key=by_arrival))

    def displaced_by(self, newcomer: Sequence, slots: FullSlots) -> Sequence | None:
        """The running sequence whose slot a waiting one may take."""
        return None

    def tokens_ahead(self, newcomer: Sequence, prompts: Iterable[Sequence]) -> float:
        """A low estimate of the others' tokens that will be computed before its first."""
        return _distinct_tokens(prompts)

    def is_light(self, prompt: Sequence, stream: Sequence | None = None) -> bool:
        """Whether a prompt takes a few steps, and leaves its tenant with less than another has had.

        The other is the stream's tenant, or the one that prompts have taken furthest.
        """
        return False

    def queued(self, sequence: Sequence) -> None:
        """A sequence is about to be added to the waiting queue."""

    def decoded(self, sequences: Collection[Sequence]) -> None:
        """These sequences each get a decode in this step."""

    def deferred(self, tenant: PageAccount, decodes: int) -> None:
        """So many of those decodes have been taken out of the step again."""

    def drafted(self, sequence: Sequence, tokens: int) -> None:
        """A sequence gets a draft in this step."""

    def granted(self, sequence: Sequence, tokens: int) -> None:
        """A prompt gets a chunk in this step."""

    def ended(self, sequence: Sequence) -> None:
        """A sequence that was queued has ended."""


@dataclass(slots=True)
class _TenantHistory:
    short_credit_tokens: int  # what its short lane may have before the long one is served
    output_tokens: float = _FIRST_GUESS_TOKENS  # of its replies that end before their limit


class FairOrder(FcfsOrder):
    """Tenants share tokens by weight. Within a tenant, priority and then short work go first.

    Long prompts that shared the steps would all end late. So a tenant whose next prompt is long
    lends its turns to the running prompt that fair sharing would end first, and is repaid later.
    """

    def __init__(self, waiting: WaitingQueue, cache: PrefixCache, step_tokens: int) -> None:
        super().__init__(waiting)
        self._cache = cache
        self._step_tokens = step_tokens
        self._shares = FairShare(_CREDIT_STEPS * step_tokens, _DEBT_STEPS * step_tokens)
        self._histories: dict[PageAccount, _TenantHistory] = {}
        self._open: Counter[PageAccount] = Counter()
        self._computed_tokens = 0
        self._chosen: dict[PageAccount, Sequence] = {}  # the prompt that each tenant has begun
        self._lender: PageAccount | None = None  # whose turn the current candidate has

    def queued(self, sequence: Sequence) -> None:
        sequence.queued_at_tokens = self._computed_tokens
        self._open[sequence.account] += 1
        sequence.began_long = self._begins_long(sequence)

    def ended(self, sequence: Sequence) -> None:
        account = sequence.account
        if sequence.ended and 0 < sequence.output_tokens < sequence.max_output_tokens:
            history = self._history_of(account)
            history.output_tokens += (sequence.output_tokens - history.output_tokens) / 4
        if self._chosen.get(account) is sequence:
            del self._chosen[account]
        self._open[account] -= 1
        if not self._open[account]:
            del self._open[account]
            self._shares.leave(account, is_last=not self._open)
        if max(len(self._histories), len(self._shares)) > 2 * len(self._open) + _REMEMBERED_TENANTS:
            self._histories = {each: self._history_of(each) for each in self._open}
            self._shares.keep_only(self._open)

    def decoded(self, sequences: Collection[Sequence]) -> None:
        self._computed_tokens += max(len(sequences), self._step_tokens // _SMALL_STEPS_PER_STEP)
        for account, tokens in Counter([each.account for each in sequences]).items():
            self._shares.charge(account, tokens)

    def deferred(self, tenant: PageAccount, decodes: int) -> None:
        self._shares.charge(tenant, -decodes)

    def is_light(self, prompt: Sequence, stream: Sequence | None = None) -> bool:
        tokens = len(prompt.tokens) - (prompt.cached_tokens or 0)
        if not SHORT_INPUT_TOKENS < tokens <= _LIGHT_STEPS * self._step_tokens:
            return False
        if stream and stream.urgency.tenant_priority > prompt.urgency.tenant_priority:
            return False
        other = stream.account if stream else None
        return self._shares.has_credit(prompt.account, prompt.pending_tokens, other)

    def drafted(self, sequence: Sequence, tokens: int) -> None:
        self._shares.charge(sequence.account, tokens)

    def granted(self, sequence: Sequence, tokens: int) -> None:
        self._computed_tokens += tokens
        account = sequence.account
        payer = self._lender or account
        self._shares.begin_service(payer)
        self._shares.charge(payer, tokens)
        if payer is not account:
            self._shares.lend(payer, account, tokens)
        if tokens < sequence.pending_tokens:
            self._chosen[account] = sequence
        history = self._history_of(account)
        most_tokens = _SHORT_BURST_STEPS * self._step_tokens
        credit_tokens = max(history.short_credit_tokens, 0)
        credit_tokens += _SHORT_PER_LONG_TOKEN * tokens if sequence.is_long else -tokens
        history.short_credit_tokens = min(credit_tokens, most_tokens)

    def displaced_by(self, newcomer: Sequence, slots: FullSlots) -> Sequence | None:
        return slots.victim_for(newcomer, self._is_older(newcomer, _STARVED_STEPS))

    def candidates(
        self, prefilling: list[Sequence], is_crowded: bool, may_admit: MayAdmit
    ) -> Iterator[Sequence]:
        self._shares.rebase()
        heap = [
            (band, self._shares.tag(account), place, account, candidates)
            for place, (band, account, candidates) in enumerate(
                self._bands(prefilling, is_crowded, may_admit)
            )
        ]
        heapq.heapify(heap)
        borrowers = {each.account: each for each in prefilling if self._is_chosen(each)}
        while heap:
            band, _, place, account, candidates = heapq.heappop(heap)
            if (sequence := next(candidates, None)) is None:
                continue
            self._lender = None
            if (borrower := self._borrower_from(sequence, borrowers.values())) is not None:
                self._lender = account
                candidates = chain([sequence], candidates)
                sequence = borrower
            borrowers.pop(sequence.account, None)
            yield sequence
            heapq.heappush(heap, (band, self._shares.tag(account), place, account, candidates))

    def _is_chosen(self, sequence: Sequence) -> bool:
        return self._chosen.get(sequence.account) is sequence

    def _borrower_from(self, own: Sequence, running: Iterable[Sequence]) -> Sequence | None:
        """Another tenant's running prompt that gets the turn which has come for `own`."""
        account, tokens = own.account, own.uncached_tokens
        if self._shares.has_credit(account, tokens, None):
            return None
        if tokens <= SHORT_INPUT_TOKENS:
            if not self._shares.has_borrowed(account):
                return None
            tokens -= _GRACE_STEPS * self._step_tokens
        borrower = None
        least_tag = self._shares.finish_tag(account, tokens)
        for each in running:
            if each.account is account or each.handle is None:
                continue
            if each.urgency.tenant_priority < own.urgency.tenant_priority:
                continue
            tag = self._shares.finish_tag(each.account, each.pending_tokens)
            # Of two that would end together, the older goes first.
            if (tag, by_arrival(each)) < (least_tag, by_arrival(borrower or own)):
                borrower, least_tag = each, tag
        return borrower

    def tokens_ahead(self, newcomer: Sequence, prompts: Iterable[Sequence]) -> float:
        account, rank = newcomer.account, self._rank(newcomer)
        by_tenant: defaultdict[PageAccount, list[Sequence]] = defaultdict(list)
        for each in prompts:
            if each.account is account:
                if each.is_long == newcomer.is_long and self._rank(each) < rank:
                    by_tenant[account].append(each)
            elif each.urgency.tenant_priority >= newcomer.urgency.tenant_priority:
                by_tenant[each.account].append(each)
        own_tokens, weight = _distinct_tokens(by_tenant.pop(account, ())), account.share.weight
        due = self._shares.tag(account)
        due += max(own_tokens + newcomer.least_uncached_tokens - self._step_tokens, 0) / weight
        tokens: float = own_tokens
        for other, theirs in by_tenant.items():
            most_tokens = max(due - self._shares.tag(other), 0) * other.share.weight
            # A long prompt that would end later lends its turns.
            longest_tokens = max(most_tokens, SHORT_INPUT_TOKENS)
            sooner = (each for each in theirs if each.uncached_tokens <= longest_tokens)
            tokens += min(_distinct_tokens(sooner), most_tokens)
        return tokens

    def _bands(
        self, prefilling: list[Sequence], is_crowded: bool, may_admit: MayAdmit
    ) -> Iterator[tuple[int, PageAccount, Iterator[Sequence]]]:
        """Each tenant's candidates, with a band. It is above 0 if overload holds them back."""

        def may_admit_starved(sequence: Sequence) -> bool:
            return self._is_older(sequence, _STARVED_STEPS) and may_admit(sequence)

        priorities = self._waiting.tenant_priorities
        most_tokens = _OVERLOAD_STEPS * self._step_tokens
        top = max(priorities.values(), default=0)
        sums = accumulate(each.uncached_tokens for each in self._waiting)
        holds_back = min(priorities.values(), default=0) < top and (
            is_crowded or any(tokens > most_tokens for tokens in sums)
        )
        begun: dict[PageAccount, list[Sequence]] = {}
        for sequence in prefilling:
            begun.setdefault(sequence.account, []).append(sequence)
        for account in {**begun, **priorities}:
            band = top - priorities.get(account, top)
            own = begun.get(account, [])
            if holds_back and band:
                yield 0, account, self._own_candidates(account, own, may_admit_starved)
                yield band, account, self._own_candidates(account, [], may_admit)
            else:
                yield 0, account, self._own_candidates(account, own, may_admit)

    def _own_candidates(
        self, account: PageAccount, prefilling: list[Sequence], may_admit: MayAdmit
    ) -> Iterator[Sequence]:
        """One tenant's candidates, best first. The cache is not asked until one is needed."""
        considered = [each for each in prefilling if each.handle is not None]
        self._raise_oldest(considered, self._waiting.lanes.get(account, {}).values())
        lanes = self._waiting.lanes.get(account, {})  # that may have requeued a sequence
        considered += [each for lane in lanes.values() for each in lane.candidates(may_admit)]
        if not considered:
            return
        for sequence in considered:
            sequence.count_uncached(self._cache)
            if (is_long := self._begins_long(sequence)) != sequence.began_long:
                self._waiting.remove(sequence)
                sequence.began_long = is_long
                self._waiting.add(sequence)
        considered.sort(key=self._rank, reverse=True)
        short = [each for each in considered if not each.is_long]
        long = [each for each in considered if each.is_long]
        history = self._history_of(account)
        if not long and True not in lanes:
            history.short_credit_tokens = _SHORT_BURST_STEPS * self._step_tokens
        while short and long:
            lead = short[-1].urgency.priority - long[-1].urgency.priority
            if lead > 0 or (lead == 0 and history.short_credit_tokens > 0):
                yield short.pop()
            else:
                yield long.pop()
        yield from reversed(short or long)

    def _raise_oldest(self, prefilling: list[Sequence], lanes: Collection[LaneQueue]) -> None:
        """A tenant's oldest, once it has been outranked for long, takes on the highest priority.

        So each wait is bounded, and yet an old backlog does not go before urgent work as a whole.
        """
        heads = prefilling + [s for lane in lanes for s in (lane.oldest[0], lane.most_urgent[0])]
        if len(priorities := {each.urgency.priority for each in heads}) < 2:
            return
        oldest, top = min(heads, key=by_arrival), max(priorities)
        if oldest.urgency.priority == top:
            return
        oldest.outranked_at_tokens = min(oldest.outranked_at_tokens, self._computed_tokens)
        if self._computed_tokens - oldest.outranked_at_tokens > _OVERDUE_STEPS * self._step_tokens:
            if waits := oldest in self._waiting:
                self._waiting.remove(oldest)
            oldest.urgency = replace(oldest.urgency, priority=top)
            if waits:
                self._waiting.add(oldest)

    def _rank(self, sequence: Sequence) -> tuple[float, ...]:
        work_tokens = sequence.uncached_tokens + self._expected_output(sequence)
        is_overdue = self._is_older(sequence, _OVERDUE_STEPS)
        return -sequence.urgency.priority, 0 if is_overdue else work_tokens, by_arrival(sequence)

    def _begins_long(self, sequence: Sequence) -> bool:
        """Whether it starts in the long lane. That is fixed at its first admission."""
        if sequence.cached_tokens is not None:
            return sequence.began_long
        return (
            sequence.uncached_tokens > SHORT_INPUT_TOKENS
            or self._expected_output(sequence) > SHORT_OUTPUT_TOKENS
        )

    def _expected_output(self, sequence: Sequence) -> float:
        """A guess at its output tokens. Many clients send no limit, or a generous one."""
        if sequence.runs_to_limit:
            return sequence.max_output_tokens
        usual_tokens = self._history_of(sequence.account).output_tokens
        return min(sequence.max_output_tokens, round(usual_tokens))

    def _is_older(self, sequence: Sequence, steps: int) -> bool:
        return self._computed_tokens - sequence.queued_at_tokens > steps * self._step_tokens

    def _history_of(self, account: PageAccount) -> _TenantHistory:
        if (history := self._histories.get(account)) is None:
            history = self._histories[account] = _TenantHistory(
                _SHORT_BURST_STEPS * self._step_tokens
            )
        return history


def _distinct_tokens(prompts: Iterable[Sequence]) -> int:
    """Their uncached tokens. Of prompts that go on alike, only the shortest counts."""
    least: dict[object, int] = {}
    for each in prompts:
        start = len(each.tokens) - each.uncached_tokens
        key = each.namespace, each.tokens[start : start + 64].tobytes()
        tokens = each.least_uncached_tokens
        least[key] = min(least.get(key, tokens), tokens)
    return sum(least.values())
