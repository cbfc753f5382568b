"""Which sequence is preempted when KV pages run out. See docs/design/scheduling.md.

A tenant's level is its pages divided by its weight, as in `kvgrove_radix.accounting.shares`.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.slots import first_to_preempt
from kvgrove.engine.scheduling.waiting import WaitingQueue
from kvgrove_radix.accounting.accounts import PageAccount, Shortage
from kvgrove_radix.accounting.needs import Demand
from kvgrove_radix.cache import PrefixCache

# A waiting sequence's rank for pages: its tenant's priority, negated, and level. Lower goes first.
Rank = tuple[float, float]
FIRST_RANK: Rank = (-math.inf, 0.0)

# In full steps' tokens: how long a sequence waits to be guaranteed, and then decodes as such.
_GUARANTEE_STEPS = 64
_CONTEST_STEPS = 16  # how long a tenant counts as short of pages after it last was
_SMALL_STEPS_PER_STEP = 16  # however few tokens they have
# A request that is over its tenant's share overtakes another, or preempts a tenant's only request,
# only if that one's level is this many times its own.
_OVER_SHARE_FACTOR = 4
# These two keep a step's cost from growing with the tenants that wait.
_PAUSE_STEPS = 8  # between the tries of a tenant at its share, unless its own requests change
_TENANTS_PER_STEP = 32  # fair levels are worked out again after one step for each so many


class PageRules:
    """First come, first served: only a reserve takes pages from a running sequence."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self.guaranteed: Sequence | None = None  # nobody overtakes it or takes its pages
        # Tenants at their shares, each with the step in which it is tried again. Soonest first.
        self.paused: dict[PageAccount, int] = {}

    def rank(self, sequence: Sequence) -> Rank:
        return FIRST_RANK

    def overtaking_rank(self, blocked: Sequence) -> Rank:
        """A later sequence gets the pages that this one waits for only if its rank is lower."""
        return FIRST_RANK

    def overrides_shares(self, sequence: Sequence) -> bool:
        """Whether it may evict what other tenants have cached within their shares."""
        return False

    def must_wait(self, newcomer: Sequence, running: list[Sequence]) -> bool:
        """Whether a tenant that waits for pages would soon take back those that it got now."""
        return False

    def victim_for(
        self, newcomer: Sequence, running: list[Sequence], spared: Collection[Sequence]
    ) -> Sequence | None:
        """The next running sequence to preempt, if a waiting one is owed the pages it lacks."""
        return None

    def victim_to_relieve(
        self, requester: PageAccount, shortage: Shortage, running: Iterable[Sequence]
    ) -> Sequence | None:
        """The running sequence to preempt, of those whose pages would relieve the shortage."""
        helpful = [each for each in running if _helps(each.account, requester, shortage)]
        return self._first_to_preempt(helpful)

    def queued(self, sequence: Sequence) -> None:
        """A sequence has arrived."""

    def lacked_pages(self, sequence: Sequence, shortage: Shortage) -> None:
        """A waiting sequence was tried and found no pages."""

    def took_pages(self, sequence: Sequence) -> None:
        """A waiting sequence has preempted one that owed it pages."""

    def admitted(self, sequence: Sequence) -> None:
        """A sequence has begun to run."""

    def released(self, sequence: Sequence) -> None:
        """A sequence has stopped running."""

    def planned(self, tokens: int) -> None:
        """A step of so many tokens has been planned."""

    def _first_to_preempt(self, sequences: list[Sequence]) -> Sequence | None:
        return first_to_preempt(sequences)


