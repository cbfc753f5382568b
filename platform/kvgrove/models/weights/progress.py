"""Tells the operator how far the weights have loaded."""

import sys
import time
from collections.abc import Callable

LINE_SECONDS = 5


class LoadProgress:
    """The loader's `on_progress`. It prints a line now and then, so a quick load prints none."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._started = self._last_line = clock()

    def __call__(self, share: float) -> None:
        now = self._clock()
        if now - self._last_line < LINE_SECONDS or not 0 < share < 1:
            return
        self._last_line = now
        left_seconds = (now - self._started) * (1 - share) / share
        line = f"Loading the weights: {int(100 * share)}%, about {left_seconds:,.0f} s left"
        print(line, file=sys.stderr, flush=True)
