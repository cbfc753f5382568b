"""A limit of so many a minute."""

import math

_MINUTE_SECONDS = 60


class Bucket:
    """Use fills it, and it drains at `limit` a minute. Filled past `limit`, it is in debt.

    Call `drain` before anything else; the other methods act at the time last given to it.
    """

    __slots__ = ("_drained_at", "_empty_at", "_untold", "level", "limit")

    def __init__(self) -> None:
        self.limit: int | None = None
        self.level = 0.0
        self._untold = 0.0
        self._drained_at = self._empty_at = -math.inf

    def drain(self, now: float) -> None:
        if self.limit and self.level:
            self.level -= (now - self._drained_at) * self.limit / _MINUTE_SECONDS
        if self.level <= 0:
            self.level, self._empty_at = 0.0, now
        self._drained_at = now

    def set_limit(self, limit: int | None) -> None:
        """What was used under another limit costs at most a minute under the new one."""
        if limit != self.limit:
            self.limit = limit
            self.level = min(self.level, limit or 0)

    def add(self, amount: int) -> None:
        if self.limit:
            self.level += amount
            self._untold += amount

    def give_back(self, amount: int, added_at: float) -> None:
        """If it has been empty since, the amount has drained, and what it holds is another's."""
        if self._empty_at <= added_at:
            returned = min(self.level, amount)
            self.level -= returned
            self._untold -= returned

    def take_untold(self) -> float:
        """What this gateway has added since the last call, less what it gave back."""
        untold, self._untold = self._untold, 0.0
        return untold

    def hear(self, limit: int | None, added: float, level: float) -> None:
        """Another gateway has added this much, and its bucket holds at least `level`."""
        self.set_limit(limit)
        if limit:
            self.level = max(self.level + added, level)

    def seconds_until_room(self, amount: int) -> float:
        """For an amount within the limit."""
        if not self.limit:
            return 0.0
        return max(0.0, self.level + amount - self.limit) * _MINUTE_SECONDS / self.limit
