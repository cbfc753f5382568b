"""Runs tenants' jobs in threads, and shares the time by weight."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

Result = TypeVar("Result")

# A job cannot be interrupted. Once it has run this long, others may start beside it.
_LONG_JOB_SECONDS = 0.01
_MOST_THREADS = 32


@dataclass(slots=True)
class _Tenant:
    weight: float
    used: float  # seconds over its weight, on the clock that all tenants share
    jobs: deque[tuple[Callable[[], Any], Future[Any]]] = field(default_factory=deque)
    running_since: float | None = None

    def used_by(self, now: float) -> float:
        if self.running_since is None:
            return self.used
        return self.used + (now - self.running_since) / self.weight


class FairExecutor:
    """A tenant's jobs run one at a time, in order. The tenant that has used least goes first.

    `threads` jobs run at once. While all of those are long, a tenant that has used less than their
    tenants starts in a further thread, so a short job never waits for a long one.
    """

    def __init__(self, threads: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._threads = threads
        self._clock = clock
        self._pool = ThreadPoolExecutor(max(threads, _MOST_THREADS), "fair")
        self._lock = threading.Lock()
        self._waiting: dict[str, _Tenant] = {}
        self._running: dict[str, _Tenant] = {}
        self._debts: dict[str, float] = {}  # `used` of idle tenants that are ahead of the others
        self._least_used = 0.0  # where a tenant that has been idle starts
        self._timer: threading.Timer | None = None

    def submit(self, tenant_id: str, weight: float, work: Callable[[], Result]) -> Future[Result]:
        """Cancelling the future drops a job that has not begun."""
        future: Future[Result] = Future()
        with self._lock:
            tenant = self._running.get(tenant_id) or self._waiting.get(tenant_id)
            if tenant is None:
                used = max(self._debts.pop(tenant_id, 0.0), self._least_used)
                tenant = self._waiting[tenant_id] = _Tenant(weight, used)
            tenant.weight = weight
            tenant.jobs.append((work, future))
            self._start_jobs()
        return future

    def _start_jobs(self) -> None:
        now = self._clock()
        while self._waiting:
            tenant_id = min(self._waiting, key=lambda each: self._waiting[each].used)
            if not self._may_start(self._waiting[tenant_id], now):
                self._check_again_soon()
                return
            tenant = self._running[tenant_id] = self._waiting.pop(tenant_id)
            tenant.running_since = now
            least_used = min(each.used_by(now) for each in self._running.values())
            self._least_used = max(self._least_used, least_used)
            work, future = tenant.jobs.popleft()
            self._pool.submit(self._run, tenant_id, work, future)

    def _may_start(self, tenant: _Tenant, now: float) -> bool:
        if len(self._running) < self._threads:
            return True
        return len(self._running) < _MOST_THREADS and all(
            other.running_since is not None
            and now - other.running_since >= _LONG_JOB_SECONDS
            and tenant.used <= other.used_by(now)
            for other in self._running.values()
        )

    def _check_again_soon(self) -> None:
        def check() -> None:
            with self._lock:
                self._timer = None
                self._start_jobs()

        if self._timer is None:
            self._timer = threading.Timer(_LONG_JOB_SECONDS, check)
            self._timer.daemon = True
            self._timer.start()

    def _run(self, tenant_id: str, work: Callable[[], Any], future: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in a native library is no `Exception`
                future.set_exception(error)
        with self._lock:
            tenant = self._running.pop(tenant_id)
            tenant.used = tenant.used_by(self._clock())
            tenant.running_since = None
            if tenant.jobs:
                self._waiting[tenant_id] = tenant
            elif self._running or self._waiting:
                self._debts[tenant_id] = tenant.used
            else:  # time that nobody else wanted is not owed
                self._debts.clear()
                self._least_used = 0.0
            self._start_jobs()
