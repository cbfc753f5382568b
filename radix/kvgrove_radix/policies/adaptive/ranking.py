"""Finds the entry that is worth least, at a cost that does not grow with entries or tenants.

A tenant's entries of one kind queue by age. Worth rises with age to a peak and then falls, so the
least is at one of the queue's ends. The queues are kept in order of that worth, which is worked
out again when an end changes, and for a few queues in turn at each choice, as time moves it.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.policies.adaptive.curves import Curve

Item = TypeVar("Item", bound=Hashable)

_REVIEWS_PER_CHOICE = 3


@dataclass(slots=True, eq=False)
class _Queue(Generic[Item]):
    account: PageAccount
    curve: Curve
    entries: list[tuple[int, int, Item]] = field(default_factory=list)  # tick, serial, item
    bid: tuple[float, int, int, Item] | None = None  # worth and entry, while it is in the order


class Ranking(Generic[Item]):
    def __init__(self, clock: Clock, band_ends: list[float]) -> None:
        self._clock = clock
        self._band_ends = band_ends[:-1]  # the last band takes every greater age
        self._serials = count()
        self._places: dict[Item, tuple[_Queue[Item], tuple[int, int, Item]]] = {}
        self._queues: dict[PageAccount, dict[Curve, _Queue[Item]]] = {}
        self._sheltered: set[PageAccount] = set()
        self._bids: list[tuple[float, int, int, Item]] = []
        # The longest unreviewed first.
        self._review_order: OrderedDict[_Queue[Item], None] = OrderedDict()

    def add(self, item: Item, account: PageAccount, curve: Curve, tick: int) -> None:
        queues = self._queues.setdefault(account, {})
        if (queue := queues.get(curve)) is None:
            queue = queues[curve] = _Queue(account, curve)
        entry = tick, next(self._serials), item
        self._places[item] = queue, entry
        insort(queue.entries, entry)
        self._review(queue)

    def discard(self, item: Item) -> None:
        if (place := self._places.pop(item, None)) is None:
            return
        queue, entry = place
        del queue.entries[bisect_left(queue.entries, entry)]
        self._review(queue)
        if not queue.entries:
            queues = self._queues[queue.account]
            del queues[queue.curve]
            if not queues:
                del self._queues[queue.account]
                self._sheltered.discard(queue.account)

    def shelter(self, account: PageAccount, sheltered: bool) -> None:
        """Say whether `least` must pass over its entries. This lapses when it has none."""
        if sheltered != (account in self._sheltered) and account in self._queues:
            self._sheltered ^= {account}
            for queue in self._queues[account].values():
                self._review(queue)

    def least(self) -> Item | None:
        if not self._bids:
            return None
        for _ in range(min(_REVIEWS_PER_CHOICE, len(self._review_order))):
            self._review(next(iter(self._review_order)))
        return self._bids[0][3]

    def least_of(self, account: PageAccount) -> Item:
        """It has an entry."""
        return min(map(self._bid, self._queues[account].values()))[3]

    def _bid(self, queue: _Queue[Item]) -> tuple[float, int, int, Item]:
        now, worths, ends = self._clock.ticks, queue.curve.worths, self._band_ends
        oldest, youngest = queue.entries[0], queue.entries[-1]
        old_worth = worths[bisect_right(ends, now - oldest[0])]
        young_worth = worths[bisect_right(ends, now - youngest[0])]
        worth, entry = (young_worth, youngest) if young_worth < old_worth else (old_worth, oldest)
        return worth * queue.account.share.weight, *entry

    def _review(self, queue: _Queue[Item]) -> None:
        bid = self._bid(queue) if queue.entries and queue.account not in self._sheltered else None
        self._review_order.pop(queue, None)
        if bid is not None:
            self._review_order[queue] = None
        if bid != queue.bid:
            if queue.bid is not None:
                del self._bids[bisect_left(self._bids, queue.bid)]
            if bid is not None:
                insort(self._bids, bid)
            queue.bid = bid
