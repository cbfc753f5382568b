import threading
from concurrent.futures import wait

import pytest

from kvgrove.system.fair_executor import FairExecutor


def test_a_job_does_not_wait_for_another_tenants_long_one_but_for_its_own():
    executor, release = FairExecutor(1), threading.Event()
    try:
        executor.submit("a", 100, release.wait)
        own, dropped = (executor.submit("a", 100, lambda: "own") for _ in range(2))
        assert executor.submit("b", 1, lambda: "other").result(60) == "other"
        assert not own.done()
        assert dropped.cancel()
    finally:
        release.set()
    assert own.result(60) == "own"


def test_tenants_get_time_by_weight_whatever_their_jobs_take():
    now, ran, start = [0.0], [], threading.Event()
    executor = FairExecutor(1, lambda: now[0])

    def job(tenant_id, seconds):
        start.wait()
        now[0] += seconds
        ran.append((tenant_id, seconds))

    tenants = [("a", 1, 0.004), ("b", 3, 0.001)]
    jobs = [
        executor.submit(name, weight, lambda name=name, seconds=seconds: job(name, seconds))
        for name, weight, seconds in tenants
        for _ in range(300)
    ]
    start.set()
    wait(jobs)
    a, b = (sum(seconds for name, seconds in ran[:260] if name == each) for each in "ab")
    assert b / a == pytest.approx(3, rel=0.1)


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        FairExecutor(1).submit("a", 1, lambda: 1 / 0).result(60)
