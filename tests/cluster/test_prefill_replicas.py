"""Disaggregated prefill: shared-0 decodes, and shared-1 computes long prompts for it."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from kvgrove.engine.scheduling.plan_builder import PlanBuilder
from kvgrove.protocol import KVOffered
from tests.cluster.in_process import A, B, chat, script, sited, until
from tests.scraping import forward_tokens, samples

LEAST_TOKENS = 40
SPLIT = {
    "prefill_replicas": 1,
    "min_remote_prefill_tokens": LEAST_TOKENS,
    "max_num_batched_tokens": 32,
    "target_itl_ms": 3_600_000,
}
split = sited(engine=SPLIT)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("kvgrove.engine.transfer.sending.entry_pages", lambda page_bytes: 1)


def pair(s):
    return s.workers["shared-0"], s.workers["shared-1"]


def ran_tokens(worker):
    return worker.engine.stats(0).forward_tokens


def used(record):
    return record["cache"]["cached_tokens"], record["cache"]["computed_tokens"]


def logprobs(record):
    return [choice["logprobs"]["token_logprobs"] for choice in record["reply"]["choices"]]


def outcomes(s):
    return dict(s.fleet.handoffs.outcomes)


async def halfway(s, tenant, prompt=A, *args, **fields):
    """A request of which the first two steps' KV has arrived. Its prefill replica stands still."""
    decode, prefill = pair(s)
    prefill.steps_left = 2
    request = s.start(tenant, prompt, *args, **fields)
    await until(lambda: any(each.computed_tokens == 64 for each in decode.engine.scheduler.running))
    return request


async def evict(s, worker, tenant):
    cache = worker.engine.cache
    cache.pool.remove(cache.tree.nodes(tenant["id"]), "evicted")
    worker.emit(worker.core.handle([]))
    await s.replicas()


async def assert_nothing_is_left(s):
    for worker in pair(s):
        worker.steps_left = -1
        await until(lambda worker=worker: not worker.engine.has_work)
        assert worker.engine.stats(0).held_tokens == 0
        assert not worker.core.transfers.is_open
        assert worker.core.transfers.sender.unreleased_bytes == 0
    await until(lambda: not any(view.load() for view in s.fleet.router._views.values()))


async def assert_usage_adds_up(s, *names):
    rows = [row for name in names for row in await s.billed(name)]
    ran = sum(map(ran_tokens, pair(s)))
    assert sum(map(forward_tokens, rows)) == ran


@split
async def test_a_long_prompt_is_computed_elsewhere_with_the_same_reply_and_bill(s):
    acme, other = await s.tenant("acme"), await s.tenant("other")
    decode, prefill = pair(s)
    fields = {"max_tokens": 6, "logprobs": 0, "n": 2, "temperature": 1, "seed": 3}
    moved = await s.complete(acme, A, "talk", **fields)
    assert (moved["replica"], used(moved)) == ("shared-0", (0, 100))
    assert moved["cache"]["miss_reason"] == "first_seen"
    assert (len(prefill.submits), ran_tokens(prefill)) == (1, 99)
    assert ran_tokens(decode) < 30

    await s.order("shared-1", "drain")
    local = await s.complete(other, A, **fields)
    assert (len(prefill.submits), used(local)) == (1, (0, 100))
    for actual, expected in zip(logprobs(moved), logprobs(local), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)

    report, (session,) = await s.get("/v1/cache", acme), (await s.get("/v1/sessions", acme))["data"]
    assert (report["prompt_tokens"], report["hit_tokens"]) == (100, 0)
    assert session["requests"] == 2  # one for each choice
    assert [each["role"] for each in (await s.replicas()).values()] == ["decode", "prefill"]
    metrics = samples((await s.call("GET", "/metrics")).text)
    assert metrics["remote_prefills_total", "completed"] == 1
    assert metrics[("remote_prefill_moved_tokens_total",)] == 99
    await assert_usage_adds_up(s, "acme", "other")
    await assert_nothing_is_left(s)


@split
async def test_only_what_the_decode_replica_lacks_moves_and_little_is_computed_there(s):
    acme = await s.tenant("acme")
    _, prefill = pair(s)
    await s.complete(acme, A[: LEAST_TOKENS - 1])
    assert not prefill.submits
    longer = await s.complete(acme, A)
    assert (used(longer), longer["cache"]["recomputed_tokens"]) == ((39, 61), 39)
    assert (prefill.submits[0].sends.first_page, s.fleet.handoffs.moved_tokens) == (2, 60)
    assert used(await s.complete(acme, [*A, *B[:20]])) == (100, 20)
    assert len(prefill.submits) == 1

    rows = await s.billed("acme")
    assert sorted(row["overhead_tokens"] for row in rows) == [0, 0, 39]
    await assert_usage_adds_up(s, "acme")


