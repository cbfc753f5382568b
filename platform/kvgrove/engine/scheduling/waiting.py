"""The sequences that wait for admission, filed so that a step need not look at them all."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove_radix.accounting.accounts import PageAccount

# How many of a lane's oldest, and of its most urgent, a step considers.
_LOOKAHEAD_SEQUENCES = 32

by_arrival = attrgetter("arrival")
MayAdmit = Callable[[Sequence], bool]


def _by_urgency(sequence: Sequence) -> tuple[int, int]:
    return -sequence.urgency.priority, by_arrival(sequence)


class LaneQueue:
    """One tenant's short or long sequences. It is never empty."""

    def __init__(self) -> None:
        self.oldest: list[Sequence] = []
        self.most_urgent: list[Sequence] = []

    def candidates(self, may_admit: MayAdmit) -> list[Sequence]:
        """Those worth trying. None may be admitted if neither the oldest nor most urgent may."""
        oldest, most_urgent = self.oldest[0], self.most_urgent[0]
        if not (may_admit(oldest) or (most_urgent is not oldest and may_admit(most_urgent))):
            return []
        both = self.oldest[:_LOOKAHEAD_SEQUENCES] + self.most_urgent[:_LOOKAHEAD_SEQUENCES]
        return list(filter(may_admit, dict.fromkeys(both)))


class WaitingQueue:
    """The waiting sequences, oldest first. Remove one before its lane or priority changes."""

    def __init__(self, pages_for: Callable[[int], float]) -> None:
        """`pages_for` gives the pages that a sequence of so many tokens holds as it runs."""
        self._pages_for = pages_for
        self.lanes: dict[PageAccount, dict[bool, LaneQueue]] = {}  # by `is_long`
        self.tenant_priorities: dict[PageAccount, int] = {}
        self.pages: dict[PageAccount, float] = {}
        self._all: list[Sequence] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._all)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def add(self, sequence: Sequence) -> None:
        account = sequence.account
        lane = self.lanes.setdefault(account, {}).setdefault(sequence.is_long, LaneQueue())
        insort(lane.oldest, sequence, key=by_arrival)
        insort(lane.most_urgent, sequence, key=_by_urgency)
        insort(self._all, sequence, key=by_arrival)
        self._members.add(sequence)
        self.pages[account] = self.pages.get(account, 0) + self._pages_for(len(sequence.tokens))
        self.tenant_priorities[account] = sequence.urgency.tenant_priority

    def remove(self, sequence: Sequence) -> None:
        self._members.remove(sequence)
        account = sequence.account
        lanes = self.lanes[account]
        lane = lanes[sequence.is_long]
        self.pages[account] -= self._pages_for(len(sequence.tokens))
        for line in (lane.oldest, self._all):
            del line[bisect_left(line, by_arrival(sequence), key=by_arrival)]
        del lane.most_urgent[bisect_left(lane.most_urgent, _by_urgency(sequence), key=_by_urgency)]
        if not lane.oldest:
            del lanes[sequence.is_long]
        if not lanes:
            del self.lanes[account], self.tenant_priorities[account], self.pages[account]
