"""Which sequence's token counts and biases each slot on the device holds.

A slot is a cache of what follows from a sequence's tokens, so nothing has to release one. A new
sequence takes the slot that has gone unused for longest. If the former owner is sampled again, as
after a preemption, it takes another slot and its tokens are counted anew.
"""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.engine.sampling.penalties import Penalties


class PenaltySlots:
    def __init__(self, slots: int) -> None:
        self._owners: dict[int, weakref.ref[Penalties]] = {}  # by slot
        self._used_at = np.zeros(slots, np.int64)
        self._uses = 0
        self._counted_tokens = np.zeros(slots, np.int64)  # where each slot's counts end

    def assign(self, wanting: Sequence[Penalties]) -> tuple[NDArray[np.int64], list[int]]:
        """Give each a slot. Returns those, and the places where a slot changed its owner.

        There must be no fewer slots than distinct entries.
        """
        self._uses += 1
        known = [each.slot for each in wanting if each.slot is not None]
        held = np.frombuffer(array("q", known), np.int64)
        self._used_at[held] = self._uses
        if len(held) == len(wanting):
            return held, []
        oldest_first = iter(self._used_at.argsort(kind="stable").tolist())
        changed = []
        for place, penalties in enumerate(wanting):
            if penalties.slot is None:
                self._hand_over(next(oldest_first), penalties)
                changed.append(place)
        return np.array([each.slot for each in wanting]), changed

    def take_new_tokens(self, slots: NDArray[np.int64], lengths: NDArray[Any]) -> NDArray[np.int64]:
        """How many tokens each slot has yet to count, of its sequence of this length.

        They are taken as counted from now on. Where a slot is repeated, the first gets them all.
        """
        counts: NDArray[np.int64] = lengths - self._counted_tokens[slots]
        self._counted_tokens[slots] = lengths
        places, first_places = np.arange(len(slots)), np.full(len(self._used_at), len(slots))
        np.minimum.at(first_places, slots, places)
        counts[first_places[slots] != places] = 0
        return counts

    def _hand_over(self, slot: int, penalties: Penalties) -> None:
        assert self._used_at[slot] < self._uses
        if slot in self._owners and (former := self._owners[slot]()) is not None:
            former.slot = None
        self._owners[slot] = weakref.ref(penalties)
        self._used_at[slot] = self._uses
        penalties.slot = slot
        self._counted_tokens[slot] = penalties.prompt_tokens