@split
async def test_a_prefix_on_the_prefill_replica_is_reused_in_its_namespace_alone(s):
    acme, other = await s.tenant("acme"), await s.tenant("other")
    decode, prefill = pair(s)
    first = await s.complete(acme, A, logprobs=0)
    await evict(s, decode, acme)
    again = await s.complete(acme, A, logprobs=0)
    assert (used(again), ran_tokens(prefill)) == ((99, 1), 99 + 1)
    assert again["cache"]["miss_reason"] == "none"
    assert logprobs(again)[0] == pytest.approx(logprobs(first)[0], abs=1e-4)
    assert used(await s.complete(acme, A, cache_salt="pepper")) == (0, 100)
    assert used(await s.complete(other, A)) == (0, 100)
    assert ran_tokens(prefill) == 100 + 2 * 99
    await assert_usage_adds_up(s, "acme", "other")


@split
async def test_a_hit_on_the_prefill_replica_is_reported_and_billed_like_any_other(s):
    acme = await s.tenant("acme", cached_token_discount=0.5)
    decode, _ = pair(s)
    await s.complete(acme, A)
    await evict(s, decode, acme)
    record = await s.complete(acme, [*A[:70], *B[:50]], max_tokens=2, ignore_eos=True)
    assert (used(record), outcomes(s)) == ((70, 50), {"completed": 2})
    assert record["reply"]["usage"]["prompt_tokens_details"]["cached_tokens"] == 70
    assert (record["cache"]["avoidable_tokens"], record["cache"]["recomputed_tokens"]) == (0, 0)
    assert record["cache"]["miss_reason"] not in ("evicted", "other_replica")

    row = max(await s.billed("acme"), key=lambda row: row["prompt_tokens"])
    assert (row["cached_tokens"], row["computed_tokens"], row["overhead_tokens"]) == (70, 50, 0)
    assert row["quota_tokens"] == 35 + 50 + 2
    report = await s.get("/v1/cache", acme)
    assert (report["prompt_tokens"], report["hit_tokens"]) == (220, 70)
    metrics = samples((await s.call("GET", "/metrics")).text)
    assert metrics["prefix_cache_hits_total", "acme"] == 70
    await assert_usage_adds_up(s, "acme")


@split
async def test_a_request_that_stores_nothing_leaves_nothing_on_either_replica(s):
    acme = await s.tenant("acme")
    for _ in range(2):
        assert used(await s.complete(acme, A, n=2, cache_store=False)) == (0, 100)
    assert outcomes(s) == {"completed": 2}
    await assert_nothing_is_left(s)
    assert (await s.get("/admin/cache"))["cached_tokens"] == 0


@split
async def test_a_purge_or_a_closed_session_reaches_a_prompt_that_is_moving(s):
    acme = await s.tenant("acme")
    for path in ("/v1/sessions/talk", "/v1/cache"):
        request = await halfway(s, acme, A, "talk")
        await s.call("DELETE", path, tenant=acme)
        pair(s)[1].steps_left = -1
        assert used(await request) == (0, 100)
        await assert_nothing_is_left(s)
        assert (await s.get("/admin/cache"))["cached_tokens"] == 0
    assert outcomes(s) == {"completed": 2}


@split
async def test_a_cancelled_request_is_billed_for_what_arrived(s):
    acme = await s.tenant("acme")
    request = await halfway(s, acme, deadline_seconds=1000)
    assert 0 < pair(s)[1].submits[0].urgency.deadline_seconds < 1000
    request.cancel()
    await until(lambda: not pair(s)[0].engine.requests)
    await assert_nothing_is_left(s)
    await until(lambda: outcomes(s))
    assert outcomes(s) == {"abandoned": 1}
    await until(lambda: not s.fleet._dispatcher._sequences)
    (row,) = await s.billed("acme")
    assert (row["outcome"], row["computed_tokens"]) == ("cancelled", 64)
    await assert_usage_adds_up(s, "acme")


@split
async def test_a_preempted_request_computes_the_rest_itself_and_a_cap_holds_on_both(s):
    capped = await s.tenant("capped", cache_max_tokens=128)
    decode, prefill = pair(s)
    request = await halfway(s, capped)
    scheduler = decode.engine.scheduler
    scheduler._preempt(PlanBuilder(1, scheduler.page_rules), scheduler.running[0])
    await until(lambda: not decode.engine.requests)
    prefill.steps_left = -1
    assert used(await request) == (0, 100)
    assert used(await s.complete(capped, B)) == (0, 100)
    assert outcomes(s) == {"abandoned": 1, "completed": 1}
    await assert_nothing_is_left(s)
    assert [each.engine.stats(0).cached_tokens for each in pair(s)] == [128, 128]
    await assert_usage_adds_up(s, "capped")


