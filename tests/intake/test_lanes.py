import asyncio
import threading
from functools import partial

from kvgrove.intake.lanes import Lane, Lanes


def test_tenants_take_turns_and_cancelled_work_never_runs():
    async def scenario():
        lane, order, gate = Lane(1), [], threading.Event()
        jobs = [asyncio.create_task(lane.run("a", gate.wait))]
        for name in ("a1", "a2", "a3", "c1", "b1"):
            jobs.append(asyncio.create_task(lane.run(name[0], partial(order.append, name))))
        await asyncio.sleep(0)
        jobs[4].cancel()
        await asyncio.sleep(0)
        gate.set()
        await asyncio.wait(jobs)
        return order

    assert asyncio.run(scenario()) == ["a1", "b1", "a2", "a3"]


def test_a_small_body_does_not_wait_for_large_ones():
    async def scenario():
        lanes, gate = Lanes(1000), threading.Event()
        large = [lanes.for_body(size).run("a", partial(gate.wait, 20)) for size in (10**5, 10**7)]
        return await asyncio.gather(*large, lanes.for_body(1000).run("b", gate.set))

    assert asyncio.run(scenario()) == [True, True, None]
