"""The pages that recent requests left, cached or long evicted, and when they were asked for again.

It does not depend on what was evicted, so a kind that is never kept can still prove its worth.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from kvgrove_radix.policies.adaptive.curves import BAND_ENDS, BANDS, Curve, Learner
from kvgrove_radix.policies.adaptive.visit import Visit

# Of a larger pool only a sample is followed, chosen by hash.
SAMPLED_POOL_PAGES = 2**14
_REMEMBERED_POOLS = 32
_MOST_PAGES = 2**18
# One large table would stall the engine whenever it is rebuilt.
_TABLES = 64


@dataclass(slots=True, eq=False)
class Run:
    """The sampled pages of one stretch of one request."""

    learner: Learner
    curve: Curve
    visit: Visit
    end: int  # the stretch's depth
    tick: int
    hashes: list[int]  # those not asked for since, shallowest first
    first_pages: int
    band_pages: int  # how many entered its present band of age


class Reuse(NamedTuple):
    run: Run
    pages: int  # sampled
    depth: int  # how far the request is known to agree with it


class History:
    def __init__(self, capacity_pages: int, on_forget: Callable[[Run], None]) -> None:
        self.stride = max(-(-capacity_pages // SAMPLED_POOL_PAGES), 1)  # pages per sampled page
        self.band_ends = [end * capacity_pages for end in BAND_ENDS]
        self.pages = 0
        self._most_pages = min(_REMEMBERED_POOLS * capacity_pages, _MOST_PAGES)
        self._on_forget = on_forget
        self._tables: list[dict[int, Run]] = [{} for _ in range(_TABLES)]
        self._bands: list[deque[Run]] = [deque() for _ in range(BANDS)]  # oldest first

    def sample(self, hashes: list[int]) -> list[int]:
        return [each for each in hashes if each // _TABLES % self.stride == 0]

    def add(self, run: Run) -> None:
        """None of its pages is remembered: they have been taken."""
        for page_hash in run.hashes:
            self._tables[page_hash % _TABLES][page_hash] = run
        self.pages += len(run.hashes)
        self._bands[0].append(run)
        for runs in reversed(self._bands):
            if self.pages <= self._most_pages:
                break
            while runs and self.pages > self._most_pages:
                self._forget(runs.popleft())

    def take(self, hashes: Iterable[int], cached_pages: int) -> list[Reuse]:
        """Count a request's pages as reused, shallowest first, and stop remembering them."""
        reuses = []
        for run, group in groupby(self._pop(hashes, cached_pages), key=lambda found: found[0]):
            found = list(group)
            del run.hashes[: len(found)]
            self.pages -= len(found)
            depth = found[-1][1]
            reuses.append(Reuse(run, len(found), depth if run.hashes else max(depth, run.end)))
        return reuses

    def age(self, now: int) -> None:
        """Tell the learners about each run that has come to the end of a band."""
        for band, runs in enumerate(self._bands):
            latest = now - self.band_ends[band]
            while runs and runs[0].tick <= latest:
                run = runs.popleft()
                pages, whole = len(run.hashes), run.first_pages
                reused = run.band_pages - pages
                run.learner.count(run.curve, band, run.band_pages / whole, reused / whole)
                run.band_pages = pages
                if pages and band + 1 < BANDS:
                    self._bands[band + 1].append(run)
                elif pages:
                    self._forget(run)

    def _pop(self, hashes: Iterable[int], cached_pages: int) -> Iterator[tuple[Run, int]]:
        for depth, page_hash in enumerate(hashes, 1):
            if page_hash // _TABLES % self.stride:
                continue
            if run := self._tables[page_hash % _TABLES].pop(page_hash, None):
                yield run, depth
            elif depth > cached_pages:  # a cached page may be with a running request
                return

    def _forget(self, run: Run) -> None:
        for page_hash in run.hashes:
            del self._tables[page_hash % _TABLES][page_hash]
        self.pages -= len(run.hashes)
        self._on_forget(run)
