"""Several replicas under one gateway."""

import asyncio

from tests.cluster.in_process import POOL_TOKENS, site

A, B = list(range(10, 110)), list(range(110, 210))


def test_a_prefix_and_a_requests_choices_stay_on_one_replica(tiny_model, tmp_path):
    async def scenario():
        async with site(tiny_model, tmp_path) as s:
            acme = await s.tenant("acme")
            a, b = await s.complete(acme, A, n=3), await s.complete(acme, B)
            assert {a["replica"], b["replica"]} == {"shared-0", "shared-1"}
            assert len(s.workers[a["replica"]].submits) == 3
            for first, prompt in ((b, B), (b, B), (a, A)):
                again = await s.complete(acme, [*prompt, 7, 8])
                assert again["replica"] == first["replica"]
                assert again["cache"]["cached_tokens"] >= 100
            cache, replicas = await s.get("/admin/cache"), await s.replicas()
            assert cache["capacity_tokens"] == 2 * POOL_TOKENS
            assert cache["cached_tokens"] == sum(r["cached_tokens"] for r in replicas.values())
            assert cache["tenants"]["acme"]["prompt_tokens"] == 200 + 3 * 102
            assert replicas[a["replica"]]["hit_rate"] == 100 / 202

    asyncio.run(scenario())
