"""How long a step takes: a linear model, fitted to the steps that have run."""

from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECAY = 0.9  # of the earlier steps' weight, at each new one
_INERTIA = 1e-4  # a pull toward the previous costs, which settles what the steps leave open
# A fit takes a good part of a very short step, so it waits for this much new step time.
_REFIT_SECONDS = 0.02


class StepFeatures(NamedTuple):
    """What a step is made of, or the seconds that one of each costs."""

    token: float = 0.0
    step: float = 0.0
    pair: float = 0.0  # of a query and a key, in a chunk of several tokens
    context_token: float = 0.0  # read for a single token
    experts: float = 0.0  # the share of a model's routed experts that the step reads
    # The drafted tokens, negated, so that its cost is what one costs less than another token. On a
    # GPU that is nearly all, for as long as the step waits for the weights.
    draft_saving: float = 0.0


# Paced steps all take the same time, which a fixed cost alone would explain. So the fit must have
# evidence before it blames what does not grow with a chunk.
_RIDGE = np.diag(StepFeatures(step=0.05, context_token=0.05))
# A saving needs evidence too: drafts that would have added more to a step than it varies by.
_STEP_NOISE = 0.05


class StepTimes:
    """Least squares on relative errors, in which a stall hardly counts."""

    def __init__(self) -> None:
        # The normal equations [A | b]. They are kept apart, or a long run of decodes would wash
        # out all that is known of prompts.
        self._decodes = np.zeros((len(_RIDGE), len(_RIDGE) + 1))
        self._prompts = np.zeros_like(self._decodes)
        self._costs = StepFeatures()
        self._unfitted_seconds = 0.0
        self._is_stale = False

    def observe(self, work: StepFeatures, seconds: float) -> None:
        if seconds > 0:
            row = np.array([*work, seconds]) / seconds
            equations = self._prompts if work.pair else self._decodes
            equations *= _DECAY
            equations += row[:-1, None] * row
            self._unfitted_seconds += seconds
            self._is_stale = self._unfitted_seconds >= _REFIT_SECONDS or not any(self._costs)

    @property
    def costs(self) -> StepFeatures:
        """No cost is negative, and all are 0 before the first step."""
        if self._is_stale:
            equations = self._decodes + self._prompts
            matrix = equations[:, :-1] + _RIDGE * self._prompts[:, :-1]
            if self._costs.token:
                matrix[-1, -1] += (_STEP_NOISE / self._costs.token) ** 2
            inertia = _INERTIA * matrix.diagonal()
            target = equations[:, -1] + inertia * self._costs
            costs = _solve_nonnegative(matrix + np.diag(inertia), target)
            self._costs = StepFeatures(*costs.tolist())
            self._unfitted_seconds = 0.0
            self._is_stale = False
        return self._costs

    def seconds(self, work: StepFeatures) -> float:
        return float(sum(map(mul, self.costs, work)))


def _solve_nonnegative(
    matrix: NDArray[np.float64], target: NDArray[np.float64]
) -> NDArray[np.float64]:
    """A cost that comes out negative is held at 0, and the others are fitted again."""
    is_free = matrix.diagonal() > 1e-100
    while True:
        costs = np.zeros(len(target))
        costs[is_free] = np.linalg.solve(matrix[is_free][:, is_free], target[is_free])
        if costs.min() >= 0:
            return costs
        is_free &= costs >= 0
