"""Tenants with a worker of their own."""

import asyncio
from types import SimpleNamespace

import pytest

from kvgrove.cluster import local
from kvgrove.cluster.local import LocalLauncher
from kvgrove.errors import StartError
from kvgrove.protocol import EngineSettings
from tests.cluster.in_process import POOL_TOKENS, A, B, chat, script, sited, until

DEDICATED, SHARED = {"isolation": "dedicated"}, {"isolation": "shared"}


@sited(replicas=1)
async def test_a_tenant_moves_out_and_back_while_it_is_served(s):
    acme, shared = await s.tenant("acme"), s.workers["shared-0"]
    own_name = f"dedicated-{acme['id']}"
    await s.call("POST", "/admin/warmup", script("for all", publish=True))
    await s.call("POST", "/v1/warmup", script("ours", pin=True), acme)
    await s.complete(acme, A)
    pinned_tokens = shared.engine.stats(0).tenants[acme["id"]].pinned_tokens
    shared.steps_left, held = 1, s.start(acme, B, max_tokens=8)
    await until(lambda: not shared.steps_left)

    await s.call("PATCH", "/admin/tenants/acme", DEDICATED)
    sent = len(shared.submits)
    await until(lambda: s.fleet.replicas[-1].serving and not s.warmups._tasks)
    for system in ("for all", "ours"):
        record = await s.complete(acme, chat(system))
        assert record["replica"] == own_name
        assert record["cache"]["cached_tokens"] > 16
    assert s.workers[own_name].engine.stats(0).tenants[acme["id"]].pinned_tokens == pinned_tokens
    assert (await s.replicas())[own_name]["tenant"] == "acme"
    shared.steps_left = -1
    assert ((await held)["replica"], (await held)["output_tokens"]) == ("shared-0", 8)
    await until(lambda: acme["id"] not in shared.engine.stats(0).tenants)

    s.launcher.broken = True
    s.workers[own_name].kill()
    waiting = s.start(acme, A)
    assert (await s.complete(await s.tenant("other"), A))["replica"] == "shared-0"
    s.launcher.broken = False
    await s.order(own_name, "restart")
    assert (await waiting)["replica"] == own_name
    assert [each.tenant_id == acme["id"] for each in shared.submits[sent:]] == [False]

    own = s.workers[own_name]
    own.steps_left, held = 1, s.start(acme, B, max_tokens=8)
    await until(lambda: not own.steps_left)
    await s.call("PATCH", "/admin/tenants/acme", SHARED)
    assert (await s.complete(acme, A))["replica"] == "shared-0"
    before = await s.get("/admin/cache")
    own.steps_left = -1
    assert (await held)["output_tokens"] == 8
    await until(lambda: own_name not in s.workers)
    await until(lambda: shared.engine.stats(0).tenants[acme["id"]].pinned_tokens == pinned_tokens)
    after = await s.get("/admin/cache")
    assert (after["capacity_tokens"], after["steps"] > before["steps"]) == (POOL_TOKENS, True)


@sited(replicas=1, max_dedicated_workers=2)
async def test_a_change_for_which_there_is_no_room_is_refused_whole(s):
    await s.call("POST", "/admin/plans", {"name": "gold"})
    await s.call("POST", "/admin/plans", {"name": "private", **DEDICATED})
    for name in "abc":
        await s.tenant(name, plan="gold")
    refused = await s.call("PATCH", "/admin/plans/gold", DEDICATED, status=409)
    assert "3 dedicated workers" in refused.text
    assert "--max-dedicated-workers is 2" in refused.text
    s.launcher.no_room = "memory is short"
    for method, path, body in [
        ("PATCH", "/admin/tenants/a", DEDICATED),
        ("PATCH", "/admin/tenants/a", {"plan": "private"}),
        ("POST", "/admin/tenants", {"name": "d", "plan": "private"}),
    ]:
        assert "memory is short" in (await s.call(method, path, body, status=409)).text
    assert list(await s.replicas()) == ["shared-0"]

    # A dedicated tenant's reserve is in its own pool, and needs room in the shared ones to return.
    s.launcher.no_room, whole = "", {"cache_reserved_tokens": POOL_TOKENS}
    await s.call("PATCH", "/admin/tenants/c", SHARED | whole)
    await s.call("PATCH", "/admin/plans/gold", DEDICATED)
    await s.call("PATCH", "/admin/tenants/a", whole)
    await s.call("PATCH", "/admin/tenants/a", SHARED, status=400)
    cache = await s.get("/admin/cache")
    assert [cache["tenants"][name]["reserved_tokens"] for name in "ac"] == [POOL_TOKENS] * 2
    assert {each["tenant"] for each in (await s.replicas()).values()} == {None, "a", "b"}
    await s.call("DELETE", "/admin/tenants/a")
    await until(lambda: len(s.fleet.replicas) == 2)


def test_room_counts_what_the_other_pools_have_yet_to_take(monkeypatch):
    monkeypatch.setattr(local, "available_bytes", lambda: 5 * 2**30)
    cpu = SimpleNamespace(device="cpu", host_bytes=2 * 2**30)
    assert LocalLauncher().obstacle(cpu, 1, 1) == ""
    assert "needs 2.00 GiB of memory, and 1.00 GiB are left" in LocalLauncher().obstacle(cpu, 2, 1)

    gpu = SimpleNamespace(device="cuda:0", host_bytes=0, spare_gpu_workers=0)
    assert "Set --dedicated-gpus" in LocalLauncher().obstacle(gpu, 0, 1)
    assert LocalLauncher(dedicated_gpus=[2, 3]).obstacle(gpu, 1, 1) == ""
    assert "GPUs for 2" in LocalLauncher(dedicated_gpus=[2, 3]).obstacle(gpu, 1, 2)


def test_a_dedicated_worker_keeps_its_gpu_until_it_is_released(monkeypatch):
    monkeypatch.setattr(local, "WorkerProcess", lambda: None)
    monkeypatch.setattr(local.LocalLink, "to", lambda process: asyncio.sleep(0))
    launcher = LocalLauncher(dedicated_gpus=[2, 3])

    def device(name):
        settings = EngineSettings(model_folder="", replica=name)
        return asyncio.run(launcher.open(settings, dedicated=True))[1].device

    assert [device(name) for name in "aba"] == ["cuda:2", "cuda:3", "cuda:2"]
    with pytest.raises(StartError, match="all of --dedicated-gpus"):
        device("c")
    launcher.release("a")
    assert device("c") == "cuda:2"
