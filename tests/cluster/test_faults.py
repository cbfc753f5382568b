"""Workers that die or hang."""

import asyncio

import pytest

from kvgrove.cluster import replica, supervisor
from kvgrove.worker.watchdog import Watchdog
from tests.cluster.in_process import POISON, A, B, script, sited, until


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(replica, "BACKOFF_SECONDS", (0.0, 0.01))


@sited()
async def test_a_request_with_no_token_runs_elsewhere_and_a_stream_with_one_fails(s):
    acme = await s.tenant("acme")
    expected = await s.complete(acme, A, "talk")
    name = expected["replica"]
    worker, before = s.workers[name], await s.get("/admin/cache")
    worker.steps_left = 1
    begun = s.start(acme, B, "talk", max_tokens=50, stream=True)
    await until(lambda: not worker.steps_left)
    unbegun = s.start(acme, A, "talk")
    await until(lambda: len(worker.submits) == 3)
    worker.kill()

    retried, failed = await unbegun, await begun
    assert retried["replica"] != name
    assert retried["reply"]["choices"] == expected["reply"]["choices"]
    assert failed["reply"]["error"]["code"] == "engine_failed"
    assert "The model worker has stopped" in failed["reply"]["error"]["message"]
    rows = {row["request_id"]: row for row in await s.billed("acme")}
    assert len(rows) == 3
    billed = [rows[each["id"]] for each in (retried, failed)]
    assert [(row["computed_tokens"], row["output_tokens"]) for row in billed] == [
        (100, 2),
        (100, 1),
    ]

    await s.restarted(name)
    state, after = (await s.replicas())[name], await s.get("/admin/cache")
    assert (state["restarts"], state["error"]) == (1, "The worker was killed.")
    assert (state["cached_tokens"], after["held_tokens"]) == (0, 0)
    assert after["forward_tokens"] == before["forward_tokens"] + 101
    metrics = (await s.call("GET", "/metrics")).text
    assert 'kvgrove_replicas{state="serving"} 2.0' in metrics
    assert "kvgrove_replica_restarts_total 1.0" in metrics
    assert not s.fleet.router.holds(s.first_page(acme, B))


@sited()
async def test_a_whole_reply_starts_again_and_is_billed_once(s):
    asked = {"max_tokens": 12, "n": 2, "echo": True, "temperature": 1, "seed": 5}
    expected = await s.complete(await s.tenant("other"), A, **asked)
    acme = await s.tenant("acme", monthly_token_budget=100 + 2 * 12)
    for worker in s.workers.values():
        worker.steps_left = 8
    request = s.start(acme, A, **asked)
    (worker,) = await until(lambda: [w for w in s.workers.values() if not w.steps_left])
    worker.kill()
    for worker in s.workers.values():
        worker.steps_left = -1

    reply = (await request)["reply"]
    assert s.fleet.restarts == 1
    assert [reply[each] for each in ("choices", "usage")] == [
        expected["reply"][each] for each in ("choices", "usage")
    ]
    (row,) = await s.billed("acme")
    assert (row["outcome"], row["computed_tokens"], row["output_tokens"]) == ("completed", 100, 24)


@sited()
async def test_reports_and_purges_do_not_wait_for_a_hung_worker(s):
    acme = await s.tenant("acme")
    names = [(await s.complete(acme, p, talk))["replica"] for p, talk in [(A, "a"), (B, "b")]]
    before, hung = await s.get("/admin/cache"), s.workers[names[0]]
    (client,) = (each.client for each in s.fleet.shared if each.name == names[0])
    unread, hung.send, client._patience_seconds = [], lambda body: unread.append(body), 0.01

    assert (await s.get("/admin/cache"))["cached_tokens"] == before["cached_tokens"]
    assert [each["id"] for each in (await s.get("/v1/sessions", acme))["data"]] == ["b"]
    only_there = asyncio.create_task(s.fleet.session(acme["id"], "a", "get"))
    await asyncio.sleep(0)
    purged = (await s.call("DELETE", "/v1/cache", tenant=acme)).json()
    assert 0 < purged["purged_tokens"] < before["cached_tokens"]

    del hung.send
    for body in unread:
        hung.send(body)
    assert (await only_there).id == "a"
    assert hung.engine.stats(0).cached_tokens == 0


@sited(replicas=1)
async def test_requests_wait_for_the_only_replica_but_not_for_ever(s):
    acme = await s.tenant("acme", cache_max_tokens=512)
    s.launcher.broken = True
    s.workers["shared-0"].kill()
    await until(lambda: s.fleet.shared[0].restarts >= 2)
    await s.call("GET", "/health", status=503)
    assert (await s.replicas())["shared-0"]["error"] == "The model is gone."
    assert (await s.get("/admin/cache"))["free_tokens"] == 1024
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "WAIT_SECONDS", 0)
        given_up = await s.complete(acme, A, status=503)
    assert "No model worker has been ready" in given_up["reply"]["error"]["message"]

    waiting, cancelled = s.start(acme, A), s.start(acme, B)
    await until(lambda: sum(bool(t.stream) for t in s.gateway.tracker.callers.values()) == 2)
    cancelled.cancel()
    await s.call("DELETE", "/v1/cache", tenant=acme)
    s.launcher.broken = False
    assert (await waiting)["status"] == "completed"
    await s.call("GET", "/health")
    assert len(s.workers["shared-0"].submits) == 1
    assert s.workers["shared-0"].engine.stats(0).cached_tokens == 0  # the purge came after it
    assert s.workers["shared-0"].engine.stats(0).tenants[acme["id"]].limit_tokens == 512


