"""How long a step takes: a linear model, fitted to the steps that have run."""

from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECAY = 0.9  # of the earlier steps' weight, at each new one
_INERTIA = 1e-4  # a pull toward the previous costs, which settles what the steps leave open
# A fit takes a good part of a very short step, so it waits for this much new step time.
_REFIT_SECONDS = 0.02
# A step of plain decodes that took as long as was forecast, within this part, counts for less.
_FORESEEN_ERROR = 0.05
_FORESEEN_WEIGHT = 1 / 8


class StepFeatures(NamedTuple):
    """What a step is made of, or the seconds that one of each costs."""

    token: float = 0.0
    step: float = 0.0
    pair: float = 0.0  # of a query and a key, in a chunk of several tokens
    context_token: float = 0.0  # read for a single token
    experts: float = 0.0  # the share of a model's routed experts that the step reads
    # Apart from `token`: on a GPU it is nearly free for as long as the step waits for the weights.
    drafted_token: float = 0.0


# Paced steps all take the same time, which a fixed cost alone would explain. So the fit must have
# evidence before it blames what does not grow with a chunk.
_RIDGE = np.diag(StepFeatures(step=0.05, context_token=0.05))
# A drafted token costs what another does, until drafts have shown otherwise by more than the part
# of its time that a step varies by. A token is taken to be at least this other part of a step.
_STEP_NOISE = 0.03
_LEAST_TOKEN_FRACTION = 1 / 256
_DRAFT_DIFFERENCE = np.array(StepFeatures(token=-1, drafted_token=1))
_DRAFT_PRIOR = _STEP_NOISE**2 * np.outer(_DRAFT_DIFFERENCE, _DRAFT_DIFFERENCE)


class StepTimes:
    """Least squares on relative errors, in which a stall hardly counts."""

    def __init__(self) -> None:
        # The normal equations [A | b]. They are kept apart, or a long run of decodes would wash
        # out all that is known of prompts.
        self._decodes = np.zeros((len(_RIDGE), len(_RIDGE) + 1))
        self._prompts = np.zeros_like(self._decodes)
        self._costs = StepFeatures()
        self._last_seconds = 0.0
        self._unfitted_seconds = 0.0
        self._is_stale = False

    def observe(self, work: StepFeatures, seconds: float) -> None:
        if seconds > 0:
            row = np.array([*work, seconds]) / seconds
            equations = self._prompts if work.pair else self._decodes
            equations *= _DECAY
            equations += row[:-1, None] * row
            self._last_seconds = seconds
            error = abs(sum(map(mul, self._costs, work)) / seconds - 1)
            is_foreseen = error < _FORESEEN_ERROR and not (work.pair or work.drafted_token)
            self._unfitted_seconds += _FORESEEN_WEIGHT * seconds if is_foreseen else seconds
            self._is_stale = self._unfitted_seconds >= _REFIT_SECONDS or not any(self._costs)

    @property
    def costs(self) -> StepFeatures:
        """No cost is negative, and all are 0 before the first step."""
        if self._is_stale:
            equations = self._decodes + self._prompts
            matrix = equations[:, :-1] + _RIDGE * self._prompts[:, :-1]
            inertia = _INERTIA * matrix.diagonal()
            target = equations[:, -1] + inertia * self._costs
            token_seconds = max(self._costs.token, _LEAST_TOKEN_FRACTION * self._last_seconds)
            matrix += np.diag(inertia) + _DRAFT_PRIOR / token_seconds**2
            costs = _solve_nonnegative(matrix, target)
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