@split
async def test_when_the_prefill_replica_dies_the_rest_is_computed_in_place(s):
    acme, other = await s.tenant("acme"), await s.tenant("other")
    decode, prefill = pair(s)
    expected = logprobs(await s.complete(other, A, logprobs=0, max_tokens=1))[0]
    before = ran_tokens(decode)
    request = await halfway(s, acme, logprobs=0, max_tokens=1)
    prefill.kill()
    record = await request
    assert (used(record), ran_tokens(decode) - before) == ((0, 100), 36)
    assert logprobs(record)[0] == pytest.approx(expected, abs=1e-4)
    assert outcomes(s) == {"completed": 1, "failed": 1}
    await s.restarted("shared-1")
    await assert_nothing_is_left(s)


@split
async def test_when_the_decode_replica_dies_the_request_goes_on_elsewhere(s):
    acme = await s.tenant("acme")
    decode, prefill = pair(s)
    request = await halfway(s, acme)
    s.launcher.broken = True
    decode.kill()
    await until(lambda: len(prefill.submits) == 2)
    prefill.steps_left = -1
    record = await request
    assert (record["replica"], sum(used(record))) == ("shared-1", 100)
    s.launcher.broken = False
    await s.order("shared-0", "resume")
    await s.restarted("shared-0")
    await assert_nothing_is_left(s)


@split
async def test_a_piece_that_cannot_be_read_or_sent_is_computed_in_place(s):
    acme = await s.tenant("acme")
    _, prefill = pair(s)
    emit = prefill.emit

    def lose_files(events):
        if events and isinstance(offer := events[0], KVOffered):
            piece = offer.piece
            file = replace(piece.file, name="another")
            events = [KVOffered(offer.sequence_id, replace(piece, file=file))]
        emit(events)

    prefill.emit = lose_files
    assert used(await s.complete(acme, A)) == (0, 100)
    prefill.emit = emit
    prefill.engine.tiers.storage.page_format = "another"
    assert used(await s.complete(acme, B)) == (0, 100)
    assert (outcomes(s), s.fleet.handoffs.moved_tokens) == ({"failed": 2}, 0)
    await assert_usage_adds_up(s, "acme")
    await assert_nothing_is_left(s)


@split
async def test_pieces_wait_in_the_pool_while_too_many_are_in_transit(s):
    acme = await s.tenant("acme")
    decode, prefill = pair(s)
    sender, page_bytes = prefill.core.transfers.sender, prefill.engine.info.page_bytes
    sender._limit_bytes = 2 * page_bytes
    decode.steps_left = 1
    request = s.start(acme, A)
    await until(lambda: ran_tokens(prefill) == 99)
    assert sender.unreleased_bytes == 2 * page_bytes
    assert (await s.order("shared-1", "drain"))["state"] == "draining"
    decode.steps_left = -1
    await request
    assert outcomes(s) == {"completed": 1}
    await until(lambda: s.fleet.shared[1].state == "drained")


@split
async def test_warmups_run_on_both_and_a_published_prefix_never_moves(s):
    acme = await s.tenant("acme")
    await s.call("POST", "/admin/warmup", script("Be brief", publish=True))
    await until(lambda: all(ran_tokens(each) and not each.engine.has_work for each in pair(s)))
    assert not outcomes(s)
    record = await s.complete(acme, chat("Be brief", "Tell me all about it. " * 6))
    cached_tokens, computed_tokens = used(record)
    assert cached_tokens > 0
    assert s.fleet.handoffs.moved_tokens == computed_tokens - 1
    assert (await s.billed("acme"))[0]["overhead_tokens"] == 0


@split
async def test_requests_that_begin_alike_move_that_once_and_a_grammar_holds(s):
    acme = await s.tenant("acme")
    schema = {"enum": ["clear", "grey"]}
    formats = {"type": "json_schema", "json_schema": {"name": "sky", "schema": schema}}
    asks = (
        s.complete(acme, chat("Be very brief", text), response_format=formats, max_tokens=20)
        for text in ("Sky?", "Weather?")
    )
    for record in await asyncio.gather(*asks):
        assert json.loads(record["reply"]["choices"][0]["message"]["content"]) in schema["enum"]
    assert outcomes(s) == {"completed": 1}
    await assert_nothing_is_left(s)
