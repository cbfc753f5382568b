"""The requests that are open, from their headers to their last byte, and the means to end them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

from kvgrove.gateway.admission.shares import UploadBudget
from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.insight.telemetry import Telemetry
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.stream import OutputStream
from kvgrove.protocol import PurgeGeneration

Stage = Literal["reading", "preparing", "queued", "running"]


class CallerContext:
    """The caller of one open request: who it is, what it has uploaded, and how long it waits."""

    def __init__(
        self,
        ref: CallerRef,
        request_id: str,
        received_at: float,
        declared_bytes: int,
        purge_generation: PurgeGeneration,
        uploads: UploadBudget,
        telemetry: Telemetry,
    ) -> None:
        self.ref = ref
        self.on_arrival = ref.require()
        self.tenant_id = self.on_arrival.tenant_id
        self.request_id = request_id
        self.received_at = received_at  # a `time.monotonic()`
        self.purge_generation = purge_generation  # its tenant's, on arrival
        self.deadline_seconds = float("inf")  # from `received_at`
        self.body_bytes = 0  # with the stored items that the body names
        self.has_body = False  # all of it has arrived
        self.pays_for_refusal = False  # see `Gateway.begin_costly_work`
        self.stream: OutputStream | None = None  # from admission on
        self._declared_bytes = declared_bytes
        self._uploads = uploads
        self._telemetry = telemetry
        self._failure: Refusal | None = None
        self._closed = False
        self._interrupt: asyncio.Timeout | None = None
        self._deadline_timer: asyncio.TimerHandle | None = None

    @property
    def stage(self) -> Stage:
        if self.stream is None:
            return "preparing" if self.has_body else "reading"
        return "queued" if self.stream.is_queued else "running"

    @property
    def ended(self) -> bool:
        """Whether nothing is left to stop, though the last bytes may still be on their way."""
        if self.stream is not None:
            return self.stream.ended
        return self._closed or self._failure is not None

    @property
    def left_seconds(self) -> float:
        return self.received_at + self.deadline_seconds - time.monotonic()

    def hold_body(self, size_bytes: int) -> None:
        """Count this many bytes against the upload budget in all, or raise `Refusal`."""
        self.body_bytes = size_bytes
        self._uploads.hold(self.request_id, self.tenant_id, size_bytes, self._declared_bytes)

    def release_body(self) -> None:
        self._uploads.release(self.request_id)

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
        self._telemetry.rejected(self.tenant_id, failure)
        if self.stream is not None:
            self.stream.abort(failure)
        elif self._interrupt is not None:
            self._interrupt.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """A block for waits before admission. An abort, before or during it, is raised from it."""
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
        if not self.ended and self.stream is not None:
            self.abort(Refusal(Cause.DISCONNECTED, "The reply was abandoned."))
        self._closed = True
        self._failure = None  # its traceback holds this object, and the body
        self.release_body()
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()

    def _expire(self) -> None:
        problem = f"The request passed its deadline of {self.deadline_seconds:g} seconds."
        self.abort(Refusal(Cause.DEADLINE, problem))


class RequestTracker:
    """This gateway's open requests."""

    def __init__(self, uploads: UploadBudget, telemetry: Telemetry) -> None:
        self.callers: dict[str, CallerContext] = {}  # by request id, oldest first
        self._uploads = uploads
        self._telemetry = telemetry
        self._unsettled: dict[str, OutputStream] = {}  # these may outlive their callers
        self._request_ended = asyncio.Event()

    def add(
        self,
        ref: CallerRef,
        request_id: str,
        received_at: float,
        declared_bytes: int,
        generation: PurgeGeneration,
    ) -> CallerContext:
        """Raises `Refusal` if the upload budget has no room for the declared body."""
        caller = CallerContext(
            ref, request_id, received_at, declared_bytes, generation, self._uploads, self._telemetry
        )
        self._uploads.check_room(caller.tenant_id, declared_bytes, declared_bytes)
        self.callers[request_id] = caller
        return caller

    def admitted(self, caller: CallerContext, stream: OutputStream) -> None:
        caller.stream = stream
        self._unsettled[caller.request_id] = stream

    def settled(self, request_id: str) -> None:
        del self._unsettled[request_id]
        self._request_ended.set()

    def remove(self, caller: CallerContext) -> None:
        caller.close()
        del self.callers[caller.request_id]
        self._request_ended.set()

    def abort(self, request_id: str, failure: Refusal) -> bool:
        """Returns whether the request is open here."""
        if (caller := self.callers.get(request_id)) is not None:
            caller.abort(failure)
        return caller is not None

    def cancel_tenant(self, tenant_id: str) -> None:
        """Cancel a deleted tenant's requests. What ran is billed."""
        for caller in list(self.callers.values()):
            if caller.tenant_id == tenant_id:
                caller.abort(Refusal(Cause.CANCELLED, "The tenant was deleted."))

    async def drain(self, timeout_seconds: float, last_step_seconds: float) -> None:
        """Wait for open requests, then fail those that are left. All usage is then recorded."""
        await self._until(lambda: not self.callers and not self._unsettled, timeout_seconds)
        for caller in list(self.callers.values()):
            problem = "The server shut down before the reply was complete."
            caller.abort(Refusal(Cause.DRAINING, problem))
        await self._until(lambda: not self._unsettled, last_step_seconds)
        for stream in list(self._unsettled.values()):
            stream.finish()

    async def _until(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not condition():
                    self._request_ended.clear()
                    await self._request_ended.wait()
