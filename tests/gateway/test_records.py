from kvgrove.gateway.insight.records import (
    CacheUse,
    RecordBook,
    RequestRecord,
    Timings,
    cache_use,
    timings,
)
from kvgrove.protocol import Finish


def finish(cached=0, computed=0, output=1, times=(0, 0, 0)):
    return Finish(
        reason="length",
        cached_tokens=cached,
        computed_tokens=computed,
        output_tokens=output,
        **dict(zip(("queue_ms", "prefill_ms", "output_ms"), times, strict=True)),
    )


def test_a_tenant_pushes_out_only_its_own_records():
    book = RecordBook(records_per_tenant=2)
    for tenant, name in [("quiet", "q"), ("busy", "a"), ("busy", "b"), ("busy", "c")]:
        book.add(tenant, RequestRecord(id=name, created=0, model="m", prompt_tokens=1))

    assert [name for name in "qabc" if book.find("busy", name)] == ["b", "c"]
    assert [name for name in "qabc" if book.find("quiet", name)] == ["q"]


def test_each_prompt_counts_once_by_the_choice_that_computed_it():
    waited, computed = finish(cached=99, computed=1), finish(cached=30, computed=70)
    never_ran, cancelled = finish(), finish(cached=10, computed=5)
    assert cache_use([waited, computed, never_ran, cancelled], 2) == CacheUse(40, 75)


def test_timings_follow_the_first_token_and_run_to_the_last():
    never_ran = finish(output=0, times=(1, 0, 0))
    finishes = [never_ran, finish(times=(12, 1, 20)), finish(times=(2, 10, 5))]

    assert timings(3, finishes) == Timings(3, 2, 10, 21)
    assert timings(3, [never_ran]) == Timings(3, 1, 0, 0)
