"""Whose prompt goes next. docs/scheduling.md gives the rules and their reasons.

Age is counted in tokens that the engine has computed, so it means the same on any device.
"""

import heapq
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from kvgrove.engine.fair_share import FairShare
from kvgrove.engine.sequence import SHORT_OUTPUT_TOKENS, Sequence
from kvgrove.engine.slots import FullSlots
from kvgrove_radix.accounts import Account
from kvgrove_radix.cache import PrefixCache

SHORT_INPUT_TOKENS = 512
# These count full steps, of --max-num-batched-tokens each.
_CREDIT_STEPS = 4
_DEBT_STEPS = 16
_OVERLOAD_STEPS = 8  # of waiting prompts
_OVERDUE_STEPS = 16  # then no later request of its lane overtakes it
_STARVED_STEPS = 64  # then other tenants' priority no longer holds it back
_SHORT_BURST_STEPS = 4
_SMALL_STEPS_PER_STEP = 16  # however few tokens they have
_SHORT_PER_LONG_TOKEN = 3
# How many of a lane's oldest, and of its most urgent, a step looks up in the cache.
_LOOKAHEAD_SEQUENCES = 32
_REMEMBERED_TENANTS = 4096
_FIRST_GUESS_TOKENS = 4 * SHORT_OUTPUT_TOKENS

by_arrival = attrgetter("arrival")


