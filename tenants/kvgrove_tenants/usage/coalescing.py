"""Lets many callers share one run of a piece of work."""

import asyncio
import time
from collections.abc import Awaitable, Callable


class Coalesced:
    """Runs `work` for whoever has asked, one run at a time, with a pause between runs."""

    def __init__(self, work: Callable[[], Awaitable[None]], pause_seconds: float) -> None:
        self._work = work
        self._pause_seconds = pause_seconds
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._resume_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    async def run(self) -> None:
        """Wait for a run that begins after this call, and raise what it raises.

        Cancelling the caller does not cancel the run.
        """
        if self._next is None:
            self._next = asyncio.create_task(self._run_in_turn())
            self._tasks.add(self._next)
            self._next.add_done_callback(self._finished)
        await asyncio.shield(self._next)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._next = None

    async def _run_in_turn(self) -> None:
        async with self._turn:
            await asyncio.sleep(max(self._resume_at - time.monotonic(), 0))
            self._next = None
            try:
                await self._work()
            finally:
                self._resume_at = time.monotonic() + self._pause_seconds

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its callers may all have been cancelled