class FairPageRules(PageRules):
    """Pages go by tenant priority, and then by weighted max-min share.

    A tenant takes pages only from tenants that stay above the level which it reaches with them, so
    no preemption can be undone by another.

    Under these rules alone, a request that is larger than its tenant's share might never finish.
    So one sequence at a time is *guaranteed*: nobody overtakes it or takes its pages.
    """

    def __init__(self, cache: PrefixCache, waiting: WaitingQueue, step_tokens: int) -> None:
        super().__init__(cache)
        self._waiting = waiting
        self._contest_tokens = _CONTEST_STEPS * step_tokens
        self._least_step_tokens = max(step_tokens // _SMALL_STEPS_PER_STEP, 1)
        self._guarantee_tokens = _GUARANTEE_STEPS * step_tokens
        self._running_priorities: Counter[int] = Counter()
        self._running_tenants: dict[PageAccount, int] = {}  # with their priorities
        self._running_counts: Counter[PageAccount] = Counter()
        self._fair_levels: dict[int, float] = {}  # by priority
        self._steps = 0
        self._levelled_at_step = 0
        # Time is counted in the tokens that the engine has computed.
        self._now = 0
        self._guarantee_ends_at = 0
        self._last_guaranteed_at = 0
        self._short_at: dict[PageAccount, int] = {}  # when each last lacked pages, oldest first

    def rank(self, sequence: Sequence) -> Rank:
        if sequence is self.guaranteed:
            return FIRST_RANK
        account = sequence.account
        pages = account.fixed_pages + self._cache.filled_pages(len(sequence.tokens))
        return -sequence.urgency.tenant_priority, pages / account.share.weight

    def overtaking_rank(self, blocked: Sequence) -> Rank:
        if blocked is self.guaranteed:
            return FIRST_RANK
        band, level = self.rank(blocked)
        fair_level = self._fair_level(blocked.urgency.tenant_priority)
        return band, min(level, max(fair_level, level / _OVER_SHARE_FACTOR))

    def overrides_shares(self, sequence: Sequence) -> bool:
        priority = sequence.urgency.tenant_priority
        outranks_another = priority > min(self._running_priorities, default=priority)
        return outranks_another or sequence is self.guaranteed

    def must_wait(self, newcomer: Sequence, running: list[Sequence]) -> bool:
        if not (self._short_at and running):
            return False
        account, cache = newcomer.account, self._cache
        own_pages = cache.request_pages(len(newcomer.tokens) + 1)
        if account.fixed_pages + own_pages <= account.floor_pages:
            return False
        if not (awaited_pages := self._awaited_pages(newcomer)):
            return False
        cache.accounts.refresh()
        room_pages = cache.pool.free_pages_for(account) + cache.accounts.totals.spare_pages
        missing_pages = own_pages + int(awaited_pages) + len(running) - room_pages
        if missing_pages <= 0:
            return False
        demand = Demand(missing_pages, self.rank(newcomer)[1], fits=False)
        return not self._preemptible(newcomer, demand, running, ())

    def victim_for(
        self, newcomer: Sequence, running: list[Sequence], spared: Collection[Sequence]
    ) -> Sequence | None:
        cache = self._cache
        if cache.accounts.handles == newcomer.account.handles:
            return None
        overrides_shares = self.overrides_shares(newcomer)
        demand = cache.demand(
            newcomer.cache_request, newcomer.tokens, overrides_shares=overrides_shares
        )
        if demand is None:
            return None
        # Cached pages are not worth the pages that running requests may always hold.
        if demand.fits and demand.missing_pages > -cache.accounts.running_allowance_pages():
            return None
        return self._first_to_preempt(self._preemptible(newcomer, demand, running, spared))

    def victim_to_relieve(
        self, requester: PageAccount, shortage: Shortage, running: Iterable[Sequence]
    ) -> Sequence | None:
        if shortage is not Shortage.OWED:  # only a reserve goes before the guarantee
            running = (each for each in running if each is not self.guaranteed)
        return super().victim_to_relieve(requester, shortage, running)

    def took_pages(self, sequence: Sequence) -> None:
        self._note_shortage(sequence.account)

    def queued(self, sequence: Sequence) -> None:
        self.paused.pop(sequence.account, None)

    def lacked_pages(self, sequence: Sequence, shortage: Shortage) -> None:
        self._note_shortage(sequence.account)
        if shortage is Shortage.SHARE:
            self.paused[sequence.account] = self._steps + _PAUSE_STEPS
        if sequence.account.handles:
            sequence.lacks_pages_since = math.inf  # its tenant is being served
            return
        sequence.lacks_pages_since = min(sequence.lacks_pages_since, self._now)
        since = max(sequence.lacks_pages_since, self._last_guaranteed_at)
        if self._now - since > self._guarantee_tokens:
            self._guarantee(sequence)

    def admitted(self, sequence: Sequence) -> None:
        self._running_priorities[sequence.urgency.tenant_priority] += 1
        self._running_tenants[sequence.account] = sequence.urgency.tenant_priority
        self._running_counts[sequence.account] += 1
        sequence.lacks_pages_since = math.inf
        if sequence.recomputed_tokens >= len(sequence.tokens):
            self._guarantee(sequence)

    def released(self, sequence: Sequence) -> None:
        priority = sequence.urgency.tenant_priority
        self._running_priorities[priority] -= 1
        if not self._running_priorities[priority]:
            del self._running_priorities[priority]
        self._running_counts[sequence.account] -= 1
        if not self._running_counts[sequence.account]:
            del self._running_tenants[sequence.account], self._running_counts[sequence.account]
        self.paused.pop(sequence.account, None)

    def planned(self, tokens: int) -> None:
        self._steps += 1
        self._now += max(tokens, self._least_step_tokens)
        if (self._steps - self._levelled_at_step) * _TENANTS_PER_STEP >= len(self._waiting.lanes):
            self._fair_levels.clear()
            self._levelled_at_step = self._steps
        for account in list(takewhile(lambda each: self.paused[each] <= self._steps, self.paused)):
            del self.paused[account]
        while self._short_at:
            account, short_at = next(iter(self._short_at.items()))
            if self._now - short_at <= self._contest_tokens:
                break
            del self._short_at[account]
        if (guaranteed := self.guaranteed) is None:
            return
        self._last_guaranteed_at = self._now
        if guaranteed.handle is None or guaranteed.computed_tokens < len(guaranteed.tokens) - 1:
            self._guarantee_ends_at = self._now + self._guarantee_tokens  # it has yet to decode
        if guaranteed.ended or self._now > self._guarantee_ends_at:
            self.guaranteed = None

    def _preemptible(
        self,
        newcomer: Sequence,
        demand: Demand,
        running: list[Sequence],
        spared: Collection[Sequence],
    ) -> list[Sequence]:
        """The sequences that may be preempted for it. Empty if they could not meet its demand."""
        by_tenant: dict[PageAccount, list[Sequence]] = {}
        for sequence in running:
            by_tenant.setdefault(sequence.account, []).append(sequence)
        by_tenant.pop(newcomer.account, None)
        owed_pages = 0
        preemptible: list[Sequence] = []
        priority = newcomer.urgency.tenant_priority
        for account, sequences in by_tenant.items():
            is_below = account.fixed_pages <= demand.level * account.share.weight
            if is_below and sequences[-1].urgency.tenant_priority >= priority:
                continue
            kept = [each for each in sequences if each in spared or each is self.guaranteed]
            if not kept and self._keeps_running(sequences[0], newcomer, demand):
                kept = sequences[:1]
            if pages := _yielding_pages(sequences, kept, newcomer, demand):
                owed_pages += pages
                preemptible += [each for each in sequences if each not in kept]
        return preemptible if owed_pages >= demand.missing_pages else []

    def _keeps_running(self, oldest: Sequence, newcomer: Sequence, demand: Demand) -> bool:
        """Whether a tenant's oldest request is spared, however far it is over the newcomer's level.

        With more tenants than the pool has room for requests, each is over its share. They run
        one after another then, and preempting one for the next would only cost its recomputation.
        """
        if demand.fits:
            return True  # it would be admitted again at once
        priority = newcomer.urgency.tenant_priority
        if oldest.urgency.tenant_priority < priority or demand.level <= self._fair_level(priority):
            return False
        most_pages = oldest.account.pages_at(demand.level * _OVER_SHARE_FACTOR)
        return self._cache.request_pages(len(oldest.tokens)) <= most_pages

    def _fair_level(self, priority: int) -> float:
        """The level of a max-min share among the open requests of at least this priority."""
        if priority not in self._fair_levels:
            waiting = self._waiting
            priorities = self._running_tenants | waiting.tenant_priorities
            demands = []
            for account, its_priority in priorities.items():
                if its_priority >= priority:
                    pages = account.fixed_pages + waiting.pages.get(account, 0)
                    weight = account.share.weight
                    demands.append((min(pages, account.limit_pages) / weight, weight))
            capacity_pages = self._cache.accounts.capacity_pages
            self._fair_levels[priority] = _max_min_level(demands, capacity_pages)
        return self._fair_levels[priority]

    def _note_shortage(self, account: PageAccount) -> None:
        self._short_at.pop(account, None)
        self._short_at[account] = self._now

    def _awaited_pages(self, newcomer: Sequence) -> float:
        """What tenants that are short of pages wait for, and would be owed by the newcomer."""
        rank, overtaking_rank = self.rank(newcomer), self.overtaking_rank(newcomer)
        pages = 0.0
        for account in self._short_at:
            lanes = self._waiting.lanes.get(account)
            if not lanes or account is newcomer.account:
                continue
            if account.in_remainder != newcomer.account.in_remainder:
                continue
            their_rank = overtaking_rank
            for lane in lanes.values():
                if (lane_rank := self.rank(lane.oldest[0])) < their_rank:
                    their_rank = lane_rank
            if their_rank >= overtaking_rank:
                continue
            most_pages = account.limit_pages
            if their_rank[0] == rank[0]:
                most_pages = min(most_pages, account.pages_at(rank[1]))
            pages += max(min(self._waiting.pages[account], most_pages - account.fixed_pages), 0)
        return pages

    def _guarantee(self, sequence: Sequence) -> None:
        if self.guaranteed is None:
            self.guaranteed = sequence
            self._guarantee_ends_at = self._now + self._guarantee_tokens
            sequence.recomputed_tokens = 0

    def _first_to_preempt(self, sequences: list[Sequence]) -> Sequence | None:
        """One of the tenant with the lowest priority, and then the highest level."""

        def order(sequence: Sequence) -> tuple[int, float]:
            account = sequence.account
            return sequence.urgency.tenant_priority, -account.fixed_pages / account.share.weight

        if not sequences:
            return None
        account = min(reversed(sequences), key=order).account
        return first_to_preempt([each for each in sequences if each.account is account])


def _max_min_level(demands: list[tuple[float, float]], pages: float) -> float:
    """The level at which `pages` run out, or infinity if every demand can be met.

    A demand is the level that a tenant wants, and its weight.
    """
    left_weight = sum(weight for _, weight in demands)
    for level, weight in sorted(demands):
        if level * left_weight > pages:
            return pages / left_weight
        pages -= level * weight
        left_weight -= weight
    return math.inf


def _helps(account: PageAccount, requester: PageAccount, shortage: Shortage) -> bool:
    """Whether preempting one of the account's sequences would relieve another's shortage."""
    match shortage:
        case Shortage.OWN:
            return account is requester
        case Shortage.REMAINDER:
            return account.in_remainder
        case Shortage.OWED:
            return account.is_borrowing
        case Shortage.POOL | Shortage.SHARE:
            return account.is_borrowing or account is requester


def _yielding_pages(
    sequences: list[Sequence], kept: list[Sequence], newcomer: Sequence, demand: Demand
) -> int:
    """What one tenant's running `sequences` must give up for a newcomer, while `kept` go on."""
    account = sequences[0].account
    lead = newcomer.urgency.tenant_priority - sequences[-1].urgency.tenant_priority
    if lead < 0 or len(kept) == len(sequences):
        return 0
    if account.in_remainder != newcomer.account.in_remainder:
        return 0
    share_pages = math.ceil(demand.level * account.share.weight)
    if lead > 0 and not demand.fits:
        share_pages = 0
    kept_pages = sum(each.running_pages for each in kept)
    least_pages = max(share_pages, account.floor_pages, account.pinned_pages + kept_pages)
    return max(account.fixed_pages - least_pages, 0)
