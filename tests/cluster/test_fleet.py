"""Several replicas under one gateway."""

import json

from tests.cluster.in_process import POOL_TOKENS, A, B, chat, script, sited, until


@sited()
async def test_a_prefix_and_a_requests_choices_stay_on_one_replica(s):
    acme = await s.tenant("acme", cache_reserved_tokens=256)
    a, b = await s.complete(acme, A, n=3), await s.complete(acme, B)
    assert {a["replica"], b["replica"]} == {"shared-0", "shared-1"}
    assert len(s.workers[a["replica"]].submits) == 3
    for first, prompt in ((b, B), (b, B), (a, A)):
        again = await s.complete(acme, [*prompt, 7, 8])
        assert again["replica"] == first["replica"]
        assert again["cache"]["cached_tokens"] >= 100

    cache, replicas = await s.get("/admin/cache"), await s.replicas()
    assert cache["capacity_tokens"] == 2 * POOL_TOKENS
    assert cache["cached_tokens"] == sum(each["cached_tokens"] for each in replicas.values())
    own = await s.get("/v1/cache", acme)
    for report in (cache["tenants"]["acme"], own):
        assert (report["prompt_tokens"], report["reserved_tokens"]) == (200 + 3 * 102, 256)
    assert replicas[a["replica"]]["hit_rate"] == 100 / 202

    trace = await s.call("GET", f"/admin/cache/trace?replica={b['replica']}")
    rows = [json.loads(line) for line in trace.text.splitlines()]
    assert [row["prompt_tokens"] for row in rows if "prompt_tokens" in row] == [100, 102, 102]

    await s.call("PATCH", "/admin/cache", {"policy": "lru"})
    assert {each.engine.stats(0).policy for each in s.workers.values()} == {"lru"}
    purged = (await s.call("DELETE", "/v1/cache", tenant=acme)).json()
    assert purged["purged_tokens"] == cache["cached_tokens"]
    assert not s.fleet.router.holds(s.first_page(acme, A))


@sited(policy="round_robin")
async def test_round_robin_takes_turns_and_its_misses_name_the_other_replica(s):
    acme = await s.tenant("acme")
    records = [await s.complete(acme, A, "talk") for _ in range(3)]
    assert [each["replica"] for each in records] == ["shared-0", "shared-1", "shared-0"]
    reasons = [each["cache"]["miss_reason"] for each in records]
    assert reasons == ["first_seen", "other_replica", "none"]
    assert records[1]["cache"]["lost_tokens"] == 99

    (session,) = (await s.get("/v1/sessions", acme))["data"]
    assert session["requests"] == 3
    await s.call("DELETE", "/v1/sessions/talk", tenant=acme)
    assert (await s.get("/v1/cache", acme))["sessions"] == 0


@sited()
async def test_a_drain_fails_no_request_and_a_session_follows_it(s):
    acme = await s.tenant("acme")
    name = (await s.complete(acme, A, "talk"))["replica"]
    (other,), worker = s.workers.keys() - {name}, s.workers[name]
    worker.steps_left = 0
    held = s.start(acme, B, "talk")
    await until(lambda: len(worker.submits) == 2)

    assert (await s.order(name, "drain"))["state"] == "draining"
    assert "No other replica" in (await s.order(other, "drain", 409))["error"]["message"]
    await s.order("shared-7", "drain", 404)
    moved = await s.complete(acme, A, "talk")
    assert (moved["replica"], moved["cache"]["miss_reason"]) == (other, "other_replica")
    await s.order(name, "restart")
    assert s.workers[name] is worker
    worker.steps_left = -1
    assert (await held)["replica"] == name
    await s.restarted(name)
    assert (await s.complete(acme, [3, *A], "talk"))["replica"] == other

    assert (await s.order(other, "drain"))["state"] == "drained"
    assert (await s.order(other, "resume"))["state"] == "serving"
    entries = (await s.get(f"/admin/audit?target={other}"))["data"]
    assert [each["action"] for each in entries] == ["replica.resume", "replica.drain"]


@sited()
async def test_warmups_reach_every_replica_and_its_next_worker_and_are_billed_once(s):
    acme = await s.tenant("acme")
    await s.call("POST", "/admin/warmup", script("for all", publish=True, pin=True))
    own = (await s.call("POST", "/v1/warmup", script("ours", pin=True), acme)).json()
    (prompt,) = own["prompts"]
    await s.call("POST", "/v1/warmup", script("unpinned") | {"name": "other"}, acme)

    def pools():
        reports = [each.engine.stats(0).tenants for each in s.workers.values()]
        return [{key: (t.pinned_tokens, t.cached_tokens) for key, t in r.items()} for r in reports]

    first, second = pools()
    assert first == second
    assert first[""][0] > 0 < first[acme["id"]][0] < first[acme["id"]][1]
    billed = await s.billed("acme")
    s.workers["shared-0"].kill()
    await s.restarted("shared-0")
    await until(lambda: pools() == [first, first])
    assert await s.billed("acme") == billed
    assert billed[0]["prompt_tokens"] == prompt["tokens"]
    assert len(billed) == 2

    # A conversation that continues a published prefix is found again.
    talk = chat("for all", "Something that takes up a few pages of its own. " * 3)
    records = [await s.complete(acme, talk) for _ in range(3)]
    assert len({each["replica"] for each in records}) == 1

    await s.call("DELETE", "/v1/warmup/script", tenant=acme)
    assert [each[acme["id"]][0] for each in pools()] == [0, 0]


@sited()
async def test_a_worker_that_is_already_warm_tells_the_router_of_its_pages(s):
    acme = await s.tenant("acme")
    name = (await s.complete(acme, A))["replica"]
    s.launcher.attach_to = s.workers[name].engine
    s.workers[name].kill()
    await s.restarted(name)
    assert s.fleet.router.holds(s.first_page(acme, A))
    assert (await s.complete(acme, A))["cache"]["cached_tokens"] == 99
