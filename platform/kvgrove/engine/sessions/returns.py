"""When a tenant's sessions come back after a reply, as learnt from those that did."""

from bisect import bisect_left
from typing import NamedTuple

# The ends of the histograms' buckets, from 4 ms to over an hour.
_EDGES_SECONDS = [2 ** (step / 2) for step in range(-16, 25)]
LONGEST_PAUSE_SECONDS = _EDGES_SECONDS[-1]
_HALVED_AT_REPLIES = 2048
_TRUSTED_REPLIES = 12  # with fewer, the histogram of a broader kind is used
_MOST_KINDS = 64
# Long pauses are the last to be seen, so the buckets after the longest so far get a part of one.
_UNSEEN_BUCKETS = 4
_UNSEEN_RETURNS = 0.25
# A kind that returns less often is one-off traffic.
_LEAST_RETURN_RATE = 1 / 8


class ReplyEnd(NamedTuple):
    """How a reply ended."""

    reason: str = ""
    tool: str = ""  # the first that it called


UNKNOWN_END = ReplyEnd()


# Whether it was a session's first reply, its stop reason and its tool. A prefix is a broader kind.
Kind = tuple[bool | str, ...]


class Pauses:
    """The pauses after one kind of reply. Replies that are not in `returns` got no next request."""

    def __init__(self) -> None:
        self.replies = 0.0
        self.returns = [0.0] * len(_EDGES_SECONDS)
        self._last_bucket = -1

    @property
    def is_one_off(self) -> bool:
        return self._last_bucket < 0 or sum(self.returns) < _LEAST_RETURN_RATE * self.replies

    def add_reply(self) -> None:
        self.replies += 1
        if self.replies >= _HALVED_AT_REPLIES:
            self.replies /= 2
            self.returns = [each / 2 for each in self.returns]

    def add_return(self, seconds: float) -> None:
        bucket = min(bisect_left(_EDGES_SECONDS, seconds), len(_EDGES_SECONDS) - 1)
        self.returns[bucket] += 1
        self._last_bucket = max(self._last_bucket, bucket)

    def keep_seconds(self, worth_seconds: float) -> float:
        """The best time to wait for a return, if a return is worth so many seconds of waiting."""
        if self.is_one_off:
            return 0.0
        absent = max(self.replies, sum(self.returns))
        best_seconds = best_gain = gain = start = 0.0
        for bucket, end in enumerate(_EDGES_SECONDS[: self._last_bucket + 1 + _UNSEEN_BUCKETS]):
            returns = self.returns[bucket]
            gain += worth_seconds * (returns if bucket <= self._last_bucket else _UNSEEN_RETURNS)
            gain -= (absent - returns / 2) * (end - start)
            if gain > best_gain:
                best_seconds, best_gain = end, gain
            absent -= returns
            start = end
        return best_seconds

    def quantile_seconds(self, fraction: float) -> float:
        """Of the pauses that ended in a return, rounded down to a bucket's start."""
        left = fraction * sum(self.returns)
        for start, returns in zip([0.0, *_EDGES_SECONDS], self.returns, strict=False):
            left -= returns
            if left <= 0:
                return start
        return LONGEST_PAUSE_SECONDS


class ReturnTimes:
    """One tenant's pauses, by kind."""

    def __init__(self) -> None:
        self.all = Pauses()
        self._by_kind: dict[Kind, Pauses] = {}  # least recently used first

    def clear(self) -> None:
        self.all = Pauses()
        self._by_kind.clear()

    def after(self, kind: Kind) -> Pauses:
        """The pauses of the narrowest kind that has been seen often enough."""
        for length in range(len(kind), 0, -1):
            pauses = self._by_kind.get(kind[:length])
            if pauses is not None and pauses.replies >= _TRUSTED_REPLIES:
                return pauses
        return self.all

    def add_reply(self, kind: Kind) -> None:
        self.all.add_reply()
        for length in range(len(kind), 0, -1):
            pauses = self._by_kind.pop(kind[:length], None) or Pauses()
            pauses.add_reply()
            self._by_kind[kind[:length]] = pauses
        while len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]

    def add_return(self, kind: Kind, seconds: float) -> None:
        self.all.add_return(seconds)
        for length in range(len(kind), 0, -1):
            if (pauses := self._by_kind.get(kind[:length])) is not None:
                pauses.add_return(seconds)
