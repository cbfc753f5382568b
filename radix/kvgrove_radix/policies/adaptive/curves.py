"""How likely and how soon each kind of page is reused, and what it is therefore worth.

Ages fall into bands, each √2 times as long as the last. A kind's hazard in a band is the chance
that a page which enters the band unused is reused in it. A page that is still waiting counts only
in the bands that it has passed, so neither youth nor forgetting biases the estimate.
"""

from collections import deque

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.policies.adaptive.visit import Kind

BANDS = 32
# Where each band ends, in ticks per page of the pool.
BAND_ENDS = tuple(2 ** (band / 2 - 6) for band in range(BANDS))
_WIDTHS = tuple(end - start for start, end in zip((0, *BAND_ENDS), BAND_ENDS, strict=False))

# With the same hazard in every band, worth falls as 1 / age: the order of LRU.
_FIRST_GUESS = 0.05
# A kind is taken to be like its broader kind until it has shown about this many reuses: first in
# how much it is reused, and then, band by band, in when.
_LEVEL_REUSES = 3.0
_SHAPE_REUSES = 8.0
_MOST_PRIOR_TRIALS = 200.0
_REMEMBERED_TRIALS = 1000.0
_TRIALS_PER_FIT = 32


class Curve:
    """One kind's life table. A trial is one request's pages of that kind in one band."""

    __slots__ = ("_hazards", "_reuses", "_trials", "broader", "worths")

    def __init__(self, broader: "Curve | None" = None) -> None:
        self.broader = broader
        self._trials = [0.0] * BANDS
        self._reuses = [0.0] * BANDS
        self._hazards: list[float] = broader._hazards if broader else [_FIRST_GUESS] * BANDS
        self.worths: list[float] = broader.worths if broader else worths_of(self._hazards)

    def count(self, band: int, trials: float, reuses: float) -> None:
        """Add to this kind and its broader ones. Old trials fade as new ones come."""
        curve = self
        while curve.broader is not None:
            kept = 1 - trials / _REMEMBERED_TRIALS
            curve._trials[band] = curve._trials[band] * kept + trials
            curve._reuses[band] = curve._reuses[band] * kept + reuses
            curve = curve.broader

    def fit(self) -> None:
        assert self.broader is not None
        priors = self.broader._hazards
        expected = sum(trials * prior for trials, prior in zip(self._trials, priors, strict=True))
        level = (sum(self._reuses) + _LEVEL_REUSES) / (expected + _LEVEL_REUSES)
        self._hazards = hazards = []
        for trials, reuses, prior in zip(self._trials, self._reuses, priors, strict=True):
            guess = min(prior * level, 1.0)
            strength = min(_SHAPE_REUSES / guess, _MOST_PRIOR_TRIALS)
            hazards.append((reuses + strength * guess) / (trials + strength))
        self.worths = worths_of(hazards)


def worths_of(hazards: list[float]) -> list[float]:
    """For each band, the most hits per time held that keeping a page up to some age can bring.

    This is the Gittins index. From the last band back, a band joins the spans after it for as long
    as they raise its rate.
    """
    worths = [0.0] * BANDS
    spans: list[tuple[float, float]] = []  # hits and time held per page that enters, nearest last
    for band in reversed(range(BANDS)):
        hits = hazards[band]
        held = _WIDTHS[band] * (1 - hits / 2)
        while spans and spans[-1][0] * held > hits * spans[-1][1]:
            later_hits, later_held = spans.pop()
            held += (1 - hits) * later_held
            hits += (1 - hits) * later_hits
        spans.append((hits, held))
        worths[band] = hits / held
    return worths


class Learner:
    """One tenant's curves. No other tenant's requests count in them."""

    def __init__(self, account: PageAccount, first_guess: Curve) -> None:
        self.account = account
        self._curves: dict[Kind, Curve] = {(): first_guess}
        # They are fitted in turn, so that the work is even and a rare kind follows its broader one.
        self._turns: deque[Curve] = deque()
        self._unfitted_trials = 0

    def curve(self, kind: Kind) -> Curve:
        if (curve := self._curves.get(kind)) is None:
            curve = self._curves[kind] = Curve(self.curve(kind[:-1]))
            self._turns.append(curve)
        return curve

    def count(self, curve: Curve, band: int, trials: float, reuses: float) -> None:
        curve.count(band, trials, reuses)
        self._unfitted_trials += 1
        if self._unfitted_trials == _TRIALS_PER_FIT:
            self._unfitted_trials = 0
            self._turns[0].fit()
            self._turns.rotate(-1)
