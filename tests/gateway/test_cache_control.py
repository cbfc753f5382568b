import asyncio
from types import SimpleNamespace

from kvgrove.gateway.cache_admin.control import CacheControl
from kvgrove_radix.rules import Rules


class SlowWorker:
    info = SimpleNamespace(capacity_tokens=64, max_model_len=64, context_tokens=64)

    def __init__(self):
        self.asked, self.may_answer = [], asyncio.Event()

    def configure(self, rules, tiers, log_position):
        pass

    def sync_purges(self, changes, log_position):
        pass

    def rules_of(self, tenant_id):
        return Rules()

    async def sessions(self, tenant_id, after_id, limit):
        self.asked.append(tenant_id)
        await self.may_answer.wait()
        return []


def test_a_tenants_many_listings_reach_the_worker_one_at_a_time_and_hold_up_no_others():
    async def scenario():
        store = SimpleNamespace(reserves=SimpleNamespace())
        directory = SimpleNamespace(
            cache_settings={},
            tenant_names=dict,
            is_dedicated=None,
            log_position=0,
            generation_of_all="",
        )
        cache, worker = CacheControl(store, directory, [], None), SlowWorker()
        cache.attach(worker)
        listings = asyncio.gather(*(cache.sessions(each, "", 1000) for each in "aaab"))
        await asyncio.sleep(0)
        assert worker.asked == ["a", "b"]
        worker.may_answer.set()
        assert await listings == [[]] * 4

    asyncio.run(scenario())
