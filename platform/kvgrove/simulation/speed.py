"""How fast the replicas of a trace were: step times, fitted to how long its requests ran."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.simulation.traces.trace import Request, Trace

_REWEIGHTINGS = 8
_LEAST_ERROR = 0.02  # relative; a request that fits better than this weighs no more


class Speed(NamedTuple):
    """A step takes `step_seconds`, and `token_seconds` more for each of its tokens."""

    step_seconds: float = 0.0
    token_seconds: float = 0.0

    def seconds(self, steps: int, tokens: int) -> float:
        return steps * self.step_seconds + tokens * self.token_seconds


def fit_speed(trace: Trace) -> Speed:
    """A request ran for its own steps, and for all tokens that its replica computed meanwhile."""
    by_replica: defaultdict[str, list[Request]] = defaultdict(list)
    for request in trace.requests:
        if request.running_seconds:
            by_replica[request.replica].append(request)
    if not by_replica:
        return Speed()
    rows = np.concatenate([_work_per_second(trace, each) for each in by_replica.values()])
    # The least absolute errors, in which a stall or a first request that compiles hardly counts.
    weights = np.ones(len(rows))
    for _ in range(_REWEIGHTINGS):
        costs = _nonnegative_fit(rows * weights[:, None], weights)
        weights = np.maximum(abs(rows @ costs - 1), _LEAST_ERROR) ** -0.5
    return Speed(*costs.tolist())


def _work_per_second(trace: Trace, requests: list[Request]) -> NDArray[np.float64]:
    """[requests, 2]: the steps and the tokens in each second that a request ran."""
    starts = np.array([each.at_seconds for each in requests])
    seconds = np.maximum([each.running_seconds for each in requests], 1e-6)
    ends = starts + seconds
    outputs = np.array([trace.output_symbols(each) for each in requests], dtype=float)
    prompts = np.array([_computed_prompt_tokens(each) for each in requests], dtype=float)

    # A prompt is computed as its request starts.
    order = np.argsort(starts)
    prompts_before = np.concatenate([[0.0], prompts[order].cumsum()])
    first, stop = np.searchsorted(starts[order], [starts, ends])
    tokens = prompts_before[stop] - prompts_before[first]

    # An output is computed evenly while its request runs.
    times = np.concatenate([starts, ends])
    order = np.argsort(times)
    rates = np.concatenate([outputs / seconds, -outputs / seconds])[order].cumsum()
    outputs_before = np.empty(len(times))
    outputs_before[order] = np.concatenate([[0.0], (rates[:-1] * np.diff(times[order])).cumsum()])
    tokens += outputs_before[len(requests) :] - outputs_before[: len(requests)]

    steps = outputs + np.ceil(prompts / trace.server.max_num_batched_tokens)
    return np.stack([steps / seconds, tokens / seconds], axis=1)


def _computed_prompt_tokens(request: Request) -> int:
    return max(request.prompt_tokens - request.uncomputed_tokens - (request.cached_tokens or 0), 1)


def _nonnegative_fit(rows: NDArray[np.float64], target: NDArray[np.float64]) -> NDArray[np.float64]:
    """A cost that comes out negative is held at 0, and the other is fitted again."""
    costs = np.linalg.lstsq(rows, target)[0]
    if costs.min() < 0:
        costs = np.linalg.lstsq(rows * (costs > 0), target)[0]
    return costs.clip(min=0.0).astype(np.float64)
