import asyncio

from prometheus_client import generate_latest

from kvgrove.gateway.insight.metrics import OTHER_TENANTS, Metrics
from kvgrove.gateway.insight.records import Timings
from kvgrove.protocol import Stats
from tests.scraping import samples
from tests.tenants.usage.entries import entry

TIMINGS = Timings(prepare_ms=125, queue_ms=250, prefill_ms=500, output_ms=1000)


def read(metrics):
    return samples(generate_latest(metrics.registry).decode())


def test_tenants_past_the_cap_share_a_label_and_a_name_stays_text():
    metrics, odd = Metrics(most_tenant_labels=2), 'a"} 1 \\n'
    for name in [odd, "b", *map(str, range(1000)), odd]:
        metrics.finished(entry(tenant_name=name), TIMINGS)
    hits = {name[1]: n for name, n in read(metrics).items() if name[0] == "prefix_cache_hits_total"}
    assert hits == {odd: 120, "b": 60, OTHER_TENANTS: 60_000}


def test_a_deleted_tenants_last_request_brings_no_series_back():
    living = {"old"}
    metrics = Metrics(tenant_exists=living.__contains__)
    metrics.finished(entry(tenant_id="old"), TIMINGS)
    living.clear()
    metrics.forget("old")
    metrics.finished(entry(tenant_id="old"), TIMINGS)
    assert b"acme" not in generate_latest(metrics.registry)
    assert read(metrics)["request_success_total", OTHER_TENANTS] == 1


def test_the_parts_add_up_to_the_first_token_and_one_that_never_came_is_not_timed():
    metrics = Metrics()
    metrics.finished(entry(), TIMINGS)
    metrics.finished(entry(outcome="cancelled", output_tokens=0), Timings(0, 2000, 0, 0))
    seen = read(metrics)
    stems = ("time_to_first_token", "request_queue_time", "e2e_request_latency")
    timed = [(seen[f"{stem}_seconds_count",], seen[f"{stem}_seconds_sum",]) for stem in stems]
    assert timed == [(1, 0.875), (2, 2.25), (1, 1.875)]
    assert seen["request_success_total", "acme"] == seen["requests_total", "cancelled"] == 1


def test_a_slow_engine_holds_up_no_scrape_and_its_late_answer_is_kept():
    pool = {"capacity_tokens": 64, "free_tokens": 16, "cached_tokens": 32, "held_tokens": 16}
    work = {"running_sequences": 2, "waiting_sequences": 3, "forward_tokens": 9, "preemptions": 1}
    stats = Stats(query_id=1, policy="lru", tenants={}, steps=1, **pool, **work)

    async def scenario():
        metrics, answer = Metrics(), asyncio.Future()

        async def slow():
            return await answer

        await metrics.refresh_engine(slow)
        assert read(metrics)["num_requests_waiting",] == 0
        answer.set_result(stats)
        await asyncio.sleep(0)
        assert read(metrics)["num_requests_waiting",] == 3
        await metrics.refresh_engine(slow)
        assert (read(metrics)["kv_cache_usage_perc",], read(metrics)["forward_tokens_total",]) == (
            0.25,
            9,
        )

    asyncio.run(scenario())
