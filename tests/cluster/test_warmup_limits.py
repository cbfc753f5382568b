"""Warmups that run again, and published prefixes that are replaced or deleted."""

import asyncio

import pytest

from kvgrove_radix.tree.node import OPERATOR
from tests.cluster.in_process import A, Launcher, chat, script, site, sited, until

LONG = "Answer every question about parcels with care"  # about 300 tokens in `chat`


def reports(s, name="shared-0"):
    return s.workers[name].engine.stats(0).tenants


def pinned_tokens(s, tenant):
    report = reports(s).get(tenant["id"])
    return report.pinned_tokens if report else 0


def tenants_run(s):
    return {each.tenant_id for each in s.workers["shared-0"].submits}


async def restart(s):
    worker = s.workers["shared-0"]
    worker.kill()
    await until(lambda: s.workers["shared-0"] is not worker and s.fleet.serving)


async def settled(s):
    await until(lambda: not s.warmups._tasks)


async def cached(s, tenant, system):
    return (await s.complete(tenant, chat(system)))["cache"]["cached_tokens"]


@sited(replicas=1)
async def test_a_suspended_tenants_warmups_lose_their_pins_and_run_only_once_it_is_back(s):
    acme, other = await s.tenant("acme"), await s.tenant("other")
    await s.call("POST", "/v1/warmup", script("Ours", pin=True), acme)
    await s.call("POST", "/admin/warmup", script("Given", tenants=["acme", "other"], pin=True))
    before = pinned_tokens(s, acme)
    await s.call("PATCH", "/admin/tenants/acme", {"suspended": True})
    await until(lambda: not pinned_tokens(s, acme))
    later = script("Later", tenants=["acme"]) | {"name": "later"}
    assert (await s.call("POST", "/admin/warmup", later)).json()["state"] == "waiting"

    await restart(s)
    await settled(s)
    assert tenants_run(s) == {other["id"]}
    (prompt,) = (await s.get("/admin/warmup/script?tenant=acme"))["prompts"]
    assert (prompt["state"], "suspended" in prompt["error"]) == ("waiting", True)

    await s.call("PATCH", "/admin/tenants/acme", {"suspended": False})
    await until(lambda: pinned_tokens(s, acme) == before)
    await settled(s)
    assert await cached(s, acme, "Later") > 16


@sited(replicas=1)
async def test_a_new_worker_serves_while_a_tenants_warmup_runs_and_a_suspension_ends_that(s):
    acme = await s.tenant("acme")
    await s.call("POST", "/v1/warmup", script("Ours", pin=True), acme)
    s.launcher.steps_left = 0
    await restart(s)
    worker = s.workers["shared-0"]
    await until(lambda: worker.submits)
    await s.call("GET", "/health")

    await s.call("PATCH", "/admin/tenants/acme", {"suspended": True})
    await until(lambda: not worker.engine.stats(0).waiting_sequences)
    worker.steps_left = -1
    await settled(s)
    assert worker.engine.stats(0).forward_tokens == 0


def test_a_start_waits_for_no_tenants_warmup_and_runs_none_that_its_tenant_could_not_send(
    tiny_model, tmp_path
):
    limits = [
        {"suspended": True},
        {"requests_per_minute": 0},
        {"tokens_per_minute": 10},
        {"monthly_token_budget": 10},
    ]

    async def scenario():
        async with site(tiny_model, tmp_path, replicas=1) as s:
            for index, fields in enumerate([*limits, {"weight": 2}]):
                tenant = await s.tenant(f"t{index}")
                await s.call("POST", "/v1/warmup", script("Ours", pin=True), tenant)
                await s.call("PATCH", f"/admin/tenants/t{index}", fields)
        async with site(tiny_model, tmp_path, replicas=1, launcher=Launcher(steps_left=0)) as s:
            await s.call("GET", "/health")
            s.workers["shared-0"].steps_left = -1
            await settled(s)
            assert tenants_run(s) == {tenant["id"]}
            assert pinned_tokens(s, tenant) > 0
            (prompt,) = (await s.get("/admin/warmup/script?tenant=t2"))["prompts"]
            assert "`tokens_per_minute` is 10" in prompt["error"]

    asyncio.run(asyncio.wait_for(scenario(), 120))


