"""How long a step takes, fitted to the steps that have run."""

from operator import mul
from typing import NamedTuple

_KEPT = 0.9  # of the earlier steps' weight, at each new one
_PULL = 1e-4  # toward the costs as they were, which settles what the steps leave open


class Terms(NamedTuple):
    """What a step is made of, or the seconds that one of each costs."""

    token: float = 0.0
    step: float = 0.0
    pair: float = 0.0  # of a query and a key, in a chunk of several tokens
    context_token: float = 0.0  # read for a single token


# Paced steps all take the same time, which a fixed cost alone would explain. So the fit must have
# evidence before it blames what does not grow with a chunk.
_DOUBTS = Terms(step=0.05, context_token=0.05)


class _Sums:
    """The normal equations of least squares on relative errors, in which a stall hardly counts."""

    def __init__(self) -> None:
        self.rows = [[0.0] * (len(Terms._fields) + 1) for _ in Terms._fields]

    def add(self, work: Terms, seconds: float) -> None:
        scaled = [*(amount / seconds for amount in work), 1.0]
        self.rows = [
            [_KEPT * old + own * other for old, other in zip(row, scaled, strict=True)]
            for row, own in zip(self.rows, scaled, strict=False)
        ]


class StepTimes:
    def __init__(self) -> None:
        # Apart, or a long run of decodes would wash out all that is known of prompts.
        self._decodes, self._prompts = _Sums(), _Sums()
        self._costs = Terms()
        self._is_stale = False

    def observe(self, work: Terms, seconds: float) -> None:
        if seconds > 0:
            (self._prompts if work.pair else self._decodes).add(work, seconds)
            self._is_stale = True

    @property
    def costs(self) -> Terms:
        """None is negative, and all are 0 before the first step."""
        if self._is_stale:
            rows = [
                [first + second for first, second in zip(*pair, strict=True)]
                for pair in zip(self._decodes.rows, self._prompts.rows, strict=True)
            ]
            for index, doubt in enumerate(_DOUBTS):
                rows[index][index] += doubt * self._prompts.rows[index][index]
            self._costs, self._is_stale = _solve(rows, self._costs), False
        return self._costs

    def seconds(self, work: Terms) -> float:
        return float(sum(map(mul, self.costs, work)))


def _solve(rows: list[list[float]], before: Terms) -> Terms:
    """A cost that comes out negative is held at 0, and the others are fitted again."""
    for index, row in enumerate(rows):
        row[-1] += _PULL * row[index] * before[index]
        row[index] += _PULL * row[index]
    free = [index for index, row in enumerate(rows) if row[index] > 1e-100]
    while True:
        left = {index: rows[index] for index in free}
        for pivot in free:  # Gauss-Jordan; the matrix is positive definite
            unit = left[pivot] = [each / left[pivot][pivot] for each in left[pivot]]
            for index, row in left.items():
                if index != pivot:
                    left[index] = [a - row[pivot] * b for a, b in zip(row, unit, strict=True)]
        if all(row[-1] >= 0 for row in left.values()):
            return Terms._make(left[i][-1] if i in left else 0.0 for i in range(len(rows)))
        free = [index for index in free if left[index][-1] >= 0]
