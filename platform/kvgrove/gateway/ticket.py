"""One open request, from its headers to its last byte, and the means to end it at any stage."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal

from kvgrove.gateway.admission.uploads import Upload
from kvgrove.gateway.caller_ref import Standing
from kvgrove.gateway.generation import Generation
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.protocol import NEVER_PURGED, PurgeGeneration

Stage = Literal["reading", "preparing", "queued", "running"]


class Ticket:
    def __init__(
        self,
        request_id: str,
        standing: Standing,
        received_at: float,
        upload: Upload,
        on_abort: Callable[[Refusal], None],
        purge_generation: PurgeGeneration = NEVER_PURGED,
    ) -> None:
        """`received_at` is a `time.monotonic()`."""
        self.id = request_id
        self.standing = standing
        self.caller = standing.require()  # as of arrival
        self.received_at = received_at
        self.upload = upload
        self.body_read = False
        self.generation: Generation | None = None
        self.deadline_seconds = float("inf")  # from `received_at`
        self.purge_generation = purge_generation  # its tenant's, as of arrival
        self._on_abort = on_abort
        self._failure: Refusal | None = None
        self._closed = False
        self._interrupt: asyncio.Timeout | None = None
        self._deadline_timer: asyncio.TimerHandle | None = None

    @property
    def stage(self) -> Stage:
        if self.generation is None:
            return "preparing" if self.body_read else "reading"
        return "queued" if self.generation.account.queued else "running"

    @property
    def ended(self) -> bool:
        """Whether nothing is left to stop, though the last bytes may still be on their way."""
        if self.generation is not None:
            return self.generation.stopped
        return self._closed or self._failure is not None

    @property
    def left_seconds(self) -> float:
        return self.received_at + self.deadline_seconds - time.monotonic()

    def shorten_deadline(self, seconds: float) -> None:
        if self.ended or seconds >= self.deadline_seconds:
            return
        self.deadline_seconds = seconds
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
        if (left_seconds := self.left_seconds) > 0:
            self._deadline_timer = asyncio.get_running_loop().call_later(left_seconds, self._expire)
        else:
            self._expire()

    def abort(self, failure: Refusal) -> None:
        """Stop whatever is being done for the request, and fail it. After the end, do nothing."""
        if self.ended:
            return
        self._failure = failure
        self._on_abort(failure)
        if self.generation is not None:
            self.generation.abort(failure)
        elif self._interrupt is not None:
            self._interrupt.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """For waits before admission. An abort, before or during the block, is raised from it."""
        self.raise_if_aborted()
        try:
            async with asyncio.timeout(None) as self._interrupt:
                yield
        except TimeoutError:
            self.raise_if_aborted()
            raise
        finally:
            self._interrupt = None
        self.raise_if_aborted()

    def raise_if_aborted(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        if self.generation is not None:
            self.abort(Refusal(Cause.DISCONNECTED, "The reply was abandoned."))
        self._closed = True
        self._failure = None  # its traceback holds this ticket, and the body
        self.upload.release()
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()

    def _expire(self) -> None:
        problem = f"The request passed its deadline of {self.deadline_seconds:g} seconds."
        self.abort(Refusal(Cause.DEADLINE, problem))
