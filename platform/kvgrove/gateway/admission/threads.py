"""Threads that parse and tokenise, arranged so that no body waits behind a far larger one."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvgrove.system.machine import usable_cores

Result = TypeVar("Result")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]

_MEDIUM_BODY_BYTES = 1024 * 1024


class FairThreadPool:
    """A few threads that tenants use round-robin. One more is kept for a tenant that has none."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads + 1, "prepare")
        self._running: Counter[str] = Counter()  # jobs, by tenant
        self._waiting: dict[str, deque[_Job]] = {}  # by tenant, next first

    async def run(self, tenant_id: str, work: Callable[[], Result]) -> Result:
        """Cancelled, it drops work that waits. Work that has begun keeps its thread to its end."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        job = (work, result)
        self._waiting.setdefault(tenant_id, deque()).append(job)
        self._start_jobs()
        try:
            return await result
        except asyncio.CancelledError:
            if job in (jobs := self._waiting.get(tenant_id, deque())):
                jobs.remove(job)
                if not jobs:
                    del self._waiting[tenant_id]
            raise
        finally:
            # A refusal's traceback holds this frame. The cycle would keep the body in memory.
            del job, result

    def _start_jobs(self) -> None:
        while (tenant_id := self._next_tenant()) is not None:
            jobs = self._waiting.pop(tenant_id)
            work, result = jobs.popleft()
            if jobs:
                self._waiting[tenant_id] = jobs
            self._running[tenant_id] += 1
            self._executor.submit(self._work, tenant_id, work, [result])

    def _next_tenant(self) -> str | None:
        """Whose job may start now. Tenants with none running go first."""
        running_jobs = self._running.total()
        if running_jobs > self._threads:
            return None
        for tenant_id in self._waiting:
            if tenant_id not in self._running:
                return tenant_id
        return next(iter(self._waiting), None) if running_jobs < self._threads else None

    def _work(
        self, tenant_id: str, work: Callable[[], Any], box: list[asyncio.Future[Any]]
    ) -> None:
        """The future is boxed so that this frame, which a traceback holds, can let go of it."""
        call_soon = box[0].get_loop().call_soon_threadsafe
        try:
            call_soon(self._finish, tenant_id, box[0].set_result, work(), box.pop())
        except BaseException as error:  # a panic in the tokenizer is no `Exception`
            call_soon(self._finish, tenant_id, box[0].set_exception, error, box.pop())

    def _finish(
        self,
        tenant_id: str,
        report: Callable[[Any], None],
        outcome: Any,
        result: asyncio.Future[Any],
    ) -> None:
        if not result.cancelled():
            report(outcome)
        self._running[tenant_id] -= 1
        if not self._running[tenant_id]:
            del self._running[tenant_id]
        if tenant_id in self._waiting:  # those who came while its job ran go before its next
            self._waiting[tenant_id] = self._waiting.pop(tenant_id)
        self._start_jobs()


class ThreadPools:
    """One pool for each size of body, and one for large replies."""

    def __init__(self, small_body_bytes: int) -> None:
        threads = min(max(usable_cores() // 4, 1), 8)  # the engine needs the other cores
        self._small_body_bytes = small_body_bytes
        # Tokenising takes many times its text's memory, so the largest bodies get fewest threads.
        self._small = FairThreadPool(threads)
        self._medium = FairThreadPool(threads)
        self._large = FairThreadPool(1)
        self.replies = FairThreadPool(1)  # encoding holds the GIL, so more threads would not help

    def for_body(self, size_bytes: int) -> FairThreadPool:
        if size_bytes <= self._small_body_bytes:
            return self._small
        return self._medium if size_bytes <= _MEDIUM_BODY_BYTES else self._large
