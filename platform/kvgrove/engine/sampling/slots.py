"""Which sequence's token counts and biases each slot on the device holds.

A slot is a cache of what follows from a sequence's tokens, so nothing has to release one. A new
sequence takes the slot that has gone unused for longest. If the former owner is sampled again, as
after a preemption, it takes another slot and its tokens are counted anew.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from kvgrove.engine.sampling.penalties import Penalties


class PenaltySlots:
    def __init__(self, slots: int) -> None:
        self._owners: dict[int, weakref.ref[Penalties]] = {}  # by slot
        self._used_at = np.zeros(slots, np.int64)
        self._uses = 0

    def assign(self, wanting: Sequence[Penalties]) -> list[int]:
        """Give each a slot, and return the places in `wanting` where a slot changed its owner.

        There must be no fewer slots than distinct entries.
        """
        self._uses += 1
        held = [each.slot for each in wanting if each.slot is not None]
        self._used_at[held] = self._uses
        if len(held) == len(wanting):
            return []
        oldest_first = iter(self._used_at.argsort(kind="stable").tolist())
        changed = []
        for place, penalties in enumerate(wanting):
            if penalties.slot is None:
                self._hand_over(next(oldest_first), penalties)
                changed.append(place)
        return changed

    def _hand_over(self, slot: int, penalties: Penalties) -> None:
        assert self._used_at[slot] < self._uses
        if slot in self._owners and (former := self._owners[slot]()) is not None:
            former.slot = None
        self._owners[slot] = weakref.ref(penalties)
        self._used_at[slot] = self._uses
        penalties.slot = slot
        penalties.uploaded_tokens = penalties.prompt_tokens
