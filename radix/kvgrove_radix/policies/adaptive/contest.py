"""Whether the learnt order beats LRU: two caches without pages run the same traffic, one each."""

from collections import Counter
from math import sqrt

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.policies.adaptive.curves import Curve
from kvgrove_radix.policies.adaptive.history import History, Reuse, Run
from kvgrove_radix.policies.adaptive.ranking import Ranking

# Leads are in standard deviations of what chance alone would give.
_LEAD_TO_START = 2.5
_GREATEST_LEAD = 4.0  # so that a long success does not excuse a long failure
_REMEMBERED_DIFFERENCES = 400
_LONGEST_SLUMP = 10  # in differences of typical size


class Shadow:
    """It keeps reserves, caps and weights. Of each run it holds some first pages, or none."""

    def __init__(self, clock: Clock, history: History, only_curve: Curve | None = None) -> None:
        self._ranking = Ranking[Run](clock, history.band_ends)
        self._stride = history.stride
        self._only_curve = only_curve
        self._held: dict[Run, int] = {}
        self._account_pages: Counter[PageAccount] = Counter()
        self._pages = 0

    def add(self, run: Run) -> None:
        self._ranking.add(run, run.learner.account, self._only_curve or run.curve, run.tick)
        self._held[run] = 0
        self._change(run, len(run.hashes))

    def forget(self, run: Run) -> None:
        if held := self._held.get(run):
            self._change(run, -held)

    def take(self, reuses: list[Reuse]) -> int:
        """Hand pages to a request, and return how many it finds before its first miss."""
        hits, unbroken = 0, True
        for run, pages, _ in reuses:
            if found := min(pages, self._held.get(run, 0)):
                self._change(run, -found)
            hits += found * unbroken
            unbroken = unbroken and found == pages
        return hits

    def trim(self, account: PageAccount, own_room_pages: int, room_pages: int) -> None:
        while (excess := self._account_pages[account] - max(own_room_pages, 0) // self._stride) > 0:
            self._evict(self._ranking.least_of(account), excess)
        while (excess := self._pages - room_pages // self._stride) > 0:
            if (run := self._ranking.least()) is None:
                break
            self._evict(run, excess)

    def review(self, account: PageAccount) -> None:
        pages = self._account_pages[account] * self._stride
        self._ranking.shelter(account, pages <= account.floor_pages)

    def _evict(self, run: Run, pages: int) -> None:
        self._change(run, -min(pages, self._held[run]))

    def _change(self, run: Run, pages: int) -> None:
        account = run.learner.account
        self._pages += pages
        self._held[run] += pages
        self._account_pages[account] += pages
        if not self._held[run]:
            del self._held[run]
            self._ranking.discard(run)
        if not self._account_pages[account]:
            del self._account_pages[account]
        elif account.floor_pages:
            self.review(account)


class Verdict:
    """Learning is trusted from when its lead is beyond chance until the lead is gone.

    A lead takes long to wear away, so trust also pauses during a slump: a sharp fall from the
    latest peak, as when the traffic changes all at once.
    """

    def __init__(self) -> None:
        self.trusts_learning = False
        self._leads = False
        self._lead = self._slump = 0.0
        self._squares = self._differences = 0.0

    def count(self, extra_hits: float) -> None:
        """What one request found in the learnt shadow, less what it found in LRU's."""
        if not extra_hits:
            return
        kept = 1 - 1 / _REMEMBERED_DIFFERENCES
        self._squares = self._squares * kept**2 + extra_hits**2
        self._differences = self._differences * kept**2 + 1
        deviation = sqrt(self._squares)
        bound = _GREATEST_LEAD * deviation
        self._lead = min(max(self._lead * kept + extra_hits, -bound), bound)
        self._leads = self._lead > (0 if self._leads else _LEAD_TO_START * deviation)
        longest = _LONGEST_SLUMP * sqrt(self._squares / self._differences)
        self._slump = min(max(self._slump - extra_hits, 0), 2 * longest)
        self.trusts_learning = self._leads and self._slump < longest