@sited(replicas=1)
async def test_the_wait_for_an_ordered_restart_is_not_bounded_while_it_drains(s):
    acme, worker = await s.tenant("acme"), s.workers["shared-0"]
    worker.steps_left, held = 0, s.start(acme, A)
    await until(lambda: worker.submits)
    await s.order("shared-0", "restart")
    waits = []
    s.fleet._dispatcher._wait_seconds = lambda: waits.append(0) or (0.01 if len(waits) < 4 else 999)
    waiting = s.start(acme, B)
    await until(lambda: len(waits) == 4 or waiting.done())
    worker.steps_left = -1
    assert [(await each)["status"] for each in (held, waiting)] == ["completed"] * 2
    assert s.fleet.restarts == 1


@sited()
async def test_a_request_that_kills_workers_is_given_up(s):
    acme = await s.tenant("acme")
    failed = await s.complete(acme, [POISON, *A], status=503)
    assert "3 model workers in a row" in failed["reply"]["error"]["message"]
    await until(lambda: all(each.serving for each in s.fleet.shared))
    assert sum(each.restarts for each in s.fleet.shared) == 3
    assert (await s.complete(acme, A))["status"] == "completed"


@sited(replicas=1, hang_seconds=0.1)
async def test_a_silent_worker_is_replaced_and_one_that_answers_pings_is_not(s):
    worker = s.workers["shared-0"]
    worker.steps_left = 0
    request = s.start(await s.tenant("acme"), A)
    await until(lambda: worker.submits)
    worker.pings = 0
    await until(lambda: worker.pings > 8)
    worker.silent = True
    assert (await request)["status"] == "completed"
    assert "no sign of life" in s.fleet.shared[0].error


@pytest.mark.parametrize(
    ("was_busy", "size", "seconds"),
    [(False, 1, 30), (False, 8, 30), (True, 1, 300), (True, 8, 2400)],
)
def test_a_step_that_computes_gets_longer_than_one_that_stands_still(was_busy, size, seconds):
    failures = []
    watchdog = Watchdog(30, failures.append)
    for _ in range(500):
        watchdog.tick(False)
    for _ in range(500):
        with watchdog.watching():
            watchdog.tick(False)
            watchdog.tick(False)
    assert not failures
    with watchdog.watching(size):
        for _ in range(500):
            watchdog.tick(was_busy)
    assert f"stuck in a step for {seconds} s" in failures[0]


@sited(replicas=1)
async def test_a_worker_that_outlives_its_link_gets_the_purges_that_it_missed(s):
    acme, other = await s.tenant("acme"), await s.tenant("other", persist_cache=True)
    for tenant, prompt, session in [(acme, A, ""), (other, A, "talk"), (other, B, "")]:
        await s.complete(tenant, prompt, session)
    worker, purges = s.workers["shared-0"], s.gateway.cache.purges
    s.launcher.attach_to, s.launcher.broken, worker.silent = worker.engine, True, True
    await purges.purge(None, acme["id"], "acme", "", is_alone=True)
    worker.kill()
    await s.call("DELETE", "/v1/sessions/talk", tenant=other)
    s.launcher.broken = False
    await s.restarted("shared-0")
    records = [await s.complete(*each) for each in [(acme, A), (other, A), (other, B)]]
    assert [each["cache"]["cached_tokens"] for each in records] == [0, 0, 99]


@sited(replicas=1)
async def test_a_worker_that_outlives_its_link_is_counted_once(s):
    acme, worker = await s.tenant("acme"), s.workers["shared-0"]
    await s.complete(acme, A)
    before = await s.fleet.stats()
    s.launcher.attach_to = worker.engine
    worker.kill()
    await s.restarted("shared-0")
    after = await s.fleet.stats()
    assert after.forward_tokens == before.forward_tokens > 0
    assert after.tenants[acme["id"]].prompt_tokens == len(A)


@sited(replicas=1)
async def test_a_new_worker_that_is_slow_to_answer_is_not_shown_as_it_was_before_its_warmup(s):
    await s.call("POST", "/admin/warmup", script("Shared", publish=True, pin=True))
    warm_tokens = (await s.replicas())["shared-0"]["cached_tokens"]
    s.workers["shared-0"].kill()
    await s.restarted("shared-0")
    s.workers["shared-0"].silent = True
    assert (await s.replicas())["shared-0"]["cached_tokens"] == warm_tokens > 0
