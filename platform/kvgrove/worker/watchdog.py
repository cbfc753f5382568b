"""Tells a step that is stuck from one that is only long, inside the worker."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICKS = 5  # in --hang-seconds
# A step that keeps a processor busy may be honest work, or may be spinning on a lost GPU.
_BUSY_PATIENCE = 10
_BUSY_SHARE = 0.005


class Watchdog:
    """A thread that fails the worker in a stuck step. It counts ticks, so a pause is no hang."""

    def __init__(self, hang_seconds: float, fail: Callable[[str], object]) -> None:
        self._hang_seconds = hang_seconds
        self._fail = fail
        self._job = self._seen_job = 0
        self._size = 0.0  # 0 between jobs
        self._ticks = self._still_ticks = 0

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def watching(self, size: float = 1.0) -> Iterator[None]:
        """Around work that is as large as `size` full steps."""
        self._job += 1
        self._size = size
        try:
            yield
        finally:
            self._size = 0.0

    def tick(self, was_busy: bool) -> None:
        if self._job != self._seen_job or not (size := self._size):
            self._seen_job = self._job
            self._ticks = self._still_ticks = 0
            return
        self._ticks += 1
        self._still_ticks = 0 if was_busy else self._still_ticks + 1
        if self._still_ticks >= _TICKS or self._ticks >= _TICKS * _BUSY_PATIENCE * size:
            seconds = self._ticks * self._hang_seconds / _TICKS
            self._fail(f"The worker was stuck in a step for {seconds:g} s (see --hang-seconds).")

    def _watch(self) -> None:
        seconds = self._hang_seconds / _TICKS
        while True:
            before = time.process_time() - time.thread_time()
            time.sleep(seconds)
            self.tick(time.process_time() - time.thread_time() - before > _BUSY_SHARE * seconds)
