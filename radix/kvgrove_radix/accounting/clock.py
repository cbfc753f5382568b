"""The cache's time, and what falls due in it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


@dataclass(slots=True)
class Clock:
    """Lifetimes are in seconds, which the caller supplies. Policies measure age in ticks.

    A tick passes for each page that a request asks for, found or not. So the order of eviction
    follows from the traffic alone, and a replay repeats it at any speed.
    """

    seconds: float = 0.0
    ticks: int = 0


class Deadlines(Generic[Item]):
    def __init__(self) -> None:
        self.by_item: dict[Item, float] = {}
        self._heap: list[tuple[float, int, Item]] = []  # with entries that have been overtaken
        self._order = count()

    def set(self, item: Item, deadline: float) -> None:
        self.by_item[item] = deadline
        heappush(self._heap, (deadline, next(self._order), item))
        if len(self._heap) > 2 * len(self.by_item) + 64:
            self._heap[:] = [(at, next(self._order), each) for each, at in self.by_item.items()]
            heapify(self._heap)

    @property
    def earliest(self) -> float:
        """Nothing is due before it."""
        return self._heap[0][0] if self._heap else inf

    def cancel(self, item: Item) -> None:
        self.by_item.pop(item, None)

    def due(self, now: float) -> Iterator[Item]:
        """Take out what is due, earliest first. Deadlines may be set meanwhile."""
        while self._heap and self._heap[0][0] <= now:
            deadline, _, item = heappop(self._heap)
            if self.by_item.get(item) == deadline:
                del self.by_item[item]
                yield item
