import asyncio
import threading
from functools import partial

from kvgrove.gateway.admission.threads import FairThreadPool, ThreadPools


def test_tenants_take_turns_and_cancelled_work_never_runs():
    async def scenario():
        pool, order, gate = FairThreadPool(1), [], threading.Event()
        other_gate = threading.Event()
        blocked = asyncio.create_task(pool.run("z", other_gate.wait))
        jobs = [asyncio.create_task(pool.run("a", gate.wait))]
        for name in ("a1", "a2", "a3", "c1", "b1"):
            jobs.append(asyncio.create_task(pool.run(name[0], partial(order.append, name))))
        await asyncio.sleep(0)
        jobs[4].cancel()
        await asyncio.sleep(0)
        gate.set()
        await jobs[-1]
        other_gate.set()
        await asyncio.wait([*jobs, blocked])
        return order

    assert asyncio.run(scenario()) == ["b1", "a1", "a2", "a3"]


def test_a_tenant_does_not_wait_for_anothers_long_jobs():
    async def scenario():
        pool, gate = FairThreadPool(2), threading.Event()
        flood = [pool.run("a", partial(gate.wait, 20)) for _ in range(5)]
        return await asyncio.gather(*flood, pool.run("b", gate.set))

    assert asyncio.run(scenario()) == [True] * 5 + [None]


def test_a_small_body_does_not_wait_for_large_ones():
    async def scenario():
        pools, gate = ThreadPools(1000), threading.Event()
        large = [pools.for_body(size).run("a", partial(gate.wait, 20)) for size in (10**5, 10**7)]
        return await asyncio.gather(*large, pools.for_body(1000).run("b", gate.set))

    assert asyncio.run(scenario()) == [True, True, None]