@sited(replicas=1)
async def test_a_rerun_computes_no_more_than_its_tenant_can_cache(s):
    acme = await s.tenant("acme", cache_max_tokens=256)
    prompts = [script(f"{index} text")["prompts"][0] for index in range(20)]
    sent = (await s.call("POST", "/v1/warmup", {"name": "many", "prompts": prompts}, acme)).json()
    assert sum(each["computed_tokens"] for each in sent["prompts"]) > 1000
    await restart(s)
    await settled(s)
    computed_tokens = s.workers["shared-0"].engine.stats(0).forward_tokens
    assert 256 <= computed_tokens < 256 + sent["prompts"][0]["tokens"]


@sited(replicas=1)
async def test_a_failing_replacement_gets_its_tenant_no_free_work(s):
    acme = await s.tenant("acme", cache_max_tokens=512, cache_max_pinned_tokens=256)
    await s.call("POST", "/v1/warmup", script("Ours", pin=True), acme)
    before = pinned_tokens(s, acme)
    evicting = [script(f"{index} {LONG}")["prompts"][0] for index in range(3)]
    failing = {"name": "script", "prompts": [*evicting, *script(LONG, pin=True)["prompts"]]}
    await s.call("POST", "/v1/warmup", failing, acme, status=409)
    assert pinned_tokens(s, acme) == before
    billed_tokens = sum(row["computed_tokens"] for row in await s.billed("acme"))
    assert billed_tokens == s.workers["shared-0"].engine.stats(0).forward_tokens


@sited(replicas=1)
async def test_a_script_that_is_rendered_and_then_refused_takes_a_request(s):
    acme = await s.tenant("acme", cache_max_tokens=64, requests_per_minute=1)
    await s.call("POST", "/v1/warmup", script(LONG), acme, status=400)
    await s.call("POST", "/v1/warmup", script(LONG), acme, status=429)


@pytest.mark.parametrize("pin", [True, False])
@pytest.mark.parametrize("way", ["delete", "replace"])
def test_a_removed_prefix_matches_nothing_and_leaves_room_for_the_corrected_text(
    tiny_model, tmp_path, way, pin
):
    async def scenario():
        async with site(tiny_model, tmp_path) as s:
            user = await s.tenant("user")
            reply = await s.call("POST", "/admin/warmup", script(LONG, publish=True, pin=pin))
            assert (tokens := reply.json()["prompts"][0]["tokens"]) > 256  # half of the room
            assert await cached(s, user, LONG) == tokens
            await s.complete(user, A)
            if way == "delete":
                await s.call("DELETE", "/admin/warmup/script")
                assert (await s.get("/admin/cache"))["cached_tokens"] == 112
            await s.call("POST", "/admin/warmup", script(f"Do {LONG}", publish=True, pin=pin))
            later = await s.tenant("later")
            assert await cached(s, later, f"Do {LONG}") > 256
            assert max([await cached(s, each, LONG) for each in (later, user)]) < 16

    asyncio.run(asyncio.wait_for(scenario(), 120))


@sited(replicas=1)
async def test_other_scripts_outlast_the_removal_of_a_prefix_that_they_share(s):
    acme, text = await s.tenant("acme"), chat("Shared")[0]["content"]

    def named(name, system, **fields):
        return {"name": name, "prompts": [{"system": system, "pin": True, **fields}]}

    await s.call("POST", "/admin/warmup", named("long", text * 2, publish=True))
    short = (await s.call("POST", "/admin/warmup", named("short", text, publish=True))).json()
    own = (await s.call("POST", "/v1/warmup", named("own", text * 3), acme)).json()
    await s.call("DELETE", "/admin/warmup/long")
    await settled(s)

    short_tokens = short["prompts"][0]["tokens"]
    assert await cached(s, await s.tenant("later"), "Shared") == short_tokens
    published_tokens = reports(s)[OPERATOR.tenant_id].pinned_tokens
    assert published_tokens < short_tokens + 16
    assert published_tokens + pinned_tokens(s, acme) >= own["prompts"][0]["tokens"]


@sited(replicas=1)
async def test_a_failed_replacement_leaves_the_old_text_published_and_not_the_new(s):
    await s.call("POST", "/admin/warmup", script("Old", publish=True))
    prompts = [script(text, publish=True)["prompts"][0] for text in (LONG, f"Do {LONG}")]
    prompts = [prompt | {"pin": True} for prompt in prompts]
    await s.call("POST", "/admin/warmup", {"name": "script", "prompts": prompts}, status=400)
    acme = await s.tenant("acme")
    assert await cached(s, acme, "Old") > 16 > await cached(s, acme, LONG)
