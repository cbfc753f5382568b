"""A limit of so many a minute."""

import math

_MINUTE_SECONDS = 60


class Bucket:
    """Use fills it, and it drains at `limit` a minute. Filled past `limit`, it is in debt.

    Call `drain` before anything else; the other methods act at the time last given to it.
    """

    __slots__ = ("_drained_at", "_empty_at", "level", "limit")

    def __init__(self) -> None:
        self.limit: int | None = None
        self.level = 0.0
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

    def give_back(self, amount: int, added_at: float) -> None:
        """If it has been empty since, the amount has drained, and what it holds is another's."""
        if self._empty_at <= added_at:
            self.level = max(0.0, self.level - amount)

    def seconds_until_room(self, amount: int) -> float:
        """For an amount within the limit."""
        if not self.limit:
            return 0.0
        return max(0.0, self.level + amount - self.limit) * _MINUTE_SECONDS / self.limit
