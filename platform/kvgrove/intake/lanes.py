"""Threads that decode and tokenise, arranged so that no body waits behind a far larger one."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvgrove.machine import usable_cores

Result = TypeVar("Result")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]

_MEDIUM_BODY_BYTES = 1024 * 1024


class Lane:
    """Tenants take turns at a few threads."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "prepare")
        self._free_threads = threads
        self._waiting: OrderedDict[str, deque[_Job]] = OrderedDict()  # by tenant, next first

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
        while self._free_threads and self._waiting:
            tenant_id, jobs = self._waiting.popitem(last=False)
            work, result = jobs.popleft()
            if jobs:
                self._waiting[tenant_id] = jobs
            self._free_threads -= 1
            self._executor.submit(self._work, work, [result])

    def _work(self, work: Callable[[], Any], box: list[asyncio.Future[Any]]) -> None:
        """The future is boxed so that this frame, which a traceback holds, can let go of it."""
        call_soon = box[0].get_loop().call_soon_threadsafe
        try:
            call_soon(self._finish, box[0].set_result, work(), box.pop())
        except BaseException as error:  # a panic in the tokenizer is no `Exception`
            call_soon(self._finish, box[0].set_exception, error, box.pop())

    def _finish(
        self, report: Callable[[Any], None], outcome: Any, result: asyncio.Future[Any]
    ) -> None:
        if not result.cancelled():
            report(outcome)
        self._free_threads += 1
        self._start_jobs()


class Lanes:
    def __init__(self, small_body_bytes: int) -> None:
        threads = min(max(usable_cores() // 4, 1), 8)  # the engine needs the other cores
        self._small_body_bytes = small_body_bytes
        # Tokenising takes many times its text's memory, so the largest bodies go one at a time.
        self._small, self._medium, self._large = Lane(threads), Lane(threads), Lane(1)

    def for_body(self, size_bytes: int) -> Lane:
        if size_bytes <= self._small_body_bytes:
            return self._small
        return self._medium if size_bytes <= _MEDIUM_BODY_BYTES else self._large
