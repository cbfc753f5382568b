"""Finds the greatest age ÷ weight among many entrants, in logarithmic time.

It is a kinetic tournament: each match remembers when its loser will overtake, and is played again
only then, or when an entrant below it changes.
"""

from collections.abc import Hashable
from math import inf
from typing import Generic, TypeVar

Entrant = TypeVar("Entrant", bound=Hashable)


class AgeRace(Generic[Entrant]):
    def __init__(self) -> None:
        self._slots: dict[Entrant, int] = {}
        self._vacant = [0]
        # A binary tree in an array: match `i` is between `2i` and `2i + 1`. Slots are its leaves.
        self._leaves = 1
        self._winners: list[tuple[int, float, Entrant] | None] = [None, None]
        self._replay_at = [inf, inf]

    def enter(self, entrant: Entrant, since: int, weight: float) -> None:
        if (slot := self._slots.get(entrant)) is None:
            if not self._vacant:
                self._double()
            slot = self._slots[entrant] = self._vacant.pop()
        self._put(slot, (since, weight, entrant))

    def withdraw(self, entrant: Entrant) -> None:
        if (slot := self._slots.pop(entrant, None)) is not None:
            self._vacant.append(slot)
            self._put(slot, None)

    def oldest(self, now: int) -> Entrant | None:
        """`now` never goes back."""
        if self._replay_at[1] <= now:
            self._play(1, now)
        winner = self._winners[1]
        return None if winner is None else winner[2]

    def _put(self, slot: int, entry: tuple[int, float, Entrant] | None) -> None:
        index = self._leaves + slot
        if self._winners[index] != entry:
            self._winners[index] = entry
            while (index := index // 2) and self._replay_at[index] != -inf:
                self._replay_at[index] = -inf

    def _play(self, index: int, now: int) -> None:
        replay_at, winners, left = self._replay_at, self._winners, 2 * index
        if replay_at[left] <= now:
            self._play(left, now)
        if replay_at[left + 1] <= now:
            self._play(left + 1, now)
        due = min(replay_at[left], replay_at[left + 1])
        winner, loser = winners[left], winners[left + 1]
        if winner is None or loser is None:
            winner = winner or loser
        else:
            if (now - winner[0]) * loser[1] < (now - loser[0]) * winner[1]:
                winner, loser = loser, winner
            if loser[1] < winner[1]:
                crossing = (loser[0] * winner[1] - winner[0] * loser[1]) / (winner[1] - loser[1])
                due = min(due, crossing)
        winners[index], replay_at[index] = winner, due

    def _double(self) -> None:
        entries, slots = self._winners[self._leaves :], self._leaves
        self._leaves = 2 * slots
        self._winners = [*[None] * self._leaves, *entries, *[None] * slots]
        self._replay_at = [-inf] * self._leaves + [inf] * self._leaves
        self._vacant = list(range(self._leaves - 1, slots - 1, -1))
