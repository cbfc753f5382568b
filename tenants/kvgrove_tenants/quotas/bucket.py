"""A per-minute limit as a leaky bucket, and this gateway's share of it."""

import math

from kvgrove_tenants.quotas.lease import MINUTE_SECONDS, NO_SHARE, RateShare


class Bucket:
    """A leaky bucket that drains at `size` a minute. Filled past `size`, it is in debt."""

    __slots__ = ("_drained_at", "_empty_at", "level", "size")

    def __init__(self) -> None:
        self.size = 0
        self.level = 0.0
        self._drained_at = self._empty_at = -math.inf

    def drain(self, now: float) -> None:
        if self.size and self.level:
            self.level -= (now - self._drained_at) * self.size / MINUTE_SECONDS
        if self.level <= 0:
            self.level = 0.0
            self._empty_at = now
        self._drained_at = now

    def give_back(self, amount: int, added_at: float) -> None:
        """Refund an amount, unless the bucket has emptied since it was added."""
        if self._empty_at <= added_at:
            self.level -= min(self.level, amount)


class RateLimit:
    """A per-minute limit as one gateway has it.

    `own` is the gateway's leased share, and decides what it may admit. `total` is the whole limit
    with every gateway's use as of the last renewal, and decides what clients are told.

    Call `drain` before anything else; the other methods act at the time last given to it.
    """

    __slots__ = ("_moved_level", "limit", "own", "total")

    def __init__(self) -> None:
        self.limit: int | None = None
        self.own = Bucket()
        self.total = Bucket()
        self._moved_level = 0.0

    @property
    def is_held_whole(self) -> bool:
        return self.own.size == self.total.size

    @property
    def remaining(self) -> int:
        return max(0, math.floor(self.total.size - self.total.level))

    def drain(self, now: float) -> None:
        if self.limit:
            self.own.drain(now)
            self.total.drain(now)

    def set_limit(self, limit: int | None, now: float) -> None:
        """Change the limit.

        The share keeps its proportion. Earlier use costs at most a minute under a new limit.
        """
        if limit == self.limit:
            return
        size = limit or 0
        self.own.size = self.own.size * size // self.limit if self.limit else 0
        self.total.size = size
        self.limit = limit
        for bucket in (self.own, self.total):
            bucket.level = min(bucket.level, size)
            bucket.drain(now)

    def hold_whole(self, inherited_level: float = 0.0) -> None:
        self.own.size = self.total.size
        self.own.level += inherited_level
        self.total.level = self.own.level

    def add(self, amount: int) -> None:
        if self.limit:
            self.own.level += amount
            self.total.level += amount

    def give_back(self, amount: int, added_at: float) -> None:
        self.own.give_back(amount, added_at)
        self.total.give_back(amount, added_at)

    def covers(self, amount: int) -> bool:
        """Whether this gateway's share has room."""
        return self.limit is None or self.own.level + amount <= self.own.size

    def seconds_until_room(self, amount: int) -> float:
        """The wait until the whole limit has room for an amount that is within it."""
        if not self.limit:
            return 0.0
        return max(0.0, self.total.level + amount - self.limit) * MINUTE_SECONDS / self.limit

    def share(self) -> RateShare:
        if not self.limit:
            return NO_SHARE
        return RateShare(self.limit, self.own.size, self.own.level, self._moved_level)

    def renew(self, asked: RateShare, granted: RateShare, level_elsewhere: float) -> None:
        """Take in a renewal, keeping the use that came while it was under way."""
        if not self.limit or not asked.limit:
            return
        self._moved_level = granted.moved_level
        self.own.size = granted.share * self.limit // asked.limit
        self.own.level = max(self.own.level + granted.level - asked.level, 0.0)
        self.total.level = self.own.level + level_elsewhere
