import asyncio
from types import SimpleNamespace

from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.settings import Settings


class SlowWorker:
    def __init__(self):
        self.asked, self.may_answer = [], asyncio.Event()

    async def sessions(self, tenant_id, after_id, limit):
        self.asked.append(tenant_id)
        await self.may_answer.wait()
        return []


def test_a_tenants_many_listings_reach_the_worker_one_at_a_time_and_hold_up_no_others():
    async def scenario():
        worker = SlowWorker()
        cache = CacheManager(SimpleNamespace(fleet=worker), None, None, None, Settings())
        listings = asyncio.gather(*(cache.sessions(each, "", 1000) for each in "aaab"))
        await asyncio.sleep(0)
        assert worker.asked == ["a", "b"]
        worker.may_answer.set()
        assert await listings == [[]] * 4

    asyncio.run(scenario())