class Order(ABC):
    """Between two turns, the scheduler calls `granted` for what it made of the first."""

    @abstractmethod
    def turns(
        self,
        prefilling: list[Sequence],
        waiting: list[Sequence],
        is_crowded: bool,
        may_admit: Callable[[Sequence], bool],
    ) -> Iterator[Sequence]:
        """Both lists are oldest first. `is_crowded`: slots or pages do not go round."""

    @abstractmethod
    def displaced_by(self, newcomer: Sequence, slots: FullSlots) -> Sequence | None: ...

    @abstractmethod
    def queued(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def decoded(self, sequences: Collection[Sequence]) -> None: ...

    @abstractmethod
    def drafted(self, sequence: Sequence, tokens: int) -> None: ...

    @abstractmethod
    def granted(self, sequence: Sequence, tokens: int) -> None: ...

    @abstractmethod
    def ended(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def tokens_ahead(self, newcomer: Sequence, prompts: Iterable[Sequence]) -> float:
        """A low estimate of the others' tokens that will be computed before its first."""


class FirstCome(Order):
    """No shares, lanes or priorities, and nobody takes another's slot."""

    def turns(
        self,
        prefilling: list[Sequence],
        waiting: list[Sequence],
        is_crowded: bool,
        may_admit: Callable[[Sequence], bool],
    ) -> Iterator[Sequence]:
        return heapq.merge(prefilling, filter(may_admit, list(waiting)), key=by_arrival)

    def displaced_by(self, newcomer: Sequence, slots: FullSlots) -> None:
        return None

    def queued(self, sequence: Sequence) -> None:
        pass

    def decoded(self, sequences: Collection[Sequence]) -> None:
        pass

    def drafted(self, sequence: Sequence, tokens: int) -> None:
        pass

    def granted(self, sequence: Sequence, tokens: int) -> None:
        pass

    def ended(self, sequence: Sequence) -> None:
        pass

    def tokens_ahead(self, newcomer: Sequence, prompts: Iterable[Sequence]) -> float:
        return _distinct_tokens(prompts)


@dataclass(slots=True)
class _Habits:
    short_credit_tokens: int  # what its short lane may have before the long one gets a turn
    output_tokens: float = _FIRST_GUESS_TOKENS  # of its replies that end before their limit


class FairOrder(Order):
    def __init__(self, cache: PrefixCache, step_tokens: int) -> None:
        self._cache = cache
        self._step_tokens = step_tokens
        self._shares = FairShare(_CREDIT_STEPS * step_tokens, _DEBT_STEPS * step_tokens)
        self._habits: dict[Account, _Habits] = {}
        self._open: Counter[Account] = Counter()
        self._computed_tokens = 0

    def queued(self, sequence: Sequence) -> None:
        sequence.queued_at_tokens = self._computed_tokens
        self._open[sequence.claim.account] += 1
        self._classify(sequence)

    def ended(self, sequence: Sequence) -> None:
        account = sequence.claim.account
        if 0 < sequence.output_tokens < sequence.max_output_tokens:
            habits = self._habits_of(account)
            habits.output_tokens += (sequence.output_tokens - habits.output_tokens) / 4
        self._open[account] -= 1
        if not self._open[account]:
            del self._open[account]
        if max(len(self._habits), len(self._shares)) > 2 * len(self._open) + _REMEMBERED_TENANTS:
            self._habits = {each: self._habits_of(each) for each in self._open}
            self._shares.keep_only(self._open)

    def decoded(self, sequences: Collection[Sequence]) -> None:
        self._computed_tokens += max(len(sequences), self._step_tokens // _SMALL_STEPS_PER_STEP)
        for account, tokens in Counter([each.claim.account for each in sequences]).items():
            self._shares.charge(account, tokens)

    def drafted(self, sequence: Sequence, tokens: int) -> None:
        self._shares.charge(sequence.claim.account, tokens)

    def granted(self, sequence: Sequence, tokens: int) -> None:
        self._computed_tokens += tokens
        self._shares.give_turn(account := sequence.claim.account)
        self._shares.charge(account, tokens)
        habits, most_tokens = self._habits_of(account), _SHORT_BURST_STEPS * self._step_tokens
        credit_tokens = max(habits.short_credit_tokens, 0)
        credit_tokens += _SHORT_PER_LONG_TOKEN * tokens if sequence.is_long else -tokens
        habits.short_credit_tokens = min(credit_tokens, most_tokens)

    def displaced_by(self, newcomer: Sequence, slots: FullSlots) -> Sequence | None:
        return slots.owed_to(newcomer, self._is_older(newcomer, _STARVED_STEPS))

    def turns(
        self,
        prefilling: list[Sequence],
        waiting: list[Sequence],
        is_crowded: bool,
        may_admit: Callable[[Sequence], bool],
    ) -> Iterator[Sequence]:
        self._shares.rebase()
        queues = self._queues(prefilling, waiting, is_crowded)
        heap = [
            (band, self._shares.tag(account), place, account, self._lanes(own, may_admit))
            for place, ((band, account), own) in enumerate(queues.items())
        ]
        heapq.heapify(heap)
        while heap:
            band, _, place, account, turns = heapq.heappop(heap)
            if (sequence := next(turns, None)) is not None:
                yield sequence
                heapq.heappush(heap, (band, self._shares.tag(account), place, account, turns))

    def tokens_ahead(self, newcomer: Sequence, prompts: Iterable[Sequence]) -> float:
        account, rank = newcomer.claim.account, self._rank(newcomer)
        by_tenant: defaultdict[Account, list[Sequence]] = defaultdict(list)
        for each in prompts:
            if each.claim.account is account:
                if each.is_long == newcomer.is_long and self._rank(each) < rank:
                    by_tenant[account].append(each)
            elif each.urgency.tenant_priority >= newcomer.urgency.tenant_priority:
                by_tenant[each.claim.account].append(each)
        own_tokens, weight = _distinct_tokens(by_tenant.pop(account, ())), account.share.weight
        due = self._shares.tag(account)
        due += max(own_tokens + newcomer.uncached_tokens - self._step_tokens, 0) / weight
        return own_tokens + sum(
            min(
                _distinct_tokens(theirs), max(due - self._shares.tag(other), 0) * other.share.weight
            )
            for other, theirs in by_tenant.items()
        )

    def _queues(
        self, prefilling: list[Sequence], waiting: list[Sequence], is_crowded: bool
    ) -> dict[tuple[int, Account], list[Sequence]]:
        """By band and tenant. All are in band 0, but those that overload holds back."""
        priorities = {each.urgency.tenant_priority for each in waiting}
        holds_back = len(priorities) > 1 and (
            is_crowded
            or sum(each.uncached_tokens for each in waiting) > _OVERLOAD_STEPS * self._step_tokens
        )
        top = max(priorities, default=0)
        queues = defaultdict(list)
        for sequence in prefilling:
            queues[0, sequence.claim.account].append(sequence)
        for sequence in waiting:
            is_held = holds_back and not self._is_older(sequence, _STARVED_STEPS)
            band = top - sequence.urgency.tenant_priority if is_held else 0
            queues[band, sequence.claim.account].append(sequence)
        return queues

    def _lanes(
        self, sequences: list[Sequence], may_admit: Callable[[Sequence], bool]
    ) -> Iterator[Sequence]:
        """One tenant's turns. Nothing is looked up until its first."""
        habits = self._habits_of(sequences[0].claim.account)
        considered = [each for each in sequences if each.handle is not None]
        considered += filter(may_admit, _foremost(sequences))
        for sequence in considered:
            sequence.measure(self._cache)
            self._classify(sequence)
        considered.sort(key=self._rank, reverse=True)
        short, long = ([s for s in considered if s.is_long == lane] for lane in (False, True))
        if not any(each.is_long for each in sequences):
            habits.short_credit_tokens = _SHORT_BURST_STEPS * self._step_tokens
        while short and long:
            low, high = sorted((short, long), key=lambda lane: lane[-1].urgency.priority)
            is_outranked = low[-1].urgency.priority < high[-1].urgency.priority
            if is_outranked and not self._is_older(low[-1], _OVERDUE_STEPS):
                yield high.pop()
            else:
                yield (short if habits.short_credit_tokens > 0 else long).pop()
        yield from reversed(short or long)

    def _rank(self, sequence: Sequence) -> tuple[float, ...]:
        arrival = by_arrival(sequence)
        if self._is_older(sequence, _OVERDUE_STEPS):
            return (0, arrival)
        work_tokens = sequence.uncached_tokens + self._expected_output(sequence)
        return (1, -sequence.urgency.priority, work_tokens, arrival)

    def _classify(self, sequence: Sequence) -> None:
        """Its lane is fixed at its first admission."""
        if sequence.cached_tokens is None:
            sequence.began_long = (
                sequence.uncached_tokens > SHORT_INPUT_TOKENS
                or self._expected_output(sequence) > SHORT_OUTPUT_TOKENS
            )

    def _expected_output(self, sequence: Sequence) -> float:
        """A limit says little by itself: many clients send none, or a generous one."""
        if sequence.runs_to_limit:
            return sequence.max_output_tokens
        usual_tokens = self._habits_of(sequence.claim.account).output_tokens
        return min(sequence.max_output_tokens, round(usual_tokens))

    def _is_older(self, sequence: Sequence, steps: int) -> bool:
        return self._computed_tokens - sequence.queued_at_tokens > steps * self._step_tokens

    def _habits_of(self, account: Account) -> _Habits:
        if (habits := self._habits.get(account)) is None:
            habits = self._habits[account] = _Habits(_SHORT_BURST_STEPS * self._step_tokens)
        return habits


def _foremost(sequences: list[Sequence]) -> Iterable[Sequence]:
    """The oldest and the most urgent of those that wait in each lane."""
    found: list[Sequence] = []
    for is_long in (False, True):
        lane = [each for each in sequences if each.handle is None and each.is_long == is_long]
        found += lane[:_LOOKAHEAD_SEQUENCES]
        lane.sort(key=attrgetter("urgency.priority"), reverse=True)
        found += lane[:_LOOKAHEAD_SEQUENCES]
    return dict.fromkeys(found)


def _distinct_tokens(prompts: Iterable[Sequence]) -> int:
    """Prompts whose uncached parts begin alike may share nearly all, so the least one counts."""
    least: dict[object, int] = {}
    for each in prompts:
        start = len(each.tokens) - each.uncached_tokens
        key = each.namespace, each.tokens[start : start + 64].tobytes()
        least[key] = min(least.get(key, each.uncached_tokens), each.uncached_tokens)
    return sum(least.values())
